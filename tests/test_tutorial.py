"""Runs the code and the commands of docs/tutorial.md, as they are printed there."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from statistics import fmean

import pytest
from helpers import ROOT, cli

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")


def mean_return(room, policy):
    returns = []
    for seed in range(50):
        observation, _ = room.reset(seed=seed)
        total, truncated = 0, False
        while not truncated:
            observation, reward, _, truncated, _ = room.step(policy(observation))
            total += reward
        returns.append(total)
    return fmean(returns)


def test_the_tutorial_ends_with_an_onnx_policy_that_has_learned(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # the command adds the working folder
    files = re.findall(r"Save this as\s+`(\w+\.py)`.*?```python\n(.*?)```", PAGE, re.DOTALL)
    for name, code in files:
        Path(name).write_text(code, "utf-8")
    commands = [
        shlex.split(line) for line in re.findall(r"^ppo-lightning (.*)", PAGE, re.MULTILINE)
    ]
    assert [command[0] for command in commands] == ["fit", "evaluate", "export"]
    for command in commands:
        assert cli(*command) == 0

    deployed = runpy.run_path("deploy.py")

    room = deployed["room"]
    assert room.temperature == pytest.approx(21, abs=1)
    assert mean_return(room, lambda _: [2.0]) < -20  # half power, as an untrained policy gives
    assert mean_return(room, deployed["power"]) > -10
