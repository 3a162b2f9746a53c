"""Which of its runs a study counts as done, what it ranks them by, and what it keeps to itself."""

import json
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
import yaml
from helpers import ROOT, cli, rows
from study_files import folders, results, write_study

from ppo_lightning.studies import claims
from ppo_lightning.studies.launcher import Launcher

pytestmark = pytest.mark.usefixtures("in_this_process")
SHORT = "--data.total_steps=64"
LOOK = "--shard=9/10"  # it has no run to do, but writes the table anew


def statuses():
    return [row["status"] for row in results()]


def demonstrate(action):
    ends = np.array([False, False, True])
    steps = {"observations": np.zeros((3, 4), np.float32), "actions": np.full(3, action)}
    np.savez("shown.npz", **steps, terminations=ends, truncations=np.zeros(3, bool))


def test_a_run_is_outdated_by_what_it_read_or_started_from_and_not_by_housekeeping(capsys):
    demonstrate(0)
    command = write_study(
        "variants: {cloned: {model: {transforms: [{class_path: Cloning, init_args: "
        "{source: shown.npz, pretrain_steps: 0}}]}}}"
    )
    assert cli(*command, SHORT) == 0
    checkpoints = folders()[0] / "checkpoints"
    shutil.copy(checkpoints / "last.ckpt", "parent.ckpt")
    Path("study.yaml").write_text(
        Path("study.yaml")
        .read_text()
        .replace("{cloned:", "{warm: {init_from: parent.ckpt}, cloned:")
    )
    assert cli(*command, SHORT, "--checkpoint_seconds=5") == 0
    assert "1 done already, 1 to go" in capsys.readouterr().out

    shutil.copy(folders()[0] / "checkpoints/last.ckpt", "parent.ckpt")
    demonstrate(1)
    assert cli(*command, SHORT, LOOK) == 0 and statuses() == ["outdated", "outdated"]

    # An earlier release noted the demonstrations in the checkpoint alone.
    job = json.loads((checkpoints.parent / "job.json").read_text())
    del job["sources"]
    (checkpoints.parent / "job.json").write_text(json.dumps(job))
    (checkpoints.parent / "run.json").unlink()
    assert cli(*command, SHORT, "--variants=cloned") == 0
    assert "the demonstrations changed after the run began" in capsys.readouterr().out
    assert statuses() == ["outdated", "finished"]


def test_the_table_goes_by_the_runs_own_measure():
    command = write_study(
        "variants: {a: {data: {class_path: PettingZooRollouts, init_args: {env_id: toy_games.Fold,"
        " opponents: {class_path: SelfPlay, init_args: {fixed_share: 0.5}},"
        " num_envs: 8, rollout_steps: 16, total_steps: 128}}}}"
    )
    assert cli(*command) == 0
    (row,), last = results(), rows(folders()[0])[-1]
    assert (row["metric"], row["within_limits"]) == ("versus/fixed/return", "")
    assert row["final_return"] == last["versus/fixed/return"] != last["episode/return"]


def test_the_table_marks_a_run_beyond_its_limit_and_the_untrained_return_follows_the_task():
    def run(length, cost):
        command = write_study(
            "envs: [toy_envs:Toll-v0]\nvariants: {a: {model: {streams: {cost: "
            "{class_path: Constraint, init_args: {limit: 3}}}}}}"
        )
        flags = (
            SHORT,
            "--data.signals=[cost]",
            f"--data.env_kwargs={{lengths: [{length}], cost: {cost}}}",
        )
        assert cli(*command, *flags) == 0
        (untrained,) = json.loads(Path("out/study.json").read_text())["random_returns"].values()
        assert untrained == float(results()[0]["final_return"])  # no action changes it
        return results()[0]["within_limits"]

    assert [run(6, 5), run(4, 1)] == ["False", "True"]


def test_a_second_command_is_refused_while_the_first_runs_and_changes_nothing(monkeypatch, capsys):
    command = [*write_study("seeds: [0, 1]\nvariants: {a: {}}"), SHORT]
    start, refusals = Launcher.start, []

    def files():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    def start_and_intrude(*arguments):
        start(*arguments)
        before = files()
        for flags in (
            ["--model.learning_rate=0.1"],
            ["--model.learning_rate=0.1", "--seeds=1"],
            [],
        ):
            assert cli(*command, *flags) == 2
            refusals.append(capsys.readouterr().err)
        assert files() == before

    monkeypatch.setattr(Launcher, "start", start_and_intrude)
    assert cli(*command, "--seeds=0") == 0 and statuses() == ["finished"]
    assert ["learning_rate has changed" in text for text in refusals] == [True, True, False]
    assert "is doing a, CartPole-v1, seed 0" in refusals[2]

    monkeypatch.setattr(claims, "PATIENCE_SECONDS", 0)
    with filelock.FileLock(folders()[0] / ".lock"):  # as a fit in that folder holds it
        assert cli(*command, "--model.learning_rate=0.1") == 2
    assert "another process is training" in capsys.readouterr().err
    assert not Path("out/outdated").exists()


@pytest.mark.parametrize("flags", [[], ["--trust"]])
def test_its_runs_are_trusted_as_it_is(flags, monkeypatch):
    given = []
    monkeypatch.setattr(Launcher, "start", lambda _, args, *rest: given.extend(args))
    monkeypatch.setattr(Launcher, "wait", lambda _: 0)
    assert cli(*write_study("variants: {a: {}}"), *flags) == 0
    assert given[0] == "fit" and ("--trust" in given) == bool(flags)


def test_a_table_that_no_study_wrote_is_not_written_over():
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine")
    assert cli(*write_study("variants: {a: {}}")) == 2
    assert Path("out/results.csv").read_text() == "mine"


def test_a_stored_study_keeps_its_default_critic_in_new_runs_too(capsys):
    shutil.copytree(ROOT / "tests/data/study_format_1", "out")
    study = yaml.safe_load(Path("out/study.yaml").read_text())
    study["variants"]["asked"] = {"model": {"agent": {"value_head": "NormalizedValue"}}}
    study["variants"]["added"] = study["variants"]["small"]
    Path("out/study.yaml").write_text(yaml.safe_dump(study))
    command = ["study", "out/study.yaml", "--run_dir=out", "--data.total_steps=128"]
    command += ["--data.num_envs=2", "--data.rollout_steps=32", "--checkpoint_seconds=5"]
    for done in (1, 3):
        assert cli(*command) == 0
        assert f"3 runs: {done} done already" in capsys.readouterr().out
    configs = [yaml.safe_load((run / "config.yaml").read_text()) for run in folders()]
    agents = [config["model"]["init_args"]["agent"]["init_args"] for config in configs]
    assert [bool(agent.get("value_head")) for agent in agents] == [False, True, False]


def test_a_stored_study_keeps_the_shipped_config_that_it_began_with(capsys):
    shutil.copytree(ROOT / "tests/data/release_2/mujoco_study", "out")
    study = yaml.safe_load(Path("out/study.yaml").read_text())
    Path("study.yaml").write_text(yaml.safe_dump(study | {"seeds": [0, 1]}))
    for done in (1, 2):
        assert cli("study", "study.yaml", "--run_dir=out") == 0
        said = capsys.readouterr().out
        assert f"2 runs: {done} done already" in said and "keeps the mujoco config" in said
    assert not Path("out/outdated").exists()

    assert cli("study", "out/study.yaml", "--run_dir=new") == 0
    assert "keeps" not in capsys.readouterr().out
    runs = [*folders(), *folders("new")]
    has_replay = ["CriticReplay" in (run / "config.yaml").read_text() for run in runs]
    assert has_replay == [False, False, True]
