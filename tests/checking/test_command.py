import json
import shlex

import gymnasium as gym
import numpy as np
import pytest
from buggy_envs import Cue, Walk, Walkers
from gymnasium.spaces import Box, Dict, MultiDiscrete

from ppo_lightning import GymRollouts, PettingZooRollouts, Spaces, check, envs
from ppo_lightning.checking.naming import data_for
from ppo_lightning.checking.random_policy import RandomPolicy
from ppo_lightning.cli import main
from ppo_lightning.errors import SettingError


def test_json_has_the_findings_alone_and_the_status_is_1(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["check", "buggy_envs.Walk", "--env_kwargs.bugs=[crashes]", "--json"])
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert stopped.value.code == 1
    assert list(finding) == ["code", "message"]
    assert finding["code"] == "failed"


def test_the_suggested_command_trains_and_holds_no_secret(capsys, monkeypatch):
    limit = "[{class_path: TimeLimit, init_args: {max_episode_steps: 10}}]"
    flags = ["--data.wrappers", limit, "--env_kwargs.api_key=very-secret", "--steps=2e3"]
    main(["check", "buggy_envs.Walk", *flags])
    printed = capsys.readouterr().out
    assert printed.startswith("No findings.")
    assert "length: 10.0 steps" in printed
    assert "very-secret" not in printed
    command = shlex.split(printed.partition("ppo-lightning ")[2])
    assert command[-1] == "--model.estimator.gamma=0.9"  # looks 10 steps ahead
    monkeypatch.setenv(printed.partition("${env:")[2].partition("}")[0], "very-secret")
    small = ["--data.total_steps=256", "--data.num_envs=2", "--model.update_epochs=1"]
    main([*command, *small, "--data.backend=sync", "--report=false"])
    assert "Finished at 256 steps" in capsys.readouterr().out


def test_the_figures_are_a_random_policys_and_the_environment_stays_open():
    cue = Cue(length=40)
    cue.close = lambda: pytest.fail("it was closed")
    diagnosis = check(cue, steps=2000)
    assert diagnosis.mean_length == 40
    assert diagnosis.episodes == diagnosis.steps // 40
    assert diagnosis.mean_return == pytest.approx(40 / 4, abs=1.2)  # 3 standard errors
    assert diagnosis.std_return == pytest.approx((40 * 3 / 16) ** 0.5, abs=0.8)


@pytest.mark.parametrize(("env", "backend"), [(envs.Pendulum, None), ("CartPole-v1", "vector")])
def test_a_batched_simulator_has_no_findings(env, backend):
    diagnosis = check(env, backend=backend, steps=2000)
    assert diagnosis.findings == []
    assert f"--data.backend={backend or 'tensor'}" in diagnosis.fit_command


@pytest.mark.parametrize(
    ("env", "kind", "backend"),
    [
        ("CartPole-v1", GymRollouts, "sync"),
        ("gymnasium.envs:CartPole-v1", GymRollouts, "sync"),
        (lambda: Walk(), GymRollouts, "sync"),
        (lambda num_envs: gym.make_vec("CartPole-v1", num_envs), GymRollouts, "vector"),
        ("ppo_lightning.envs.CartPole", GymRollouts, "tensor"),
        ("torchrl.envs.PendulumEnv", GymRollouts, "torchrl"),
        ("buggy_envs.Walkers", PettingZooRollouts, "sync"),
        ("classic/tictactoe-v3", PettingZooRollouts, "sync"),
        ("pettingzoo.classic.tictactoe_v3", PettingZooRollouts, "sync"),
        ("vmas:navigation", PettingZooRollouts, "sync"),
    ],
)
def test_the_name_tells_the_kind_of_environment(env, kind, backend):
    data = data_for(env, {})
    assert (type(data), data.backend) == (kind, backend)


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("CartPol-v1", {}, "Did you mean"),
        ("classic/tictacto-v3", {}, "nearest are .'classic/tictactoe-v3"),
        ("buggy_envs", {}, "name the class in it"),
        ("buggy_envs.Wlak", {}, "cannot import"),
        (Walkers, {"wrappers": ["TimeLimit"]}, "wrappers does not apply"),
        (Walk, {"steps": 10}, "steps=10 is out of range"),
    ],
)
def test_a_wrong_setting_is_an_error_and_no_finding(env, settings, words):
    with pytest.raises(SettingError, match=words):
        check(env, **settings)


def test_random_actions_are_not_the_numbers_that_an_environment_draws_from_the_same_seed():
    action = Box(0, 1, (), seed=3)
    policy = RandomPolicy(Spaces.from_gymnasium(Walk.observation_space, action))
    policy.seed(3)
    own = [action.sample() for _ in range(400)]
    assert abs(np.corrcoef(policy.draw(400, None)["action"], own)[0, 1]) < 0.2


def test_random_actions_fill_their_space_and_obey_the_mask():
    action = Dict(
        a=MultiDiscrete([2, 3], start=[5, 0]), b=Box(5, np.inf, ()), c=Box(-1, 1, (), np.int64)
    )
    policy = RandomPolicy(Spaces.from_gymnasium(Walk.observation_space, action))
    drawn = policy.draw(500, np.tile([True, True, True, False, True], (500, 1)))
    assert set(map(tuple, drawn["a"].tolist())) == {(5, 0), (5, 2), (6, 0), (6, 2)}
    assert (drawn["b"].min(), drawn["b"].max()) == pytest.approx((5, 7), abs=0.05)
    assert set(drawn["c"].tolist()) == {-1, 0, 1}
