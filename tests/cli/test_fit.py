import shutil
import sys
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, SMALL, checkpoint, cli, finish, rows, start

from ppo_lightning.storage.config_files import SHIPPED

SHORT = [*SMALL, "--data.total_steps=64"]


def printed_config(capsys, *args):
    assert cli("fit", *args, "--print_config") == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_a_healthy_run_prints_no_warning_and_fills_its_folder():
    output = finish(
        start(
            "fit",
            "--config",
            "cartpole",
            "--data.total_steps=1e3",
            fresh=True,
            WANDB_MODE="offline",
        )
    )
    (run,) = Path("runs").iterdir()
    assert "warn" not in output.lower() and "\r" not in output
    assert "Finished at 1,024 steps" in output and f"wandb sync {run}" in output
    assert {"config.yaml", "metrics.csv", "checkpoints", "wandb"} <= {
        path.name for path in run.iterdir()
    }
    assert [row["env_steps"] for row in rows(run)] == ["256", "512", "768", "1024"]
    assert checkpoint(run)["ppo_lightning"]["format_version"] == 1


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
def test_shipped_configs_parse(name, capsys):
    text = (SHIPPED / f"{name}.yaml").read_text()
    beneath = [f"--config={base}" for base in ("sentiment", "sums") if f"{base} --config" in text]
    written = yaml.safe_load(text)
    printed = printed_config(capsys, *beneath, "--config", name)
    for part in written.keys() & {"data", "model"}:
        given = written[part].get("init_args", written[part])
        plain = {k: v for k, v in given.items() if v is None or isinstance(v, int)}
        assert plain.items() <= printed[part]["init_args"].items()


def test_a_flag_beats_a_config_in_any_order_and_numbers_are_as_typed(capsys):
    flags = [
        "--model.update_epochs=1",
        "--data.total_steps=2.5e6",
        "--data.num_envs=1_000",
        "--model.estimator.gamma=0.9",
    ]
    config = printed_config(capsys, *flags, "--config", "cartpole", "--model.learning_rate", "1e-4")
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    assert (model["update_epochs"], model["learning_rate"]) == (1, 0.0001)
    assert model["estimator"]["init_args"] == {"gamma": 0.9, "gae_lambda": 0.8}
    assert (data["total_steps"], data["num_envs"]) == (2_500_000, 1000)


def test_another_class_keeps_what_was_set_and_has_its_own_defaults(capsys):
    flags = ["--model.optimizer=AdamW", "--model.estimator=TD0", "--model.entropy=ValueLoss"]
    model = printed_config(capsys, "--config=cartpole", *flags)["model"]["init_args"]
    assert model["optimizer"]["init_args"]["weight_decay"] == 0.01
    assert model["entropy"]["init_args"]["weight"] == 0.5
    assert model["estimator"]["init_args"] == {"gamma": 0.98}


def test_null_switches_off_a_setting_at_any_depth(capsys):
    flags = ["--model.agent.memory", "null", "--model.schedules=null"]
    model = printed_config(capsys, "--config=memory", *flags)["model"]["init_args"]
    agent = model["agent"]["init_args"]
    assert (agent["memory"], agent["hidden_sizes"], model["schedules"]) == (None, [32], None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, capsys):
    Path("mé config.yaml").write_text(
        (SHIPPED / "cartpole.yaml").read_text(), encoding, newline="\r\n"
    )
    assert printed_config(capsys, "--config", "mé config.yaml") == printed_config(
        capsys, "--config", "cartpole"
    )


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--model.lerning_rate=1", "lerning_rate"),
        ("--model.policy_loss=ClipLos", "no class is named 'ClipLos'"),
        ("--model.optimizer=helpers.rows", "helpers.rows must be annotated to return Optimizer"),
        ("--model.policy_loss=nowhere.Loss", "nowhere"),
        ("--data.env_id=CartPol-v1", "CartPol"),
        ("--data.env_kwargs={gravty: 1}", "gravty"),
        ("--model.estimator.gamma=1.5", "gamma=1.5"),
        ("--data.num_envs=0", "num_envs=0"),
        ("--data.total_steps=1.5", "total_steps"),
        ("--data.backend=ray", "ray"),
        ("--data.wrappers=[NoSuchWrapper]", "NoSuchWrapper"),
        ("--model.agent.hidden_sizes=[1e6,1e6]", "GB"),
        ("--trainer.gradient_clip_val=1", "max_grad_norm"),
        ("--trainer.precision=64-true", "64-true"),
        ("--trainer.strategy=ddp_spawn", "strategy=ddp"),
        ("--trainer.accelerator=abacus", "abacus"),
        ("--config=cartpol", "cartpole"),
        ("--resume=auto --run_dir=run --ckpt_path=nothing.ckpt", "nothing.ckpt"),
    ],
)
def test_a_bad_setting_gets_one_short_message_and_leaves_no_folder(flag, named, capsys):
    assert cli("fit", *SHORT, "--run_dir=run", *(flag.split() if "resume" in flag else [flag])) == 2
    message = capsys.readouterr().err.split("error: ")[-1]
    assert named in message and len(message) < 450 and message.count("\n") == 1
    assert not Path("run").exists()


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"data:\n  num_envs: 1\ndata:\n  num_envs: 2", "'data' is given twice"),
        (b"data:\n\tnum_envs: 1", "line 2"),
        (b"modle: {update_epochs: 1}", "modle"),
        (b"", "holds none"),
        (b"# caf\xe9\ndata: {}", "UTF-8"),
        (b"a: " + b"[" * 5000, "levels"),
        (BOMB.encode(), "100,000 values"),
        (b"#" * 1_000_001, "larger"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(content, named, capsys):
    Path("bad.yaml").write_bytes(content)
    assert cli("fit", "--config=bad.yaml") == 2
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    ("package", "flag", "extra"),
    [
        ("envpool", "--data.backend=envpool", "envpool"),
        ("ale_py", "--config=atari", "atari"),
        ("popgym", "--config=memory", "memory"),
    ],
)
def test_a_missing_extra_gives_the_install_command(package, flag, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert cli("fit", flag) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err


def test_a_folder_that_holds_a_run_is_refused_untouched(capsys):
    assert cli("fit", *SHORT, "--run_dir=a run é", "--report=true") == 0
    before = {path: path.read_bytes() for path in Path("a run é").rglob("*") if path.is_file()}
    assert cli("fit", *SHORT, "--run_dir=a run é") == 2
    assert "--run_dir 'a run é' --resume=auto" in capsys.readouterr().err
    assert before == {
        path: path.read_bytes() for path in Path("a run é").rglob("*") if path.is_file()
    }


def test_users_parts_are_found_in_the_working_directory_and_config_yaml_repeats_the_run():
    for name in ("objective", "estimator", "network"):
        shutil.copy(ROOT / "examples" / f"custom_{name}.py", f"my_{name}.py")
    parts = [
        "--model.policy_loss=my_objective.QuadraticPenalty",
        "--model.estimator=my_estimator.BoundedGAE",
    ]
    parts += [
        "--model.agent=my_network.ResidualAgent",
        "--model.agent.width=8",
        "--model.entropy=null",
    ]
    parts += ["--model.extra_objectives={=bonus: EntropyBonus}", "--model.optimizer=RMSprop"]
    assert cli("fit", "--config=cartpole", *SHORT, *parts, "--run_dir=a") == 0
    assert cli("fit", "--config=a/config.yaml", "--run_dir=b") == 0
    assert cli("evaluate", "b", "--episodes=1") == 0
    first, second = rows("a")[-1], rows("b")[-1]
    assert float(first["policy_loss/drift"]) == float(second["policy_loss/drift"]) > 0
    assert "'=bonus/loss" in second and "entropy/loss" not in second


def test_another_logger_replaces_wandb_but_not_the_csv():
    logger = "--trainer.logger={class_path: CSVLogger, init_args: {save_dir: mine}}"
    assert cli("fit", *SHORT, "--run_dir=a", logger) == 0
    assert [row["step"] for row in rows("mine/lightning_logs/version_0")] == ["32", "64"]
    assert len(rows("a")) == 2 and not Path("a/wandb").exists()
