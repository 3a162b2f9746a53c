"""A value means what YAML says, on every route."""

import json
import math
from pathlib import Path

import yaml
from helpers import ROOT, SMALL, cli, rows
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_envs import Keeps

from ppo_lightning.cli.fit import FitCLI
from ppo_lightning.cli.run_plan import plan_run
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
KEEPS = [*SMALL, "--data.env_id=toy_envs:Keeps-v0", "--report=false"]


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


def test_an_emoji_that_json_has_cut_in_two_is_one_letter():
    assert parse_yaml(json.dumps({"variant": "🚀"})) == {"variant": "🚀"}
