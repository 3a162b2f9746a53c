"""Values of any depth as trees: reading them, storing what has changed, and writing that back."""

import concurrent.futures
import copy
import functools
import hashlib
import io
import logging
import os
import pickle
import threading
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ppo_lightning.errors import first_line
from ppo_lightning.storage import digests
from ppo_lightning.storage.secrets import SHORTEST_TO_HIDE, is_secret_name, known_values
from ppo_lightning.storage.state.kinds import (
    KINDS,
    SEQUENCES,
    CannotRestore,
    is_plain,
    split_by_item,
    split_by_pair,
)

DEEPEST = 32
#: Shorter text under a secret's name may be an ordinary word, which other text holds by chance.
LONG = 12
#: Unchanged tensors and generators are stored up to this size: they may have been drawn at random.
CONSTANT_BYTES = 2**20
#: These hold nothing that training depends on.
STATELESS = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(functools.partial, logging.Logger, threading.Thread, concurrent.futures.Executor),
    *(type(threading.Lock()), type(threading.RLock())),
)
GENERATORS = ("torch generator", "numpy generator", "random state", "random")
#: Others hold these too, so they are written into wherever the new process has made one.
SHARED = ("optimizer", "network", "sampler", *GENERATORS)
IMMUTABLE = ("plain", "size", "path", "choice", "alias", "secret", "opaque")
Path = tuple[Any, ...]


@dataclass
class Node:
    """One value. Beside ``KINDS``, it is an ``alias``, a ``secret``, ``opaque`` or ``hidden``."""

    value: Any
    kind: str
    data: Any = None
    inner: dict[Any, "Node"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        items = self.data if self.kind in ("tensor", "array", "torch generator") else ()
        tensors = [item for item in items if isinstance(item, Tensor)]
        self.bytes: int = sum(each.nbytes for each in tensors) + (self.kind in GENERATORS)
        self.bytes += sum(node.bytes for node in self.inner.values())
        own = [digests.of_tensors(tensors), tensors[0].shape, items[1:]] if tensors else self.data
        inner = [(key, node.digest) for key, node in self.inner.items()]
        self.digest: str = hashlib.sha256(ascii((self.kind, own, inner)).encode()).hexdigest()[:16]

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, "Node"]]:
        yield path, self
        for key, node in self.inner.items():
            yield from node.walk((*path, key))


def read(value: Any, known: Mapping[str, Any]) -> Node:
    """``known`` names objects that are saved elsewhere, such as the model's parameters."""
    secrets = _secret_values()
    tree = _read(value, known, secrets)
    # What it keeps under a secret's name, it may keep under another name too.
    named = {os.fsdecode(node.value) for _, node in tree.walk() if node.kind == "secret"}
    if new := {text for text in named if len(text) >= LONG and not _holds(text, secrets)}:
        return _read(value, known, [*secrets, *new])
    return tree


def _read(value: Any, known: Mapping[str, Any], secrets: list[str]) -> Node:
    places: dict[int, Path | str] = {id(each): name for name, each in known.items()}
    places.pop(id(None), None)

    def node(value: Any, path: Path) -> Node:
        may_be_secret = isinstance(value, str | bytes) or type(value) in SEQUENCES
        is_secret = may_be_secret and (_holds(value, secrets) or any(map(is_secret_name, path)))
        if is_secret and isinstance(value, str | bytes):
            return Node(value, "secret")
        if id(value) in places:
            return Node(value, "alias", places[id(value)])
        name = next((name for name, kind in KINDS.items() if kind.takes(value)), None)
        is_stateless = isinstance(value, STATELESS) and name != "sampler"
        if name is None or is_stateless or len(path) > DEEPEST:
            return _unreadable(value)
        if not is_plain(value):
            places[id(value)] = path
        if is_secret:
            name, (data, inner) = "sequence", split_by_item(value)
        elif name == "mapping" and _holds(list(value), secrets):
            data, inner = split_by_pair(value)
        else:
            data, inner = KINDS[name].split(value)
        return Node(value, name, data, {k: node(each, (*path, k)) for k, each in inner.items()})

    return node(value, ())


def _holds(value: Any, secrets: list[str]) -> bool:
    if type(value) in SEQUENCES:
        return any(_holds(each, secrets) for each in value if type(each) in (str, bytes, tuple))
    if isinstance(value, bytes):
        return any(os.fsencode(secret) in value for secret in secrets)
    return isinstance(value, str) and any(secret in value for secret in secrets)


def _secret_values() -> list[str]:
    """A component may keep one under any name, or inside a longer string."""
    variables = {value for name, value in os.environ.items() if is_secret_name(name)}
    return [value for value in variables | known_values() if len(value) >= SHORTEST_TO_HIDE]


def _unreadable(value: Any) -> Node:
    """It cannot be saved. It is ``opaque`` if a change would show, and ``hidden`` if not."""
    name = type(value).__name__
    if isinstance(value, STATELESS):
        return Node(value, "opaque", (name, getattr(value, "__qualname__", "")))
    if isinstance(value, io.IOBase):
        is_read = not value.closed and value.readable()
        return Node(value, "hidden" if is_read else "opaque", (name, ""))
    try:
        return Node(value, "opaque", (name, hashlib.sha256(pickle.dumps(value)).hexdigest()))
    except Exception:  # a __reduce__ may raise anything
        return Node(value, "hidden", (name, ""))


def store(now: Node, start: Node | None) -> dict[str, Any]:
    """Plain data. Of what is as it was at the ``start``, mostly just a digest."""
    if start is not None and start.digest == now.digest:
        hidden = [path for path, node in now.walk() if node.kind == "hidden"]
        small = 0 < now.bytes <= CONSTANT_BYTES
        return {
            "digest": now.digest,
            "hidden": hidden,
            "drawn": _whole(now, start) if small else None,
        }
    return _whole(now, start)


def _whole(now: Node, start: Node | None) -> dict[str, Any]:
    before = {} if start is None or now.kind in GENERATORS else start.inner
    return {
        "kind": now.kind,
        "data": _copied(now.data),
        "inner": {key: store(node, before.get(key)) for key, node in now.inner.items()},
        "in_place": start is not None and start.value is now.value,
        "start": None if start is None else start.digest,
    }


def _copied(data: Any) -> Any:
    if type(data) is tuple and data and isinstance(data[0], Tensor):
        return data[0].to("cpu", copy=True), *data[1:], {"on_cpu": data[0].is_cpu}
    return data


class Writer:
    """Puts stored values in the place of those of a new process, and notes what it cannot.

    Args:
        now: The new process's values.
        known: As for ``read``.
        device: For tensors that were not on the CPU.
        same_arguments: Whether the owner was made as before. If not, its constants are its own.
    """

    def __init__(
        self, now: Node, known: Mapping[str, Any], device: torch.device, same_arguments: bool
    ) -> None:
        self.places: dict[Any, Any] = {path: node.value for path, node in now.walk()} | dict(known)
        self.device = device
        self.same_arguments = same_arguments
        #: For each value that is not as it was saved, why.
        self.flaws: dict[Path, str] = {}

    def write(self, stored: Mapping[str, Any], now: Node | None, path: Path) -> Any:
        """The value for that place. Raises ``CannotRestore`` if there is none."""
        try:
            if "digest" in stored:
                return self._unchanged(stored, now, path)
            return self._changed(stored, now, path)
        except (CannotRestore, LookupError, TypeError, ValueError, RuntimeError) as error:
            is_ours = isinstance(error, CannotRestore)
            reason = str(error) if is_ours else f"cannot be restored ({first_line(error)})"
            if now is None:
                raise CannotRestore(reason) from error
            self.flaws[path] = reason
            return now.value

    def _unchanged(self, stored: Mapping[str, Any], now: Node | None, path: Path) -> Any:
        for inner in stored["hidden"]:
            self.flaws[(*path, *inner)] = "cannot be saved"
        if now is not None and (now.digest == stored["digest"] or not self.same_arguments):
            return now.value
        if stored["drawn"] is None:
            raise CannotRestore("starts with another value")
        return self._changed(stored["drawn"], now, path)

    def _changed(self, stored: Mapping[str, Any], now: Node | None, path: Path) -> Any:
        name, data = stored["kind"], stored["data"]
        if name == "alias":
            if data not in self.places:
                raise CannotRestore("refers to something that is not there")
            return self.places[data]
        if name not in KINDS:
            if now is None or name == "hidden" or (now.kind, now.data) != (name, data):
                raise CannotRestore(f"cannot be saved, being a {data[0] if data else name}")
            return now.value
        now = now if now is not None and now.kind == name else None
        target = self._target(stored, now)
        self.places.pop(path, None)
        if target is not None:
            self.places[path] = target
        inner = {
            key: self.write(each, now and now.inner.get(key), (*path, key))
            for key, each in stored["inner"].items()
        }
        self.places[path] = KINDS[name].join(self._placed(data), inner, target)
        return self.places[path]

    def _target(self, stored: Mapping[str, Any], now: Node | None) -> Any:
        """The object to write into, which keeps whatever else refers to it."""
        name = stored["kind"]
        if now is None:
            return self._copy_like(stored) if name == "network" else None
        has_class = name in ("object", "optimizer", "sequence", "mapping", "network")
        if has_class and _class_in(stored["data"]) != _class_in(now.data):
            return None
        trains = name == "tensor" and (isinstance(now.value, nn.Parameter) or stored["data"][2])
        return now.value if stored["in_place"] or trains or name in SHARED else None

    def _copy_like(self, stored: Mapping[str, Any]) -> nn.Module | None:
        """A network that is made in mid-run is mostly a copy of another, such as the agent."""
        for other in self.places.values():
            if isinstance(other, nn.Module):
                data, tensors = KINDS["network"].split(other)
                if data[0] == stored["data"][0] and tensors.keys() == stored["inner"].keys():
                    return copy.deepcopy(other)
        return None

    def _placed(self, data: Any) -> Any:
        if type(data) is tuple and data and isinstance(data[0], Tensor):
            values, *rest, place = data
            return values.to("cpu" if place["on_cpu"] else self.device), *rest
        return data


def _class_in(data: Any) -> str:
    return data if isinstance(data, str) else data[0]
