import json
from pathlib import Path

import gymnasium as gym
import imageio
import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL, checkpoint, cli, finish, fit, rows, small_data, small_ppo, start
from toy_envs import Counter, Masked

from ppo_lightning import ActorCritic, load_policy
from ppo_lightning.errors import PPOWarning, SettingError

SHORT = ["fit", *SMALL, "--data.total_steps=64", "--run_dir=run"]


def saved(model, data):
    fit(model, data)
    model.trainer.save_checkpoint("saved.ckpt")
    return "saved.ckpt"


def test_a_loaded_policy_normalises_as_it_did_and_stays_frozen():
    model = small_ppo(agent=ActorCritic(hidden_sizes=(5,), activation="elu"))
    policy = load_policy(saved(model, small_data(Counter, env_kwargs={"offset": 100})))
    assert 100 < policy.agent.normalizers[0].moments.mean < 102
    expected = model.agent.act(
        {"observation": torch.tensor([[101.0]])}, None, torch.zeros(1, 0), None
    )
    for other in ([0], [500], [101]):
        action = policy.predict(other)
    assert action.tolist() == expected.action["action"][0].tolist()
    with pytest.raises(SettingError, match="one observation"):
        policy.predict([[1], [2]])


def test_evaluate_in_a_new_process_prints_the_returns_that_predict_earns():
    assert cli(*SHORT, "--data.env_id=Hopper-v5") == 0
    output = finish(start("evaluate", "run", "--episodes=3", "--seed=4", "--json"))
    result, policy, env = (
        json.loads(output.splitlines()[-1]),
        load_policy("run"),
        gym.make("Hopper-v5"),
    )
    returns = []
    for seed in (4, None, None):
        (observation, _), done = env.reset(seed=seed), False
        returns.append(0)
        while not done:
            observation, reward, done, _, _ = env.step(policy.predict(observation))
            returns[-1] += reward
    expected = {
        "mean_return": np.mean(returns),
        "std_return": np.std(returns),
        "returns": returns,
        "episodes": 3,
    }
    assert result == {key: pytest.approx(value, abs=0.01) for key, value in expected.items()}


def test_evaluate_takes_a_changed_environment_and_films_it(capfd):
    assert cli(*SHORT) == 0
    capfd.readouterr()
    assert (
        cli(
            "evaluate",
            "run",
            "--json",
            "--sample",
            "--episodes=2",
            "--env_kwargs={max_episode_steps: 4}",
            "--video=a.mp4",
        )
        == 0
    )
    assert json.loads(capfd.readouterr().out)["returns"] == [4, 4]
    with imageio.get_reader("a.mp4") as video:
        assert video.count_frames() == 5
    assert cli("evaluate", "run", "--env_id=Pendulum-v1") == 2
    assert "Box[3]" in capfd.readouterr().err


def test_a_policy_trained_with_masks_needs_one_and_obeys_it():
    policy = load_policy(saved(small_ppo(), small_data(Masked)))
    assert {policy.predict([0], action_mask=[0, 1, 0, 1], sample=True) for _ in range(40)} == {1, 3}
    with pytest.raises(SettingError, match="trained with action masks"):
        policy.predict([0])


def test_a_recurrent_policy_keeps_its_state_until_reset():
    policy = load_policy(saved(small_ppo(agent=ActorCritic(memory="lstm")), small_data(Counter)))
    first, second = policy.predict([1]), policy.predict([1])
    policy.reset()
    assert policy.predict([1]) == first != second


def test_an_agent_with_an_argument_that_is_not_plain_data_can_be_passed_in():
    class Given(ActorCritic):
        def __init__(self, body):
            super().__init__(hidden_sizes=[])

    with pytest.warns(PPOWarning, match="not plain data"):
        path = saved(small_ppo(agent=Given(torch.nn.Tanh())), small_data())
    with pytest.raises(SettingError, match="agent="):
        load_policy(path)
    assert load_policy(path, agent=Given(None)).predict([0, 0, 0, 0]) in (0, 1)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_bad_checkpoints_get_a_clear_message_and_run_nothing():
    good = torch.load(ROOT / "tests/data/format_1/checkpoints/last.ckpt")

    def edited(**changes):
        return good | {"ppo_lightning": good["ppo_lightning"] | changes}

    files = {
        "not written by ppo_lightning": {"state_dict": {}},
        "format version 99": edited(format_version=99),
        "not a subclass of Agent": edited(agent={"class_path": "pathlib.Path", "init_args": {}}),
        "more than tensors": edited(extra=Touches()),
    }
    for message, content in files.items():
        torch.save(content, "bad.ckpt")
        with pytest.raises(SettingError, match=message):
            load_policy("bad.ckpt")
    Path("bad.ckpt").write_bytes(Path("bad.ckpt").read_bytes()[:2000])
    with pytest.raises(SettingError, match="cut short"):
        load_policy("bad.ckpt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests/data").glob("format_*")), ids=lambda path: path.name
)
def test_a_run_of_each_format_version_still_acts_and_resumes(folder):
    expected = json.loads((folder / "expected.json").read_text())
    assert load_policy(folder).predict(expected["observation"]).tolist() == pytest.approx(
        expected["action"], abs=1e-5
    )
    assert (
        cli(
            "fit",
            f"--ckpt_path={folder}/checkpoints/last.ckpt",
            "--run_dir=on",
            "--data.total_steps=96",
        )
        == 0
    )
    assert [row["env_steps"] for row in rows("on")] == ["96"]
    assert cli("fit", f"--config={folder}/config.yaml", "--run_dir=again") == 0


def test_a_warm_start_keeps_the_policy_and_resets_what_is_asked(capsys):
    assert (
        cli(
            *SHORT,
            "--data.env_id=Pendulum-v1",
            "--model.agent.hidden_sizes=[8]",
            "--model.agent.value_head=null",
            "--model.policy_loss=AdaptiveKLLoss",
        )
        == 0
    )
    still = ["fit", "--init_from=run", "--data.env_kwargs={g: 3}", "--model.learning_rate=0"]
    assert cli(*still, "--run_dir=kept", "--model.agent.freeze_normalizer=true") == 0
    assert cli(*still, "--run_dir=reset", "--reset_critic", "--reset_noise") == 0
    source, kept, reset = (checkpoint(run)["state_dict"] for run in ("run", "kept", "reset"))
    for name in (name for name in source if name.startswith("agent.")):
        assert torch.equal(kept[name], source[name])
        assert torch.equal(reset[name], source[name]) == ("actor" in name)
    assert (rows("kept")[0]["env_steps"], rows("kept")[0]["policy_loss/beta"]) == ("32", "1.0")
    assert checkpoint("kept")["optimizer_states"][0]["state"][0]["step"] == 8

    assert cli(*still, "--model.agent.activation=relu") == 0
    assert "(activation), so" in capsys.readouterr().err
    assert cli(*still, "--model.agent=DampedActorCritic") == 0
    assert "(class), so" in capsys.readouterr().err
    wider = (
        "--data.wrappers=[{class_path: RescaleAction, init_args: {min_action: -9, max_action: 9}}]"
    )
    assert cli(*still, wider) == 2
    assert "action from -9.0 to 9.0" in capsys.readouterr().err
    assert cli("fit", "--init_from=run", "--data.env_id=CartPole-v1") == 2
    message = capsys.readouterr().err
    assert "Box[3]" in message and "Box[4]" in message
