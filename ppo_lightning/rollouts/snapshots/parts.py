"""The objects that environments have when they are made, under names that another process finds."""

import functools
import hashlib
import io
import os
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ppo_lightning.rollouts.snapshots import contents, secrets, surroundings
from ppo_lightning.rollouts.snapshots.layers import layers, simulator, with_copies

#: Beyond these, what an object holds is saved by value.
MOST_ITEMS, MOST_PARTS, DEEPEST, DEEPEST_GLOBAL = 1_000, 10_000, 64, 3
#: From this size on, equal data is stored once.
LARGE_BYTES = 2**16
SCALARS = (int, float, complex, bool, str, bytes, type(None))
INTERNAL = {"__builtins__", "__loader__", "__spec__", "__annotations__"}


class Parts:
    """Take it before the environments first step.

    Args:
        envs: The environments.
        makers: What made them, and may have shared its own objects with them.
        make: Makes another, as their ``EnvMaker`` does.
    """

    def __init__(self, envs: Sequence[Any], makers: Sequence[Any] = (), make: Any = None) -> None:
        self.by_name: dict[str, Any] = {}
        #: By an object's id. One that the program holds is known best by the program's name for it.
        self.names: dict[int, list[str]] = {}
        #: The digests of large lists and dicts of plain data, by id.
        self.tables: dict[int, bytes] = {}
        #: Those that only the environments have.
        self.private: list[Any] = []
        #: What the environments held when a snapshot was first loaded, and their secrets then.
        self.allowed: Any = None
        self.own_secrets = secrets.Secrets({})
        every = with_copies(envs)
        self.globals = surroundings.Globals(every)
        # Not named by the program's variables, which on a resume may hold other environments.
        stop = [layer for env in every for layer in layers(env)]
        classes = {cls for env in every for cls in type(simulator(env)).__mro__}
        modules = {"__main__", *(getattr(each, "__module__", "") for each in (*classes, *makers))}
        modules.discard("typing")  # every Env is a Generic, and it lists each library's overloads
        program: list[tuple[str, Any]] = []
        for module in sorted(modules & sys.modules.keys()):
            program.append((module, vars(sys.modules[module])))
            program += self._add(_named(module, vars(sys.modules[module])), DEEPEST_GLOBAL, stop)
        for cls in sorted(classes, key=repr):
            program.append((repr(cls), dict(vars(cls))))
            program += self._add(_named(repr(cls), vars(cls)), DEEPEST_GLOBAL, stop)
        given = self._add(_named("maker", dict(enumerate(makers))), DEEPEST, stop)
        given += self._walk([("env_kwargs", dict(getattr(make, "env_kwargs", {})))], DEEPEST)
        self._add(_named("process", _of_process() | self.globals.generators), 0)
        shared = set(self.names)
        own = [each for roots in _roots(envs) for each in self._add(roots, DEEPEST)]
        for name, value in own:
            if id(value) not in shared and id(value) in self.names and "its class" not in name:
                self.private.append(value)
        found = secrets.in_objects([*own, *given]) | secrets.in_variables()
        found |= secrets.in_objects((f"globals/{name}", value) for name, value in program)
        self.secrets = secrets.Secrets(found)
        self.arguments = surroundings.Arguments(envs, make, self.secrets)

    def secrets_now(self, envs: Sequence[Any]) -> secrets.Secrets:
        """With those that the environments have fetched since they were made."""
        held = (each for roots in _roots(envs) for each in self._walk(roots, DEEPEST))
        later = secrets.in_objects(held, later=True)
        return secrets.Secrets(self.secrets.by_name | secrets.in_variables() | later)

    def _add(
        self, roots: Iterable[tuple[str, Any]], deepest: int, stop: Sequence[Any] = ()
    ) -> list[tuple[str, Any]]:
        found = []
        for name, value in self._walk(roots, deepest, stop):
            found.append((name, value))
            if contents.kind_of(value) and self.by_name.setdefault(name, value) is value:
                self.names.setdefault(id(value), []).append(name)
            if table := as_table(value):
                self.tables[id(value)] = hashlib.sha256(table).digest()
        return found

    def _walk(
        self, roots: Iterable[tuple[str, Any]], deepest: int, stop: Sequence[Any] = ()
    ) -> Iterator[tuple[str, Any]]:
        waiting = deque((name, value, 0) for name, value in roots)
        seen = {id(each): each for each in stop}
        most = len(seen) + MOST_PARTS
        while waiting and len(seen) < most:
            name, value, depth = waiting.popleft()
            if type(value) in SCALARS or id(value) in seen:
                continue
            seen[id(value)] = value
            yield name, value
            if depth < deepest and id(value) not in self.tables:
                inside = _inside(value, contents.kind_of(value))
                waiting.extend((*child, depth + 1) for child in _named(name, inside))

    @functools.cached_property
    def engine_arrays(self) -> list[tuple[Any, str, np.ndarray]]:
        """MuJoCo's own memory, of which an environment may take a view at any time."""
        structs = {id(part): part for part in self.by_name.values() if contents.is_engine(part)}
        return [
            (struct, name, array)
            for struct in structs.values()
            if type(struct).__name__ in contents.BY_NAME
            for name, array in contents.engine_fields(struct).items()
            if isinstance(array, np.ndarray) and array.size
        ]


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise TypeError  # it is asked only about what is not built in


def as_table(value: Any) -> bytes | None:
    """A large list or dict of plain data, pickled."""
    if type(value) not in (list, dict) or len(value) < 64:
        return None
    stream = io.BytesIO()
    try:
        _PlainPickler(stream, 5).dump(value)
    except (TypeError, RecursionError):
        return None
    return stream.getvalue() if stream.tell() >= LARGE_BYTES else None


def _roots(envs: Sequence[Any]) -> list[list[tuple[str, Any]]]:
    every = enumerate(with_copies(envs))
    return [[(f"{at}", simulator(env)), (f"{at} wrapped", env)] for at, env in every]


def _of_process() -> dict[str, Any]:
    """What an environment may take hold of at any time, and must not get a copy of."""
    return {
        "os.environ": os.environ,
        "random": random.random.__self__,  # type: ignore[attr-defined]
        "numpy.random": np.random.random.__self__,  # type: ignore[attr-defined]
        "torch.random": torch.default_generator,
    }


def _named(name: str, items: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    return [
        (f"{name}/{key if type(key) in SCALARS else place}", item)
        for place, (key, item) in enumerate(items.items())
        if type(item) not in SCALARS and key not in INTERNAL
    ]


def _inside(value: Any, kind: contents.Kind | None) -> Mapping[Any, Any]:
    if kind is contents.MAPPING:
        return value if len(value) <= MOST_ITEMS else {}
    if kind is contents.SEQUENCE or isinstance(value, tuple):
        return dict(enumerate(value)) if len(value) <= MOST_ITEMS else {}
    if kind is not None and kind.write is contents.INSTANCE.write:
        return {**vars(value), "its class": type(value)}
    if kind is contents.TORCHRL:
        return {**kind.read(value), "its class": type(value)}
    if kind is contents.NETWORK:
        return contents.network_attributes(value)
    if isinstance(value, type):
        return vars(value) if kind else {}
    if isinstance(value, types.FunctionType):
        return {**dict(enumerate(value.__closure__ or ())), "defaults": value.__defaults__}
    if kind is not None and isinstance(value, types.CellType):
        return dict(enumerate(kind.read(value)))
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return {"self": value.__self__}
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    if isinstance(value, np.ndarray):
        return {"base": value.base}
    return {"its class": type(value)}
