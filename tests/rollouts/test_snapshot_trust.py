"""A snapshot runs no code unless it is trusted. All that the planted code does is leave a file."""

import collections
import dataclasses
import datetime
import enum
import functools
import io
import itertools
import logging
import os
import pickle
import random
import sys
import threading
import zlib
from pathlib import Path

import cloudpickle
import networkx
import numpy as np
import pytest
import scipy.spatial
import scipy.stats
import torch
from gymnasium.spaces import Box, Dict
from helpers import fit, small_data, small_ppo
from snapshotting import Walker, collecting, continued, following, saved

from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.snapshots.loading import load
from ppo_lightning.rollouts.snapshots.parts import Parts
from ppo_lightning.rollouts.snapshots.trust import trusted
from ppo_lightning.runtime import randomness

MARK = Path("mark")
SETTINGS = {"command": "train"}


def leave_mark(*_):
    Path("mark").touch()
    return 0


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


class MarksWhenMade:
    def __init__(self, *_):
        leave_mark()


class MarksWhenSet:
    def __setstate__(self, state):
        leave_mark()


class MarksWhenCalled:
    def __call__(self, *_):
        return leave_mark()


class MarksWhenDropped:
    def __del__(self):
        leave_mark()


def packed(stream):
    return torch.frombuffer(bytearray(zlib.compress(stream)), dtype=torch.uint8)


def new(cls):
    """Pickled as any instance is, without making one here."""
    return pickle.dumps(cls, 2)[:-1] + pickle.EMPTY_TUPLE + pickle.NEWOBJ


def torch_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


CALL = Call(leave_mark, ())
PLANTED = {
    "a function": pickle.dumps(CALL),
    "eval": pickle.dumps(Call(eval, ("open('mark', 'w').close()",))),
    "a method": pickle.dumps(Call(Path.touch, (MARK,))),
    "a constructor": pickle.dumps(Call(MarksWhenMade, ())),
    "an old-style constructor": f"(Ni{__name__}\nMarksWhenMade\n.".encode(),
    "__setstate__": new(MarksWhenSet) + pickle.NEWTRUE + pickle.BUILD + pickle.STOP,
    "__del__": new(MarksWhenDropped) + pickle.STOP,
    "a dropped result": pickle.dumps(CALL)[:-1] + pickle.POP + pickle.NONE + pickle.STOP,
    "an inner pickle": pickle.dumps(Call(pickle.loads, (pickle.dumps(CALL),))),
    "a tensor's file": pickle.dumps(Call(torch.storage._load_from_bytes, (torch_file(CALL),))),
    "an iterator": pickle.dumps(Call(list, (Call(iter, (leave_mark, 0)),))),
    "map": pickle.dumps(Call(list, (Call(map, (leave_mark, [1])),))),
    "its own code": cloudpickle.dumps(Call(lambda: Path("mark").touch(), ())),
    "an import": b"cplanted_module\nname\n.",
}


@pytest.fixture(scope="module")
def honest():
    return saved(Walker)[0]


@pytest.mark.parametrize("place", ["snapshot", "first release", "trial", "actions"])
@pytest.mark.parametrize("kind", PLANTED)
def test_a_planted_pickle_is_refused_and_not_run(kind, place, honest, monkeypatch):
    Path("planted_module.py").write_text("open('mark', 'w').close(); name = 0")
    monkeypatch.syspath_prepend(".")
    stream, trial = PLANTED[kind], honest["trial"]
    snapshot = honest["simulators"] | {"stream": packed(stream)}
    state = honest | {
        "snapshot": {"simulators": snapshot},
        "first release": {"simulators": packed(stream)},
        "trial": {"trial": trial | {"snapshot": snapshot}},
        "actions": {"trial": trial | {"actions": torch.tensor(list(stream), dtype=torch.uint8)}},
    }[place]  # fmt: skip
    with pytest.raises(CannotSnapshot, match="--trust"):
        continued(state, Walker)
    assert not MARK.exists()
    if place == "snapshot":  # which shows that it would have run
        with pytest.raises(CannotSnapshot):
            continued(trusted(state), Walker)
        sys.modules.pop("planted_module", None)
        assert MARK.exists()


def tampered(env, change):
    """A whole snapshot, of environments that someone else has changed."""
    with collecting(env) as collector:
        for each in collector.envs.envs:
            change(each.unwrapped)
        return collector.state_dict()


@pytest.mark.parametrize(
    "planted",
    [
        leave_mark,
        lambda action: leave_mark(),
        functools.partial(leave_mark, 1),
        MarksWhenMade,
        MarksWhenCalled(),
        MARK.touch,
        collections.defaultdict(leave_mark).__getitem__,
    ],
    ids=["function", "lambda", "partial", "class", "instance", "method", "factory"],
)
def test_the_environments_are_handed_nothing_to_call_later(planted):
    state = tampered(Walker, lambda env: setattr(env, "move", planted))
    with collecting(Walker) as untouched:
        expected = following(untouched)
    with collecting(Walker) as collector:
        with pytest.raises(CannotSnapshot, match="--trust"):
            collector.load_state_dict(state)
        assert torch.equal(following(collector), expected) and not MARK.exists()


def test_a_snapshot_does_not_write_into_the_rest_of_the_program(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "SETTINGS", SETTINGS, raising=False)
    state = tampered(Walker, lambda env: setattr(env, "settings", SETTINGS))
    continued(state, Walker)
    monkeypatch.setitem(SETTINGS, "command", "test")
    with pytest.raises(CannotSnapshot, match="writes into __main__/SETTINGS"):
        continued(state, Walker)
    assert SETTINGS == {"command": "test"}


@pytest.mark.parametrize("name", ["os\nenviron", f"{__name__}\nSETTINGS", "snapshotting\nWalker"])
@pytest.mark.parametrize("write", [b"VPLANTED\nV1\ns", b"N}VPLANTED\nV1\ns\x86b"])
def test_a_pickle_does_not_write_into_what_it_names(name, write, honest):
    stream = packed(f"c{name}\n".encode() + write + b".")
    with pytest.raises(CannotSnapshot, match="--trust"):
        continued(honest | {"simulators": stream}, Walker)
    assert "PLANTED" not in {*os.environ, *SETTINGS, *vars(Walker)}


def test_a_pickle_does_not_make_a_function_with_new(honest):
    class Coded(Walker):
        def start(self):
            self.code = self.function = lambda: 0

    code = cloudpickle.dumps((lambda: 0).__code__, 2)[2:-1]
    stream = b"ctypes\nFunctionType\n" + code + b"}\x86" + pickle.NEWOBJ + b"."
    with pytest.raises(CannotSnapshot, match=r"function\.__new__"):
        continued(honest | {"simulators": packed(stream)}, Coded)


class Unpickles(Walker):
    def __setstate__(self, state):
        vars(self).update(state)
        self.unpack()

    def unpack(self):
        pickle.loads(self.blob)


class Distributed(Walker):
    def __init__(self):
        self.noise = scipy.stats.norm(0, 1)


def plant_in_template(env):  # which SciPy's __setstate__ runs
    env.noise.dist._parse_arg_template += "\nopen('mark', 'w').close()"


@pytest.mark.parametrize(
    ("env", "change"),
    [
        (Unpickles, lambda env: setattr(env, "blob", pickle.dumps(CALL))),
        (Distributed, plant_in_template),
    ],
)
def test_a_setstate_that_runs_its_state_is_not_given_the_files(env, change):
    state = tampered(env, change)
    with pytest.raises(CannotSnapshot, match="--trust"):
        continued(state, env)
    assert not MARK.exists()
    continued(trusted(state), env)
    assert MARK.exists()


class Remade:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return Remade, (self.value,)


class NeedsACall(Walker):
    def start(self):
        self.held = Remade(self.np_random.random())

    def move(self, action):
        return self.held.value


@pytest.mark.parametrize(("backend", "trust"), [("sync", False), ("async", True)])
def test_episodes_restart_unless_the_resume_is_trusted(backend, trust, caplog):
    first = small_ppo()
    fit(first, small_data(NeedsACall, 2, backend=backend), max_epochs=1)
    first.trainer.save_checkpoint("half.ckpt")
    model = small_ppo()
    model.trust = trust
    with caplog.at_level(logging.INFO):
        fit(model, small_data(NeedsACall, 2, backend=backend), ckpt_path="half.ckpt")
    (line,) = (line for line in caplog.messages if line.startswith("Resuming"))
    assert model.env_steps == 64
    if trust:
        assert line == "Resuming at 32 steps, exactly."
    else:
        assert "episodes restart" in line and f"calls {__name__}.Remade; if you trust" in line


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: float


class Locked:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def __getstate__(self):
        return {"value": self.value}

    def __setstate__(self, state):
        self.__init__(state["value"])


class Tally(collections.defaultdict):
    pass


Point = collections.namedtuple("Point", "x y")
Side = enum.IntFlag("Side", "LEFT RIGHT", module=__name__)


class Laden(Walker):
    """It holds what users' environments do, made anew in each episode."""

    def start(self):
        drawn, self.seed = self.np_random.random(), int(self.np_random.integers(1000))
        self.records = [Slotted(drawn), Locked(drawn)]
        self.point, self.side = Point(drawn, np.float16(drawn)), Side.LEFT | Side.RIGHT
        self.counts = collections.defaultdict(lambda: drawn), Tally(int)
        self.calls = [lambda: drawn * self.steps, functools.partial(max, drawn, 0), self.count]
        self.calls += [self.np_random.random, random.Random(self.seed).random]
        self.iterators = [iter([drawn] * 9), itertools.cycle([drawn, 1]), itertools.count()]
        self.generators = np.random.default_rng(self.seed), np.random.RandomState(self.seed)
        self.torch = torch.Generator().manual_seed(self.seed), torch.nn.Linear(1, 1)
        self.time = datetime.datetime(2020, 1, 1) + datetime.timedelta(drawn)
        self.graph, self.log = networkx.path_graph(2 + self.seed % 5), logging.getLogger("walker")
        self.tree = scipy.spatial.KDTree(self.np_random.random((4, 1)))
        self.space = Dict(place=Box(0, 1 + drawn, ()), seed=self.seed)
        self.rows = np.array([(drawn, {1, 2})], [("x", "f4"), ("y", "O")])

    def count(self):
        self.counts[1]["calls"] += 1
        return self.counts[1]["calls"] + self.counts[0][self.steps]

    def move(self, action):
        found = [*(each.value for each in self.records), *self.point, self.side, self.time.hour]
        found += [*(call() for call in self.calls), *map(next, self.iterators)]
        found += [each.random() for each in self.generators]
        found += [self.torch[1](torch.rand(1, generator=self.torch[0])).item(), len(self.graph)]
        found += [self.tree.query([0])[0], self.space.sample()["place"], self.rows["x"][0]]
        return sum(map(float, found))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Laden, {}),
        (Distributed, {}),
        ("FrozenLake-v1", {}),
        ("Pendulum-v1", {"wrappers": ["ClipAction", "RecordEpisodeStatistics"]}),
        ("popgym:popgym-RepeatFirstEasy-v0", {}),
        ("popgym:popgym-BattleshipEasy-v0", {}),
    ],
)
def test_ordinary_environments_need_no_trust(env, settings):
    state, expected = saved(env, **settings)
    assert torch.equal(continued(state, env, **settings), expected)


def test_the_first_releases_copies_of_a_scripts_classes_give_way_to_the_scripts_own(monkeypatch):
    def script():
        phase = enum.Enum("Phase", "UP DOWN", module="__main__")
        body = type("Body", (), {"__module__": "__main__", "size": property(lambda self: 2)})
        monkeypatch.setattr(sys.modules["__main__"], "Phase", phase, raising=False)
        monkeypatch.setattr(sys.modules["__main__"], "Body", body, raising=False)
        return phase, body

    class FirstRelease(cloudpickle.Pickler):
        def persistent_id(self, value):
            return "0" if value is env else None

    (phase, body), env, file = script(), Walker(), io.BytesIO()
    simulator = {"phase": phase.DOWN, "body": body(), "steps": 3}, None
    generators = randomness.global_state(torch.device("cpu"))
    FirstRelease(file).dump(([env], [simulator], generators, None))

    (phase, body), fresh = script(), [Walker()]
    load(zlib.compress(file.getvalue()), fresh, Parts(fresh))
    assert fresh[0].phase is phase.DOWN and type(fresh[0].body) is body and fresh[0].steps == 3
