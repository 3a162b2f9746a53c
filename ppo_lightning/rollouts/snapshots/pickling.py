"""The snapshot's stream: the environments, and then the contents of each part that they reach."""

import functools
import hashlib
import io
import operator
import pickle
import types
import zlib
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.utils import EzPickle

from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.making import Env
from ppo_lightning.rollouts.snapshots import contents, released
from ppo_lightning.rollouts.snapshots.parts import LARGE_BYTES, Parts, as_table
from ppo_lightning.runtime import private, randomness


def dump(envs: Sequence[Env], extra: Any, parts: Parts | None = None) -> dict[str, Any]:
    stream = io.BytesIO()
    writer = Writer(stream, parts or Parts(envs))
    try:
        # Users' environments often draw from the global generators.
        writer.dump((list(envs), randomness.global_state(released.CPU), extra))
        for part in writer.reached:  # which grows as it goes
            writer.dump((part, writer.contents_of(part)))
        writer.dump(None)
    except Exception as error:
        raise CannotSnapshot(first_line(error)) from error
    return {"stream": zlib.compress(stream.getvalue(), 1), "large": writer.large}


def load(snapshot: Any, fresh: Sequence[Env], parts: Parts | None = None) -> tuple[list[Env], Any]:
    """The saved environments, made of the parts of ``fresh``. This runs pickled code."""
    if isinstance(snapshot, bytes):
        return released.load(snapshot, fresh)
    try:
        reader = Reader(snapshot, parts or Parts(fresh))
        envs, generators, extra = reader.load()
        # The innermost first, since a __setstate__ may read what it is given.
        for part, saved in reversed(list(iter(reader.load, None))):
            _kind(part).write(part, saved)
    except Exception as error:
        raise CannotSnapshot(first_line(error)) from error
    randomness.restore_global_state(generators, released.CPU)
    return envs, extra


class Table(bytes):
    """A pickled table, which loads as the table."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (bytes(self),)


class Writer(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, parts: Parts) -> None:
        super().__init__(stream, 4)
        self.parts = parts
        self.reached: list[Any] = []
        self.large: dict[str, bytes] = {}
        self._numbers: dict[int, int] = {}

    def contents_of(self, part: Any) -> Any:
        table = as_table(part) if id(part) in self.parts.tables else None
        if table and hashlib.sha256(table).digest() == self.parts.tables[id(part)]:
            return Table(table)
        return _kind(part).read(part)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is bytes and len(value) >= LARGE_BYTES:
            digest = hashlib.sha256(value).hexdigest()
            if digest not in self.large:
                self.large[digest] = zlib.compress(value, 1)
            return digest
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        if id(value) not in self.parts.names:
            return None
        number = self._numbers[id(value)] = len(self.reached)
        self.reached.append(value)
        blank = _kind(value).blank
        return number, tuple(self.parts.names[id(value)]), _form(value), blank and blank(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and contents.has_name(value):
            return NotImplemented  # by name, where cloudpickle would copy the script's own
        if isinstance(value, EzPickle):
            raise CannotSnapshot(f"a {type(value).__name__} inside it pickles without its state")
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return self._reduce_view(value) or NotImplemented
        base = private.base_of(value) if type(value) is torch.Tensor else None
        if base is not None and base.dtype == value.dtype:
            return torch.as_strided, (base, value.shape, value.stride(), value.storage_offset())
        return super().reducer_override(value)

    def _reduce_view(self, view: np.ndarray) -> tuple[Any, ...] | None:
        if view.base is None or not view.size:
            return None
        root = view
        while type(root.base) is np.ndarray:
            root = root.base
        owner: Any = root
        if root.base is not None and id(root) not in self.parts.names:
            for struct, name, array in self.parts.engine_arrays:
                if 0 <= _address(view) - _address(array) < array.nbytes:
                    root, owner = array, Field(struct, name)
        if (owner is view) or not root.flags.forc or root.dtype.hasobject:
            return None
        offset = _address(view) - _address(root)
        return _view, (owner, offset, view.shape, view.strides, view.dtype)


class Field:
    """Loads as that array of a MuJoCo structure."""

    def __init__(self, struct: Any, name: str) -> None:
        self.struct, self.name = struct, name

    def __reduce__(self) -> tuple[Any, ...]:
        return _field, (self.struct, self.name)


class Reader(pickle.Unpickler):
    def __init__(self, snapshot: dict[str, Any], parts: Parts) -> None:
        super().__init__(io.BytesIO(zlib.decompress(snapshot["stream"])))
        self.parts = parts
        self.large = functools.cache(lambda digest: zlib.decompress(snapshot["large"][digest]))
        self.found: dict[int, Any] = {}
        self.taken: set[int] = set()

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, str):
            return self.large(pid)
        if isinstance(pid, int):
            return self.found[pid]
        number, names, form, blank = pid
        own = [self.parts.by_name[name] for name in names if name in self.parts.by_name]
        fitting = [part for part in own if _form(part) == form and id(part) not in self.taken]
        if not (fitting or blank):
            raise CannotSnapshot(f"the new environments have no {form[0]} as {names[-1]}")
        part = self.found[number] = fitting[0] if fitting else blank[0](*blank[1:])
        self.taken.add(id(part))
        return part


def _kind(part: Any) -> contents.Kind:
    kind = contents.kind_of(part)
    return kind or contents.FIXED


def _form(part: Any) -> tuple[Any, ...]:
    """What a part of the new environment must share with the saved one, to take its contents."""
    if isinstance(part, np.ndarray):
        return "array", part.shape, str(part.dtype), part.strides
    if isinstance(part, torch.Tensor):
        return "tensor", tuple(part.shape), str(part.dtype)
    if isinstance(part, type | types.FunctionType):
        return (part.__qualname__,)
    return (type(part).__qualname__,)


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def _field(struct: Any, name: str) -> Any:
    return operator.attrgetter(name)(struct)


def _view(root: np.ndarray, offset: int, shape: Any, strides: Any, dtype: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, root, offset, strides)
