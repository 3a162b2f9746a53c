"""No command destroys a run that it was not told to replace."""

import errno
import logging
import shutil
import tempfile
from pathlib import Path

import pytest
from helpers import SMALL, cli, rows, small_data, small_ppo
from lightning.pytorch import Trainer

from ppo_lightning import run_folder
from ppo_lightning.errors import PPOWarning, SettingError

RESUME = ["fit", "--run_dir=run", "--resume=auto"]
LONGER = [*RESUME, "--data.total_steps=128"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    quiet = ["--trainer.logger=false", "--report=false", "--data.total_steps=96"]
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


def test_another_runs_checkpoint_leaves_a_copy_of_the_folders_own(finished):
    before = Path("run/checkpoints/best.ckpt").read_bytes()
    trainer = Trainer(**run_folder("run", resume=True, logger=False, report=False))
    with pytest.warns(PPOWarning, match="is kept in"):
        trainer.fit(
            small_ppo(), small_data(rollouts=4), ckpt_path=finished / "checkpoints/last.ckpt"
        )
    (kept,) = Path("run/replaced").glob("*/checkpoints/best.ckpt")
    assert kept.read_bytes() == before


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
