import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SMALL, cli, small_data, small_ppo
from lightning.pytorch import Trainer
from scipy import stats
from toy_envs import Counter, Risky
from toy_games import Payout

from ppo_lightning import PettingZooRollouts, SelfPlay, run_folder, warm_start
from ppo_lightning.callbacks.cohorts import Cohorts
from ppo_lightning.callbacks.judging import UNTRAINED, Change, Sample, change_in, judge
from ppo_lightning.reports.measure import RETURN, Measure
from ppo_lightning.reports.runs import read_runs


def sample(values):
    return Sample(len(values), np.mean(values), len(values) * np.var(values))


def around(first, latest):
    """Twenty episodes each, with a deviation of 1, so that noise is 0.89."""
    return Change(*(sample([mean - 1, mean + 1] * 10) for mean in (first, latest)))


def verdict(model, data, folder="run", ckpt_path=None, **settings):
    own = run_folder(folder, resume=bool(ckpt_path), logger=False, report=False)
    Trainer(accelerator="cpu", enable_model_summary=False, **own, **settings).fit(
        model, data, ckpt_path=ckpt_path
    )
    return json.loads(Path(folder, "run.json").read_text())["verdict"]


def add(cohorts, steps, ended, playing, group=1):
    row, totals = np.array(ended, float).reshape(-1, 2).T
    cohorts.add(steps, row.astype(int), totals, np.array(playing, bool), group)


def test_episodes_count_where_they_began_once_the_longest_has_ended():
    cohorts = Cohorts()
    add(cohorts, 0, [(0, 1), (0, 2)], [1, 1])
    add(cohorts, 10, [(0, 3), (0, 7)], [0, 1])
    assert cohorts.closed == []
    add(cohorts, 20, [(1, 30)], [1, 0])
    assert cohorts.closed == [(0, pytest.approx(sample([1, 2, 3, 30]))), (10, (1, 7, 0))]


def test_rows_that_share_a_prompt_or_a_game_count_once():
    cohorts = Cohorts()
    add(cohorts, 0, [(0, 1), (0, 10), (1, 3), (1, 20), (3, 7)], [0] * 4, group=2)
    assert cohorts.closed == [(0, pytest.approx(sample([2, 15, 7])))]


def test_the_allowance_is_students():
    first, latest = np.random.default_rng(0).normal(size=(2, 12))
    t = stats.ttest_ind(latest, first).statistic
    error, quantile = (latest.mean() - first.mean()) / t, stats.t.ppf(stats.norm.cdf(2.5), 11)
    assert Change(sample(first), sample(latest)).noise == pytest.approx(quantile * error, rel=0.03)


def test_a_rare_reward_that_the_first_episodes_missed_is_no_learning():
    assert Change(sample([0] * 8), sample([1] * 15 + [0] * 85)).sign == 0


def test_episodes_from_the_first_half_alone_tell_nothing():
    history = [(0, sample([0, 1] * 4)), (40, sample([5, 6] * 4))]
    assert change_in(history, 0, 80).sign == 1 and change_in(history, 0, 81) is None


@pytest.mark.parametrize(
    ("returns", "costs", "outcome"),
    [
        ((0, 1), None, "learned"),
        ((0, 0.8), None, "no_better"),
        ((0, -1), None, "worse"),
        ((9, 2), (9, 5.3), "learned"),
        ((9, 2), (5.3, 4.9), "learned"),
        ((9, 9), (5.3, 4.9), "no_better"),
        ((9, 2), (2, 0), "worse"),
        ((9, 2), (9, 7), "beyond_limit"),
        ((2, 9), (2, 7), "beyond_limit"),
    ],
)
def test_a_change_counts_beyond_noise_and_a_cost_against_its_limit_of_five(returns, costs, outcome):
    changes = {RETURN: around(*returns), "cost": costs and around(*costs)}
    assert judge(changes, Measure(limits={"cost": 5}), UNTRAINED).outcome == outcome


def test_a_resume_keeps_the_start_and_a_warm_start_has_its_own():
    def parts():
        return small_ppo(learning_rate=0.05), small_data(Risky, 4)

    whole = verdict(*parts(), "whole")
    assert whole["outcome"] == "learned" and "the untrained policy" in whole["finding"]
    assert verdict(*parts(), max_epochs=1)["outcome"] == "unknown"
    assert verdict(*parts(), ckpt_path="run/checkpoints/last.ckpt") == whole

    model, data = small_ppo(learning_rate=0), small_data(Risky, 2)
    warm_start(model, data, "whole")
    warm = verdict(model, data, "warm")
    assert warm["finding"].startswith("It is no better than the starting policy")
    assert warm["advice"].startswith("Unless it began with the best possible return")


def test_first_episodes_that_a_resume_has_lost_are_not_made_up():
    verdict(small_ppo(), small_data(Counter, 3, env_kwargs={"lengths": [99]}), max_epochs=1)
    other = small_data(Counter, 3, env_kwargs={"lengths": [1]})  # so episodes restart
    found = verdict(small_ppo(), other, ckpt_path="run/checkpoints/last.ckpt")
    assert "than the policy at 32 steps" in found["finding"]


def test_the_last_lines_and_the_report_point_a_constant_reward_to_check(capsys):
    env = ["--data.env_id=toy_envs.Counter", "--data.env_kwargs.lengths=[2]"]
    assert cli("fit", *SMALL, *env, "--data.total_steps=64", "--report", "--run_dir=run") == 0
    for text in capsys.readouterr().out, Path("run/report.html").read_text():
        assert "no better than the untrained policy. Its first and latest episodes all" in text
        assert "ppo-lightning check toy_envs.Counter " in text and "{lengths: [2]}" in text


def test_a_game_with_a_constant_sum_is_judged_only_against_fixed_opponents():
    def data(**settings):
        game = {"env_kwargs": {"table": [[1, -1]]}, "num_envs": 2, "rollout_steps": 16}
        return PettingZooRollouts(Payout, total_steps=128, **game, **settings)

    alone = verdict(small_ppo(), data(), "alone")
    assert alone["outcome"] == "unknown" and "SelfPlay" in alone["advice"]
    opposed = verdict(small_ppo(), data(opponents=SelfPlay(fixed_share=0.7)))
    assert opposed["outcome"] == "no_better" and "against fixed opponents" in opposed["finding"]


def test_a_run_of_an_earlier_release_has_no_verdict_also_once_resumed():
    shutil.copytree(ROOT / "tests/data/format_1", "run")
    (run,) = read_runs([Path("run")])
    assert run.verdict is None
    more = f"--data.total_steps={int(run.env_steps) + 1}"
    assert cli("fit", "--ckpt_path=run/checkpoints/last.ckpt", more, "--report=false") == 0
    assert read_runs([Path("run")])[0].verdict is None


def test_before_an_episode_ends_the_progress_line_has_the_reward(capsys):
    with pytest.warns(UserWarning, match="No episode has finished"):
        verdict(small_ppo(), small_data(Counter, 1, env_kwargs={"lengths": [99]}))
    assert "32/32 steps, no episode yet, reward 1.00 a step" in capsys.readouterr().err
