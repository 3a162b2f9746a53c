"""Which runs a report takes for seeds of one variant, and how it ranks those with limits."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from helpers import ROOT, SMALL, cli, small_data
from lightning.pytorch import Trainer, seed_everything
from toy_envs import Counter

from ppo_lightning import PPO, PPOWarning, run_folder, warm_start
from ppo_lightning.reports.identity import Origin
from ppo_lightning.reports.measure import Measure
from ppo_lightning.reports.metric import Metric, usual_metric
from ppo_lightning.reports.runs import Run, read_runs
from ppo_lightning.reports.scores import caveats, normalized, scales


def variants(*folders):
    return [run.variant for run in read_runs(map(Path, folders))]


def train(name, seed=0, rate=0.001, parent=None, data=None, resume=False):
    seed_everything(seed, verbose=False)
    model, data = PPO(update_epochs=1), data or small_data(Counter, 1)
    model.learning_rate = rate
    if parent:
        warm_start(model, data, parent)
    folder = run_folder(name, resume=resume, logger=False, report=False, enable_progress_bar=False)
    trainer = Trainer(accelerator="cpu", enable_model_summary=False, **folder)
    trainer.fit(model, data, ckpt_path=f"{name}/checkpoints/last.ckpt" if resume else None)
    return name


def test_a_scripts_runs_are_known_by_their_settings_and_by_what_they_started_from():
    parents = [train("a0"), train("a1", 1), train("b2", 2, rate=0.01)]
    assert variants(*parents) == ["a0", "a0", "b2"]
    children = [train(f"from_{name}", seed, parent=name) for seed, name in enumerate(parents)]
    assert variants("a0", *children) == ["a0", "from_a0", "from_a0", "from_b2"]
    assert variants("from_a0", train("other", 0, parent="a1")) == ["from_a0", "other"]


def test_a_setting_that_changed_on_a_resume_counts_and_an_extension_does_not():
    train("whole", 0, data=small_data(Counter, 2))
    for name, seed, rate in (("extended", 1, 0.001), ("slowed", 2, 0.01)):
        train(train(name, seed, rate), seed, data=small_data(Counter, 2), resume=True)
    assert variants("whole", "extended", "slowed") == ["whole", "whole", "slowed"]


def test_a_second_fit_of_one_model_is_no_seed_of_the_first():
    model = PPO(update_epochs=1)
    for name, rollouts in (("first", 1), ("second", 2)):
        folder = run_folder(name, logger=False, report=False, enable_progress_bar=False)
        Trainer(accelerator="cpu", **folder).fit(model, small_data(Counter, rollouts))
    assert [
        bool(run.origin.started_from) for run in read_runs([Path("first"), Path("second")])
    ] == [False, True]


def test_functions_that_make_other_environments_are_other_tasks_and_hold_no_secret():
    def maker(steps, api_key):
        return lambda: api_key and gym.make("CartPole-v1", max_episode_steps=steps)

    for name, steps in (("a", 5), ("b", 5), ("c", 6)):
        train(name, ord(name), data=small_data(maker(steps, f"hunter2-{name}"), 1))
    first, second, third = (run.env_id for run in read_runs(map(Path, "abc")))
    assert first == second != third and "hunter2" not in Path("a/run.json").read_text()


def test_housekeeping_makes_no_variant_and_a_seed_counts_once():
    command = ["fit", *SMALL, "--data.total_steps=64", "--report=false"]
    assert cli(*command, "--run_dir=first") == 0
    assert cli(*command, "--run_dir=second", "--seed_everything=2", "--checkpoint_seconds=5") == 0
    assert cli(*command, "--run_dir=cut", "--trainer.max_epochs=1") == 0
    with pytest.warns(PPOWarning, match="first repeats seed 1 of cut"):
        runs = read_runs(map(Path, ["cut", "first", "second"]))
    assert [(run.variant, run.seed, run.status) for run in runs] == [
        ("cut", 1, "finished"),
        ("cut", 2, "finished"),
    ]

    for name in ("first", "second"):
        record = json.loads(Path(name, "run.json").read_text())
        record["origin"]["sources"] = {"the prompts": name}
        Path(name, "run.json").write_text(json.dumps(record))
    assert variants("first", "second") == ["first", "second"]


def test_a_run_that_diverged_counts_in_a_later_report():
    wild = ["--model.learning_rate=1e30", "--model.max_grad_norm=null"]
    assert cli("fit", *SMALL, *wild, "--run_dir=run", "--report=false") == 3
    assert [run.status for run in read_runs([Path("run")])] == ["diverged"]


def test_runs_with_no_record_are_known_by_their_config_and_their_first_row():
    for name in ("plain", "copy", "warm"):
        shutil.copytree(ROOT / "tests/data/release_1/plain", name)
    header, _, second = Path("warm/metrics.csv").read_text().splitlines()
    Path("warm/metrics.csv").write_text(f"{header}\n{second}\n")
    with pytest.warns(PPOWarning, match="copy repeats seed 1"):
        assert variants("plain", "copy", "warm") == ["plain", "warm"]


def test_an_earlier_runs_limits_come_from_its_config_and_its_secret_is_not_shown(logged):
    file = Path(logged("a", [0, 1], cost=[0, 3]), "config.yaml")
    config = yaml.safe_load(file.read_text()) | {"model": {"streams": {"cost": {"limit": 2}}}}
    config["data"]["env_kwargs"] = {"api_key": "hunter2-old"}
    file.write_text(yaml.safe_dump(config))
    assert cli("report", file.parent, "--output=page.html") == 0
    page = Path("page.html").read_text()
    assert "a ended beyond a limit in 1 of its runs" in page and "hunter2" not in page


def limited(variant, value, cost):
    metrics = {"episode/return": np.array([5, value]), "episode/cost": np.array([1, cost])}
    measure = Measure(limits={"episode/cost": 0.2})
    return Run(variant, "a", 0, "finished", metrics=metrics, measure=measure)


def test_a_run_beyond_its_limit_ranks_below_all_within_and_the_nearer_ranks_higher():
    runs = [limited("far", 9, 0.8), limited("near", 4, 0.4), limited("ok", 3, np.float32(0.2))]
    runs.append(limited("timid", 1, 0))

    def scores(metric):
        return [own["a"].item() for own in normalized(runs, metric).values()]

    assert scores(usual_metric(runs)) == pytest.approx([-0.75, -0.5, 1, 0])
    assert scores(Metric(within_limits=False)) == pytest.approx([1, -0.25, -0.5, -1])
    assert len(caveats(runs, usual_metric(runs))) == 2


def test_evaluated_runs_rank_by_evaluations_unless_one_has_none():
    metrics = {"episode/return": np.array([0.0, 1]), "eval/return": np.array([np.nan, 4])}
    evaluated = Run("a", "a", 0, "finished", metrics=metrics, measure=Measure("eval/return"))
    plain = Run("b", "a", 0, "finished", metrics={"episode/return": np.array([0.0, 2])})
    assert scales([evaluated], usual_metric([evaluated])) == {"a": (0, 4)}
    assert usual_metric([evaluated, plain]).key == "episode/return"


def test_the_first_short_episodes_are_not_taken_for_an_untrained_policys_return():
    returns = np.array([np.nan, -3, -3, -90, -140, -60, -12])
    run = Run(
        "a", "a", 0, "finished", metrics={"episode/return": returns, "episode/length": -returns}
    )
    assert scales([run]) == {"a": (-140, -12)}


@pytest.mark.parametrize(
    ("other", "is_like"),
    [
        (Origin(1, "x", "kind"), True),  # two seeds from one parent
        (Origin(1, "y", "kind"), True),  # each from its own
        (Origin(1, "y", None), True),
        (Origin(1, "y", "other kind"), False),
        (Origin(0, "y", "kind"), False),
        (Origin(1), False),
    ],
)
def test_warm_starts_are_alike_if_their_parents_are(other, is_like):
    one = Origin(0, "x", "kind")
    assert one.is_like(other) == other.is_like(one) == is_like
