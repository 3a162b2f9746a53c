import csv
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import filelock
import forked
import pytest
import yaml
from helpers import ROOT, cli

from ppo_lightning.storage.settings import flatten
from ppo_lightning.tuning import budget
from ppo_lightning.tuning.record import read_tuning
from ppo_lightning.tuning.verdict import judge

TUNE = ["tune", "--run_dir=out", "--data.num_envs=1", "--no_builtin", "--seeds=2", "--top=1"]
RATE = "model.learning_rate"
RATES = f"--search={RATE}=log:2e-3..1e-1"


def table():
    with Path("out/trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def best():
    return dict(flatten(yaml.safe_load(Path("out/best.yaml").read_text())))


def is_rerun(settings):
    return settings["seed_everything"] >= 10_000


def test_the_winner_is_chosen_on_fresh_seeds_after_pruning_and_divergence(scripted, capsys):
    trials = {
        "start": {"episode/return": 10},
        "trial-1": {"episode/return": 900, "status": 3},
        "trial-2": {"episode/return": 80},  # lucky
        "trial-3": {"episode/return": 50},
        "trial-4": {"episode/return": 5, "stalls": True},
        "trial-5": {"episode/return": 990, "status": 1},
    }
    truth = {"start": 10, "trial-2": 20, "trial-3": 60}
    scripted.play = lambda run: (
        {"episode/return": truth[run["variant"]] + run["seed_everything"] % 2}
        if is_rerun(run)
        else trials[run["variant"]]
    )
    assert cli(*TUNE, RATES, "--trials=6", "--top=2", "--fix=gamma=0.9") == 0
    statuses = [row["status"] for row in table() if row["rerun"] == "False"]
    assert statuses == ["finished", "diverged", "finished", "finished", "pruned", "failed"]
    assert [run["seed_everything"] for run in scripted.runs[6:]] == [10_000] * 3 + [10_001] * 3
    assert best()[RATE] == scripted.runs[3][RATE] and best()["model.estimator.gamma"] == 0.9
    assert not {"variant", "seed_everything", "report"} & best().keys()
    said = capsys.readouterr()
    assert "trial-3 beat the starting config on fresh seeds" in said.out
    assert "trial-4: pruned, episode/return 5.00, after 25% of its steps" in said.err
    page = Path("out/report.html").read_text()
    assert cli("report", "out") != 0 and Path("out/report.html").read_text() == page
    assert "holds a search" in capsys.readouterr().err


def test_a_search_goes_on_only_with_the_settings_that_it_began_with(scripted, capsys):
    scripted.play = lambda run: {"episode/return": 1}
    assert cli(*TUNE, RATES, "--trials=1") == 0
    before = Path("out/tuning.json").read_text()
    for flags, reason in (
        ([RATES, "--model.update_epochs=3"], "model.update_epochs has changed"),
        (["--search=gamma=0.9..0.99"], "--search was"),
        ([RATES, "--metric=episode/length"], "it ranks by return"),
    ):
        assert cli(*TUNE, *flags) == 2 and reason in capsys.readouterr().err
    with filelock.FileLock("out/.lock"):
        assert cli(*TUNE, RATES) == 2 and "another command is working" in capsys.readouterr().err
    assert cli("study", "studies/lambda", "--run_dir=out") == 2
    assert Path("out/tuning.json").read_text() == before

    scripted.play = lambda run: {"episode/return": 0 if run["variant"] != "start" else 1}
    assert cli(*TUNE, RATES, "--trials=2", "--threads=2") == 0
    assert [run["variant"] for run in scripted.runs[:2]] == ["start", "trial-1"]
    assert "Nothing beat the starting config" in capsys.readouterr().out and best()[RATE] == 1e-3


def test_a_trial_is_held_to_the_limit_of_the_start_whatever_its_own(scripted):
    limit = "model.streams.cost.limit"
    stream = "--model.streams={cost: {class_path: Constraint, init_args: {limit: 5}}}"
    scripted.play = lambda run: {"episode/return": run[limit], "episode/cost": run[limit]}
    flags = [stream, "--data.signals=[cost]", "--search=limit=6..9", "--trials=2"]
    assert cli(*TUNE, *flags) == 0
    assert scripted.runs[1][limit] >= 6 and best()[limit] == 5
    assert "ended beyond a limit in 2 of 2 reruns" in Path("out/report.html").read_text()


def test_the_minutes_hold_the_reruns_too_and_count_over_commands(scripted, monkeypatch):
    def play(run):
        clock.now += 10
        return {"episode/return": run[RATE], "time/elapsed": 10}

    class clock:
        now = time.monotonic()
        monotonic = staticmethod(lambda: clock.now)

    for module in ("cli.tune", "tuning.budget", "tuning.queue"):
        monkeypatch.setattr(f"ppo_lightning.{module}.time", clock)
    monkeypatch.setattr(budget, "MARGIN", 1)
    scripted.play = play
    # Four reruns of 10 seconds leave 38 of these 78 seconds, which hold three trials.
    for _ in range(2):
        assert cli(*TUNE, RATES, "--minutes=1.3") == 0
        assert list(map(is_rerun, scripted.runs)) == [False] * 3 + [True] * 4


def test_a_start_that_fails_is_an_error_and_leaves_the_folder_free(scripted, capsys):
    scripted.play = lambda run: {"status": 1}
    assert cli(*TUNE, RATES) == 1
    assert "the starting config failed (error: it broke)" in capsys.readouterr().err
    scripted.play = lambda run: {"episode/return": 1}
    assert cli(*TUNE, RATES, "--metric=episode/retrun") == 2
    assert "the nearest are episode/return" in capsys.readouterr().err
    assert cli(*TUNE, RATES, "--trials=1", "--model.update_epochs=3") == 0


def test_a_game_with_a_constant_sum_is_refused_without_opponents(capsys, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", forked.Popen)
    flags = ["--config=tictactoe", "--data.opponents=null", "--data.total_steps=512"]
    assert cli("tune", *flags, "--trainer.logger=false", "--run_dir=out") == 2
    assert "add --data.opponents=SelfPlay" in capsys.readouterr().err


def test_values_that_do_not_go_together_cost_no_run_and_text_stays_text(scripted, monkeypatch):
    Path("picky_transform.py").write_text(
        "from ppo_lightning import Transform\n"
        "class Picky(Transform):\n"
        "    def __init__(self, label: str = 'a', size: int = 1):\n"
        "        super().__init__()\n"
        "        assert size not in (2, 3), '<b>too small'\n"
        "    def forward(self, batch):\n"
        "        return batch\n"
    )
    labels = ["</script><b>", "=<i>"]
    Path("space.yaml").write_text(f"Picky.label: {json.dumps(labels)}\nPicky.size: 1..4\n")
    points = iter([{"label": 0, "size": 2}, {"label": 1, "size": 4}])
    monkeypatch.setattr(
        "ppo_lightning.tuning.sampling.propose",
        lambda *_: {f"model.transforms.Picky.{name}": at for name, at in next(points).items()},
    )
    scripted.play = lambda run: {"episode/return": 1}
    flags = [
        "--model.transforms=[picky_transform.Picky, ScaleRewards]",
        "--space=space.yaml",
        "--trials=2",
    ]
    assert cli(*TUNE, *flags) == 0
    picky, scaling = scripted.runs[1]["model.transforms"]
    assert picky["init_args"] == {"label": "=<i>", "size": 4}
    assert scaling["class_path"].endswith("ScaleRewards")
    assert [row["status"] for row in table()[:3]] == ["finished", "refused", "finished"]
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;too small" in page and not re.search(r"</script><b>|=<i>|\\u003c", page)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--search=gamma=0.9..1.5", "cannot search model.estimator.gamma=1.5"),
        ("--search=model.lr=0.1..0.2", "cannot search model.lr=0.1"),
        ("--trials=0", "trials=0 is out of range"),
    ],
)
def test_a_bad_setting_is_an_error_before_anything_is_written(flag, words, capsys):
    assert cli(*TUNE, flag) == 2
    assert words in capsys.readouterr().err and not Path("out").exists()


def test_a_file_of_the_users_is_not_written_over(scripted):
    Path("out").mkdir()
    Path("out/best.yaml").write_text("mine")
    assert cli(*TUNE, RATES) == 2 and Path("out/best.yaml").read_text() == "mine"


def test_code_that_is_edited_in_mid_search_stops_it(scripted, capsys):
    def play(run):
        Path("edited_env.py").write_text(f"{source}\nLIMIT = 2")
        return {"episode/return": 1}

    source = "from gymnasium.envs.classic_control import CartPoleEnv as Env"
    Path("edited_env.py").write_text(source)
    scripted.play = play
    assert cli(*TUNE, "--data.env_id=edited_env.Env", f"--search={RATE}=[0.1, 0.2]") == 2
    assert "edited_env changed while" in capsys.readouterr().err and len(scripted.runs) == 1


def test_a_module_in_the_folder_of_a_search_is_not_imported(monkeypatch, capsys):
    Path("theirs").mkdir()
    monkeypatch.chdir("theirs")
    Path("tuning.json").write_text("{}")
    Path("planted_by_best.py").write_text("open('ran', 'w')")
    Path("best.yaml").write_text("model: {policy_loss: planted_by_best.Loss}")
    assert cli("fit", "--config=best.yaml") == 2
    assert "--trust" in capsys.readouterr().err and not Path("ran").exists()


def test_without_optuna_it_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    monkeypatch.delitem(sys.modules, "ppo_lightning.cli.tune", raising=False)
    assert cli("tune") == 2 and "'tune' extra" in capsys.readouterr().err


def test_a_stored_search_of_format_1_opens():
    shutil.copytree(ROOT / "tests/data/tuning_format_1", "out")
    tuning = read_tuning(Path("out"))
    winner = tuning.values(judge(tuning).winner)
    assert winner == {name: best()[name] for name in tuning.space}

    record = Path("out/tuning.json")
    text = record.read_text()
    record.write_text(text.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ValueError, match="newer ppo_lightning"):
        read_tuning(Path("out"))
    record.write_text(text.replace('"point"', '"piont"'))
    with pytest.raises(ValueError, match="is damaged"):
        read_tuning(Path("out"))
