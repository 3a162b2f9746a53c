from pathlib import Path

import pytest
from helpers import cli

from ppo_lightning.errors import SettingError
from ppo_lightning.studies.file import read_study


def read(text):
    Path("study.yaml").write_text(text)
    return read_study("study.yaml")


def test_a_grid_expands_into_named_variants():
    study = read("grid: {model.learning_rate: [1e-3, 1e-4], model: {estimator: [GAE, TD0]}}")
    assert list(study.variants) == [
        "learning_rate=0.001 estimator=GAE",
        "learning_rate=0.001 estimator=TD0",
        "learning_rate=0.0001 estimator=GAE",
        "learning_rate=0.0001 estimator=TD0",
    ]
    assert study.variants["learning_rate=0.0001 estimator=TD0"][-2:] == [
        {"model": {"learning_rate": 0.0001}},
        {"model": {"estimator": "TD0"}},
    ]


def test_the_objectives_study_is_the_whole_of_table_1_and_flags_choose_a_part():
    study = read_study("studies/objectives")
    assert (len(study.variants), len(study.envs), len(study.seeds)) == (11, 7, 3)
    part = study.subset(["none", "clip"], ["Hopper-v5"], ["0,2"])
    assert (len(part.variants), part.envs, part.seeds) == (4, ["Hopper-v5"], [0, 2])
    with pytest.raises(SettingError, match="--envs names 'Hopper'"):
        study.subset([], ["Hopper"], [])


@pytest.mark.parametrize("name", ["objectives", "lambda", "baselines"])
def test_every_variant_of_a_shipped_study_passes_its_check(name, capsys):
    study = read_study(f"studies/{name}")
    flags = ["--envs", study.envs[1], "--seeds=0", "--shard=99/100", "--run_dir=out"]
    assert cli("study", f"studies/{name}", *flags) == 0
    assert f"{len(study.variants)} pending" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [1]\nvariants: {a: {}}", "has the key 'seed'"),
        ("seeds: [1, 1]\nvariants: {a: {}}", "twice"),
        ("seeds: [one]\nvariants: {a: {}}", "whole numbers"),
        (f"base: [{'x' * 300}, ~nobody_at_all/a]\nvariants: {{a: {{}}}}", "neither a file"),
        ("base: MUJOCO\nvariants: {a: {}}", "the nearest are mujoco,"),
        ("seeds: [1]\nbase:\xa0cartpole\nvariants: {a: {}}", "line 2 holds a no-break space"),
        ("base: cartpole", "needs 'variants'"),
        ("variants: {a: {seed_everything: 3}}", "which the study sets itself"),
        ("grid: {model.learning_rate: 3}", "lists of values"),
        (f"grid: {{{', '.join(f'{key}: [1, 2, 3]' for key in 'abcdefghijklmnopqrst')}}}", "10,000"),
    ],
)
def test_a_bad_file_is_refused(text, message):
    with pytest.raises(SettingError, match=message):
        read(text)


def test_a_mistake_in_the_last_variant_stops_the_study_before_any_run(capsys):
    read("base: cartpole\nvariants: {fine: {}, typo: {model: {learning_rat: 1}}}")
    assert cli("study", "study.yaml", "--run_dir=out") == 2
    assert "variant 'typo'" in capsys.readouterr().err and not Path("out").exists()
