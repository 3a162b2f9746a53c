"""A value means what YAML says, on every route."""

import json
import math
from pathlib import Path

import forked
import pytest
import yaml
from helpers import ROOT, SMALL, cli, rows
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import Timer
from toy_envs import Keeps

from ppo_lightning.cli.assembly import FitCLI
from ppo_lightning.cli.run_plan import plan_run
from ppo_lightning.errors import SettingError
from ppo_lightning.storage.settings import changes
from ppo_lightning.storage.yaml_text import dump_yaml, parse_yaml
from ppo_lightning.studies.file import read_study

TRICKY = ["1e3", "null", "None", "inf", "08", "-.5", "[1]", "a: b", "yes", "", " ", "-", "=", "<<"]
TRICKY += ["C:\\new", "it's", "🚀", "2026-01-01", "a\nb", "#x", "1:30", "${x}"]
TEXTS = st.sampled_from(TRICKY) | st.text(max_size=6)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXTS
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(TEXTS | st.integers() | st.none(), inner, max_size=3)
    ),
    max_leaves=6,
)
WRITTEN = '{pay: {0: 5}, top: .inf, odd: .nan, code: "1e3", word: "None", none: null, n: 1e3}'
MEANT = {"pay": {0: 5}, "top": math.inf, "odd": math.nan, "code": "1e3", "word": "None"}
MEANT |= {"none": None, "n": 1000}
KEEPS = [*SMALL, "--data.env_id=toy_envs:Keeps-v0"]


def made(*args):
    return FitCLI(plan_run(["--trainer.logger=false", *args]))


@settings(max_examples=300)
@given(VALUES)
def test_any_value_survives_a_write_and_a_read(value):
    for text in (dump_yaml(value), dump_yaml(value, one_line=True)):
        assert repr(parse_yaml(text)) == repr(yaml.safe_load(text)) == repr(value)


@settings(max_examples=8)
@given(st.lists(VALUES, min_size=6, max_size=6))
def test_any_value_reaches_its_part_from_a_file_or_a_flag_and_is_recorded(values):
    values = [*values, *TRICKY]
    filed = {f"filed{number}": value for number, value in enumerate(values)}
    Path("own.yaml").write_text(dump_yaml({"data": {"env_kwargs": filed}}), "utf-8")
    typed = {"all": values, "first": values[0]}
    flags = [f"--data.env_kwargs.{key}={dump_yaml(item, True)}" for key, item in typed.items()]
    command = made("--config=own.yaml", *flags)
    assert repr(command.datamodule.env_kwargs) == repr(filed | typed)
    assert repr(command.settings["data"]["init_args"]["env_kwargs"]) == repr(filed | typed)


def test_a_run_its_repeat_and_its_resume_give_the_environment_the_same_values():
    Path("own.yaml").write_text(f"variant: fast 🚀\ndata: {{env_kwargs: {WRITTEN}}}", "utf-8")
    for command in (
        [*KEEPS, f"--data.env_kwargs={WRITTEN}", "--data.total_steps=32", "--run_dir=flag"],
        [*KEEPS, "--config=own.yaml", "--data.total_steps=32", "--run_dir=run"],
        ["--config=run/config.yaml", "--run_dir=again", "--report=true"],
        ["--run_dir=run", "--resume=auto", "--data.total_steps=64"],
    ):
        Keeps.latest = None
        assert cli("fit", *command) == 0
        assert repr(Keeps.latest) == repr(MEANT)
    Keeps.latest = None
    assert cli("evaluate", "run", "--episodes=1", '--env_kwargs.more="08"') == 0
    assert repr(Keeps.latest) == repr(MEANT | {"more": "08"})
    assert yaml.safe_load(Path("again/config.yaml").read_bytes())["variant"] == "fast 🚀"


def test_a_studys_run_gets_its_name_and_values_as_typed(monkeypatch):
    monkeypatch.setattr("subprocess.Popen", forked.Popen)
    sizes = "num_envs: 2, rollout_steps: 16, total_steps: 32, env_id: 'toy_envs:Keeps-v0'"
    Path("study.yaml").write_text(
        f"variants:\n  1e-3: {{data: {{{sizes}, env_kwargs: {WRITTEN}}}}}"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    assert cli("study", "study.yaml", "--run_dir=out") == 0
    (run,) = Path("out").glob("runs/1e-3/*/seed-0")
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert repr(config["data"]["init_args"]["env_kwargs"]) == repr(MEANT)
    assert config["variant"] == "1e-3" and len(rows(run)) == 1
    assert not json.loads(Path("out/study.json").read_text())["runs"][0]["outdated"]


def test_a_variant_keeps_the_name_under_which_the_first_release_stored_it():
    Path("study.yaml").write_text("variants: {0.10: {}, 0.20: {}, off: {}}")
    study = read_study("study.yaml", has_runs=lambda variant: variant == "0.1")
    assert list(study.variants) == ["0.1", "0.20", "off"]


def test_flags_as_a_sweep_writes_them():
    flags = ["--model.max_kl=None", "--model.agent.memory", "None", "--variant=1e-3"]
    flags += ["--data.env_kwargs={'a': {'b': None, 'c': True}}", "--data.env_kwargs.a.d.0=-inf"]
    command = made("--config=memory", "--model.max_kl=0.1", *flags)
    assert command.model.max_kl is None and command.model.agent.memory is None
    assert command.datamodule.env_kwargs == {"a": {"b": None, "c": True, "d": {0: -math.inf}}}
    assert command.settings["variant"] == "1e-3"


def test_a_setting_with_no_value_is_left_as_it_was_and_null_is_none():
    Path("own.yaml").write_text(
        "data:\nmodel:\n  policy_loss:\n    # epsilon: 0.1\n  entropy: null\n  estimator:\n"
        "    gamma:\n  transforms:\n    - ScaleRewards\n    - # ClipRewards\n"
    )
    model = made("--config=cartpole", "--config=own.yaml").model
    assert type(model.policy_loss).__name__ == "ClipLoss" and model.entropy is None
    assert (model.estimator.gamma, len(model.transforms)) == (0.98, 1)
    assert parse_yaml("variants:\n  plain:\n  same:\n    model:\n") == {
        "variants": {"plain": None, "same": {}}
    }


def test_numbers_times_and_switches_are_as_typed():
    Path("own.yaml").write_text(
        "seed_everything: 010\nrun_dir: 2026_01.10\nreport: no\ntrainer: {max_time: 1:30:00}\n"
        "data: {env_kwargs: {on: 4:3, sizes: [64,128], day: 2026-01-01}}"
    )
    command = made("--config=own.yaml", "--config=mujoco", "--model.transforms=[]")
    (timer,) = (each for each in command.trainer.callbacks if isinstance(each, Timer))
    assert (command.config.seed_everything, timer.time_remaining()) == (10, 5400)
    assert (command.plan.run_dir.name, command.config.report) == ("2026_01.10", False)
    assert command.datamodule.env_kwargs == {"on": "4:3", "sizes": [64, 128], "day": "2026-01-01"}
    assert not command.model.transforms


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("data.total_steps", "100k", r"data.total_steps: .*whole number.* 100k"),
        ("data.total_steps", "100,000", r"data.total_steps: .* 100,000"),
        ("model.agent.hidden_sizes", "[1,024]", "1,024 may be one number or two"),
        ("model.estimator", "{gamma: 0,99}", "'99' has no value"),
        ("data.env_kwargs.is_slippery", "no", 'write false, or "no"'),
        ("data.env_kwargs", "{api_key: ${env:KEY}}", "needs quotes"),
    ],
)
def test_a_value_that_could_be_misread_is_refused_in_a_file_and_in_a_flag(key, value, named):
    *path, last = key.split(".")
    lines = [*(f"{name}:" for name in path), f"{last}: {value}"]
    Path("own.yaml").write_text("\n".join("  " * at + line for at, line in enumerate(lines)))
    for args in (["--config=own.yaml"], [f"--{key}={value}"], [f"--{key}", value]):
        with pytest.raises(SettingError, match=named):
            made(*args)


def test_a_flag_whose_variable_was_empty_is_refused():
    with pytest.raises(SettingError, match="--run_dir has no value"):
        made("--run_dir=")


def part(name, **arguments):
    return {"class_path": name, "init_args": arguments}


@pytest.mark.parametrize(
    ("key", "before", "after", "changed"),
    [
        ("reward", part("W", weights={"a": 1}), part("W", weights={"a": 1, "b": 1}), ".weights.b"),
        ("schedules", {"a": part("L")}, {"a": part("L"), "b": part("L")}, ".b"),
        ("transforms", [part("A")], [part("A"), part("B")], ""),
        ("wrappers", [part("A")], [part("A", size=2)], ""),
        ("transforms", [{"class_path": "A"}], [part("A", new_default=2)], None),
        ("streams", {"cost": part("C")}, {"cost": part("C", new_default=2)}, None),
    ],
)
def test_a_users_new_key_is_a_change_and_a_new_default_is_not(key, before, after, changed):
    found = changes(*({"data": part("D", **{key: value})} for value in (before, after)))
    assert list(found)[:1] == ([] if changed is None else [f"data.{key}{changed}"])


def test_what_was_read_is_the_callers_to_change():
    parse_yaml("a: [1]")["a"].append(2)
    assert parse_yaml("a: [1]") == {"a": [1]}


def test_an_emoji_that_json_has_cut_in_two_is_one_letter():
    assert parse_yaml(json.dumps({"variant": "🚀"})) == {"variant": "🚀"}
