"""No command destroys a run that it was not told to replace."""

import errno
import logging
import shutil
import tempfile
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest
from helpers import SMALL, assert_same_run, cli, rows, small_data, small_ppo
from lightning.pytorch import Trainer

from ppo_lightning import GymRollouts, run_folder
from ppo_lightning.callbacks.wandb_logger import RunWandbLogger
from ppo_lightning.errors import PPOWarning, SettingError
from ppo_lightning.storage.claim import Claim

RESUME = ["fit", "--run_dir=run", "--resume=auto"]
LONGER = [*RESUME, "--data.total_steps=128"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    quiet = ["--trainer.logger=false", "--data.total_steps=96"]
    assert cli("fit", *SMALL, *quiet, f"--run_dir={folder}") == 0
    return folder


@pytest.fixture(autouse=True)
def _run(finished, _isolated):
    shutil.copytree(finished, "run")


def files():
    paths = filter(Path.is_file, Path("run").rglob("[!.]*"))
    return {path: path.read_bytes() for path in paths}


def edit(name, old, new):
    path = Path("run", name)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("moved", ["checkpoints/last.ckpt", "checkpoints"])
def test_a_run_without_its_last_checkpoint_is_not_started_over(moved, finished, capsys):
    Path("run", moved).rename("elsewhere")
    before = files()
    for more in ([], [f"--ckpt_path={finished}"]):
        assert cli(*RESUME, *more) == 2
        assert "would destroy" in capsys.readouterr().err
    with pytest.raises(SettingError, match="would destroy"):
        Trainer(**run_folder("run", resume=True, logger=False)).fit(small_ppo(), small_data())
    assert files() == before


def test_a_renamed_checkpoint_continues_its_run_when_it_is_named():
    Path("run/checkpoints/last.ckpt").rename("run/checkpoints/final.ckpt")
    assert cli(*LONGER, "--ckpt_path=run/checkpoints/final.ckpt") == 0
    assert len(rows("run")) == 4


def test_a_run_killed_before_its_first_checkpoint_starts_over():
    shutil.rmtree("run/checkpoints")
    Path("run/metrics.csv").write_text("env_steps\n32\n")
    assert cli(*RESUME, *SMALL, "--data.total_steps=64") == 0
    assert len(rows("run")) == 2


def continue_in_python(checkpoint, rollouts, **settings):
    folder = run_folder("run", resume=True, **{"logger": False, "report": False} | settings)
    data = small_data(rollouts=rollouts)
    Trainer(accelerator="cpu", **folder).fit(small_ppo(), data, ckpt_path=checkpoint)


def test_another_runs_checkpoint_takes_over_none_of_the_folders_rows(finished):
    edit("metrics.csv", f"96,{rows('run')[-1]['episode/return']},", "96,-7,")
    before = files()
    with pytest.warns(PPOWarning, match="another run's"):
        continue_in_python(finished / "checkpoints/last.ckpt", rollouts=4)
    (kept,) = Path("run/replaced").iterdir()
    assert {path: (kept / path.relative_to("run")).read_bytes() for path in before} == before
    assert [row["env_steps"] for row in rows("run")] == ["128"]


def test_a_copy_of_the_runs_own_checkpoint_continues_its_rows(finished):
    continue_in_python(finished / "checkpoints/last.ckpt", rollouts=4)
    assert len(rows("run")) == 4


@pytest.mark.parametrize("name", ["early.ckpt", "last.ckpt"])
def test_going_back_to_an_earlier_checkpoint_leaves_a_copy_of_the_later_run(name, finished):
    assert cli(*RESUME, "--data.total_steps=160") == 0
    shutil.copy(finished / "checkpoints/last.ckpt", f"run/checkpoints/{name}")
    before = files()
    if name == "last.ckpt":
        assert cli(*LONGER) == 0
    else:
        with pytest.warns(PPOWarning, match="is kept in"):
            continue_in_python(f"run/checkpoints/{name}", rollouts=4)
    kept = min(Path("run/replaced").iterdir())
    assert {path: (kept / path.relative_to("run")).read_bytes() for path in before} == before
    assert (len(rows(kept)), len(rows("run"))) == (5, 4)


def test_a_fit_that_waited_for_the_folder_continues_what_the_other_left(monkeypatch):
    assert cli("fit", "--ckpt_path=run", "--run_dir=other", "--data.total_steps=192") == 0
    left, take = {}, Claim.take

    def take_as_the_other_ends(claim):
        if not left:
            shutil.copytree("other", "run", dirs_exist_ok=True)
            left.update(files())
        take(claim)

    monkeypatch.setattr(Claim, "take", take_as_the_other_ends)
    assert cli(*LONGER) == 0
    assert files() == left


def test_a_refused_fit_opens_no_wandb_and_leaves_nothing(monkeypatch, capsys):
    monkeypatch.setattr("ppo_lightning.storage.claim.PATIENCE_SECONDS", 0)
    monkeypatch.setattr(RunWandbLogger, "_start", lambda _: pytest.fail("W&B was opened"))
    before = sorted(Path("run").rglob("*")), files()
    with filelock.FileLock("run/.lock"):
        assert cli(*LONGER, "--trainer.logger=true") == 2
        with pytest.raises(SettingError, match="another process"):
            continue_in_python("run/checkpoints/last.ckpt", rollouts=4, logger=True)
    with pytest.raises(SettingError, match="would destroy"):
        continue_in_python(None, rollouts=4, logger=True)
    monkeypatch.setattr(GymRollouts, "require_evaluable", Mock(side_effect=SettingError("no")))
    assert cli(*LONGER, "--eval_every=32") == 2
    with pytest.raises(SettingError, match=r"^no$"):
        Trainer(**run_folder("new", logger=False, eval_every=32)).fit(small_ppo(), small_data())
    assert (sorted(Path("run").rglob("*")), files()) == before and not Path("new").exists()


@pytest.mark.parametrize("name", ["config.yaml", "samples.jsonl"])
def test_someones_own_file_is_not_written_over(name, capsys):
    Path("mine").mkdir()
    Path("mine", name).write_text("{mine: 1}")
    assert cli("fit", *SMALL, "--run_dir=mine", "--resume=auto") == 2
    assert f"{name} is not a run's" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path("mine").iterdir()} == {name: "{mine: 1}"}


def test_a_config_with_the_users_comments_is_kept_when_a_flag_changes_it():
    edit("config.yaml", "total_steps: 96", "total_steps: 96  # my note")
    assert cli(*LONGER) == 0
    (kept,) = Path("run/replaced").glob("*/config.yaml")
    assert "# my note" in kept.read_text()


def test_a_warm_starts_config_repeats_it_and_its_resume_needs_no_parent(capsys):
    quiet = ["--trainer.logger=false", "--data.total_steps=32"]
    child = ["fit", "--init_from=run", "--reset_critic", "--run_dir=child", "--resume=auto", *quiet]
    assert cli(*child) == 0
    assert cli("fit", "--config=child/config.yaml", "--run_dir=again") == 0
    assert_same_run("child", "again")
    assert cli(*LONGER) == 0
    assert cli("fit", "--config=child/config.yaml", "--run_dir=third") == 2
    assert "started from other weights" in capsys.readouterr().err
    shutil.rmtree("run")
    assert cli(*child, "--config=child/config.yaml", "--data.total_steps=64") == 0
    assert len(rows("child")) == 2 and "reset_critic: true" in Path("child/config.yaml").read_text()


def test_an_edit_of_config_yaml_takes_effect_and_stays(caplog):
    edit("config.yaml", "total_steps: 96", "total_steps: 128  # longer")
    with caplog.at_level(logging.INFO):
        assert cli(*RESUME) == 0
    assert len(rows("run")) == 4 and "Taking data.total_steps from" in caplog.text
    assert "# longer" in Path("run/config.yaml").read_text()


def test_an_edit_that_cannot_take_effect_is_reported(capsys):
    edit("config.yaml", "total_steps: 96", "total_steps: 999")
    assert cli(*LONGER) == 0
    assert (
        "data.total_steps to 999, and this command's settings overrule" in capsys.readouterr().err
    )
    edit("config.yaml", "seed_everything: 1", "seed_everything: 2")
    before = files()
    assert cli(*RESUME) == 2
    assert "seed_everything was 1" in capsys.readouterr().err and files() == before


def test_a_read_only_folder_is_reported(monkeypatch, capsys):
    def refuse(**_):  # permissions would not stop root, as whom CI runs
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert cli(*LONGER) == 2
    assert "cannot write in run (Read-only file system)" in capsys.readouterr().err


def test_metrics_saved_by_a_spreadsheet_keep_every_row():
    text = Path("run/metrics.csv").read_text().replace("\n64,", "\n6.40E+01,")
    Path("run/metrics.csv").write_text(text.rstrip(), "utf-8-sig", newline="\r\n")
    assert cli(*LONGER) == 0
    assert [float(row["env_steps"]) for row in rows("run")] == [32, 64, 96, 128]


@pytest.mark.parametrize(
    ("separator", "encoding", "named"), [(";", "utf-8", "by commas"), ("\t", "utf-16", "UTF-8")]
)
def test_metrics_that_cannot_be_read_are_reported_and_kept(separator, encoding, named, capsys):
    path = Path("run/metrics.csv")
    path.write_text(path.read_text().replace(",", separator), encoding)
    before = files()
    assert cli(*LONGER) == 2
    assert named in capsys.readouterr().err and files() == before
