import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from buggy_envs import Cue, Walk, Walkers
from gymnasium.spaces import Box

from ppo_lightning import check
from ppo_lightning.checking.dependence import Pairing, correlation_bound
from ppo_lightning.checking.features import standardized


def found(env, **settings):
    return dict(check(env, steps=2000, **settings).findings)


@pytest.mark.parametrize(
    ("bugs", "code", "evidence"),
    [
        (["noise"], "observation_unrelated", "predicted neither"),
        # 1 - 0.001 ** (1 / n), for a little over 100 episodes
        (["unpaid"], "no_signal", "returned 0.00, so under 6."),
        (["deaf"], "action_ignored", "exactly the same"),
        (["late"], "reward_late", "about 3 steps late"),
        (["at the end"], "reward_late", "at the end of about 20 steps"),
        (["unseeded"], "unseeded", "in the observation at step 0"),
        (["far"], "outside_space", "'observation'[0] was 7, and its space allows -5 to 5"),
        (["nan"], "outside_space", "gave nan in"),
        (["crashes"], "failed", "OSError: no licence"),
    ],
)
def test_a_bug_is_the_only_finding_and_comes_with_evidence(bugs, code, evidence):
    findings = found(Walk(bugs))
    assert list(findings) == [code]
    assert evidence in findings[code]


def test_an_ignored_action_is_found_by_statistics_if_the_seed_does_not_repeat():
    findings = found(Walk(["deaf", "unseeded"]))
    assert list(findings) == ["unseeded", "action_ignored"]
    assert "every correlation is under 0.1" in findings["action_ignored"]


@pytest.mark.parametrize(
    "env", [Cue(0, length=1), Cue(6, seeded=False), Cue("first", length=20), Cue("next")]
)
def test_an_observation_may_only_tell_which_action_pays(env):
    assert list(found(env)) == ([] if env.seeded else ["unseeded"])


def test_episodes_that_never_end_are_found_and_have_no_return():
    diagnosis = check(Walk(length=-1), steps=2000)
    assert [finding.code for finding in diagnosis.findings] == ["endless"]
    assert diagnosis.mean_return is None


def test_a_step_that_hangs_is_interrupted_and_named():
    before = signal.getsignal(signal.SIGALRM)
    findings = found(Walk(["hangs"]))
    assert "step (buggy_envs.py, line" in findings["timed_out"]
    assert signal.getsignal(signal.SIGALRM) is before
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_what_there_was_no_time_for_is_not_judged(monkeypatch):
    monkeypatch.setattr("ppo_lightning.checking.experiments.INTERRUPT", 1e8)
    diagnosis = check(Walk(["noise", "deaf", "unpaid"]), seconds=1e-6)
    assert diagnosis.findings == []
    assert sum("too few" in note.lower() for note in diagnosis.notes) == 4


def test_gymnasiums_checker_is_run():
    class NoOptions(Walk):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    assert "`options`" in found(NoOptions)["interface"]


def test_a_games_finding_names_the_team():
    teams = {"sound": "sound_*", "other": "other_*"}
    findings = found(Walkers, env_kwargs={"bugs": ["noise"]}, teams=teams, num_envs=16)
    assert list(findings) == ["observation_unrelated"]
    assert findings["observation_unrelated"].startswith("Team 'other'")


def test_an_image_predicts_the_next_although_the_batch_leaves_that_out():
    def drawn(place):
        picture = np.zeros((16, 16), np.uint8)
        picture[round(place[0]) + 5] = 255
        return picture

    env = gym.wrappers.TransformObservation(
        Walk(["unpaid"]), drawn, Box(0, 255, (16, 16), np.uint8)
    )
    assert list(found(env)) == ["no_signal"]


def test_independent_columns_seldom_seem_related_and_a_correlation_at_the_bound_is_found():
    def bound(correlation):
        causes, noise = torch.randn(2, 2000, 4)
        effects = correlation * causes.roll(2, 0)[:, :1] + (1 - correlation**2) ** 0.5 * noise
        return correlation_bound([Pairing(standardized(causes), standardized(effects), 3)])

    bounds = [bound(0) for _ in range(100)]
    assert bounds.count(None) <= 1
    # (4.32 + 3.09) / sqrt(2000): normal quantiles for 0.001 / 2 / 64, and for 0.001
    assert max(filter(None, bounds)) == pytest.approx(0.1657, abs=1e-3)
    assert all(bound(0.17) is None for _ in range(100))
