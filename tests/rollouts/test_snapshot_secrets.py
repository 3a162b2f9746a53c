"""What simulators keep of secrets reaches no checkpoint, and a resume gives them their own."""

import functools
import logging
import os
import types
import urllib.parse
from pathlib import Path

import pytest
import torch
from helpers import SMALL, checkpoint, cli
from snapshotting import Walker, collecting, continued, following, readable, saved

from ppo_lightning.rollouts.environments import CannotSnapshot

OLD, NEW = "sk-old/3141592653", "sk-new/2718281828"


class Client(Walker):
    def __init__(self, keep):
        self.kept = keep(os.environ["SIM_TOKEN"])


def closure(token):
    return lambda: token


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (str, str),
        (str.encode, bytes.decode),
        (lambda token: {"headers": [f"Bearer {token}"]}, lambda kept: kept["headers"][0][7:]),
        (lambda token: types.SimpleNamespace(value=token), lambda kept: kept.value),
        (lambda token: {token: 1}, lambda kept: next(iter(kept))),
        (closure, lambda kept: kept()),
        (lambda token: functools.partial(str, token), lambda kept: kept()),
        (lambda token: urllib.parse.quote(token, safe=""), urllib.parse.unquote),
        (lambda token: [token, *range(30_000)], lambda kept: kept[0]),
        (lambda _: os.environ, lambda kept: kept["SIM_TOKEN"]),
        (lambda _: os.environ.copy(), lambda kept: kept["SIM_TOKEN"]),
    ],
    ids=[
        *("text", "bytes", "header", "record", "key", "closure", "partial", "quoted", "table"),
        *("environ", "copy"),
    ],
)
def test_a_variable_is_not_stored_and_a_resume_has_the_new_value(keep, read):
    make = functools.partial(Client, keep)
    os.environ["SIM_TOKEN"] = OLD
    state, expected = saved(make)
    assert b"3141592653" not in readable(state) and b"steps" in readable(state["simulators"])
    os.environ["SIM_TOKEN"] = NEW
    with collecting(make) as collector:
        collector.load_state_dict(state)
        assert torch.equal(following(collector), expected)
        assert [read(env.unwrapped.kept) for env in collector.envs.envs] == [NEW, NEW]


class LogsInLater(Walker):
    def __init__(self):
        self.session = None

    def move(self, action):
        self.session = self.session or f"id={os.environ['SIM_TOKEN']}"
        return action


def test_a_variable_that_is_read_in_mid_run_and_is_missing_on_a_resume():
    os.environ["SIM_TOKEN"] = OLD
    state, _ = saved(LogsInLater)
    assert OLD.encode() not in readable(state)
    os.environ["SIM_TOKEN"] = NEW
    with collecting(LogsInLater) as collector:
        collector.load_state_dict(state)
        assert collector.call("session", (), {}) == [f"id={NEW}"] * 2
    del os.environ["SIM_TOKEN"]
    with pytest.raises(CannotSnapshot, match="the secret 'SIM_TOKEN' is in no checkpoint"):
        continued(state, LogsInLater)


def test_a_file_cannot_ask_for_a_secret_that_the_environments_do_not_use():
    os.environ["OTHER_TOKEN"] = OLD
    with collecting(Walker) as collector:
        collector.envs.envs[0].unwrapped.url = f"/upload?{OLD}"
        state = collector.state_dict()
    with pytest.raises(CannotSnapshot, match="hands the environments the secret 'OTHER_TOKEN'"):
        continued(state, Walker)


class Keyed(Walker):
    def __init__(self, api_key):
        self.header = f"Bearer {api_key}"
        self.password = Path("password").read_text()

    def move(self, action):
        Path("sent").write_text(f"{self.header} {self.password}")
        return action


def test_a_run_stores_no_secret_setting_or_attribute_and_says_so_once(caplog):
    Path("password").write_text("old-word-1618")
    flags = [*SMALL, f"--data.env_id={__name__}.Keyed", "--data.backend=async"]
    flags += ["--data.total_steps=96", "--run_dir=run"]
    with caplog.at_level(logging.INFO):
        assert cli("fit", *flags, f"--data.env_kwargs.api_key={OLD}", "--trainer.max_epochs=2") == 0
    (line,) = (line for line in caplog.messages if "the simulators hold" in line)
    assert line.endswith(": api_key, password.")
    for name in ("last", "best"):
        stored = readable(checkpoint("run", name))
        assert OLD.encode() not in stored and b"old-word" not in stored

    Path("password").write_text("new-word-1414")
    again = ["--resume=auto", f"--data.env_kwargs.api_key={NEW}", "--trainer.max_epochs=-1"]
    with caplog.at_level(logging.INFO):
        assert cli("fit", *flags, *again) == 0
    assert "Resuming at 64 steps, exactly." in caplog.messages
    assert Path("sent").read_text() == f"Bearer {NEW} new-word-1414"


class Guessing(Walker):
    def start(self):
        self.secret = str(self.np_random.choice(["crane", "slates", "audio", "trace"]))
        self.eos_token = self.obs_key = f"<end-{self.np_random.integers(10**9)}>"

    def move(self, action):
        return sum(f"{self.secret}{self.eos_token}{self.obs_key}".encode())


def test_a_games_secret_word_and_tokens_of_text_are_state(caplog):
    with caplog.at_level(logging.INFO):
        state, expected = saved(Guessing)
    assert torch.equal(continued(state, Guessing), expected) and "secrets" not in caplog.text
