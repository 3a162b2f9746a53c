"""The snapshot's stream: the environments, and then the contents of each part that they reach."""

import hashlib
import importlib
import io
import json
import os
import pickle
import sys
import types
import zlib
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.utils import EzPickle
from tensordict import LazyStackedTensorDict, TensorDict

from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.making import Env
from ppo_lightning.rollouts.snapshots import contents, secrets, sticky
from ppo_lightning.rollouts.snapshots.layers import with_copies
from ppo_lightning.rollouts.snapshots.parts import LARGE_BYTES, Parts, as_table
from ppo_lightning.runtime import private, randomness

CPU = torch.device("cpu")


def dump(
    envs: Sequence[Env], extra: Any, parts: Parts, device: torch.device = CPU
) -> dict[str, Any]:
    writer = Writer(parts, secrets.Secrets(parts.secrets.by_name | secrets.in_variables()))
    try:
        writer.write(envs, extra, device)
        if writer.new_secrets:  # copies of them may have been written before they were met
            met = {f"{key} {at}": text for at, (text, key) in enumerate(writer.new_secrets.items())}
            writer = Writer(parts, secrets.Secrets(parts.secrets_now(envs).by_name | met))
            writer.write(envs, extra, device)
        notes, arguments = _notes(with_copies(envs), writer), parts.arguments.unchanged(envs[0])
    except Exception as error:
        raise CannotSnapshot(writer.secrets.hide(first_line(error))) from error
    return {
        "stream": zlib.compress(writer.stream.getvalue(), 1),
        "large": writer.large,
        "arguments": json.dumps(arguments, sort_keys=True).encode(),
        "notes": json.dumps(notes).encode(),
    }


def _notes(envs: Sequence[Env], writer: "Writer") -> dict[str, Any]:
    """What a resume must know beside the stream."""
    known = writer.secrets
    names = [[known.hide(name) for name in known.names[text]] for text in writer.left_out]
    left_out = [secrets.shown(each) for each in names]
    if writer.copies_of_environ:
        left_out.append("os.environ")
    checksums, changed = writer.parts.globals.now(writer.numbers)
    return {
        "secrets": names,
        "left_out": left_out,
        "globals": checksums,
        "changed": changed,
        "sticky": [sticky.read(env) for env in envs],
        "sticky_is_lost": any(map(sticky.is_lost, envs)),
    }


class Table(bytes):
    """A pickled table, which loads as the table."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (bytes(self),)


class Writer(cloudpickle.Pickler):
    def __init__(self, parts: Parts, known: secrets.Secrets) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, 4)
        self.parts, self.secrets = parts, known
        self.reached: list[Any] = []
        #: The place of each among them, by its id.
        self.numbers: dict[int, int] = {}
        self.large: dict[str, bytes] = {}
        #: The number that stands for each secret in the stream.
        self.left_out: dict[str, int] = {}
        #: Those that it was not told of, each with its key.
        self.new_secrets: dict[str, str] = {}
        self.copies_of_environ: dict[int, Reduced] = {}

    def write(self, envs: Sequence[Env], extra: Any, device: torch.device) -> None:
        # Users' environments often draw from the global generators, or from one in their module.
        generators = randomness.global_state(device)
        generators["others"] = list(self.parts.globals.generators.values())
        self.dump((list(envs), generators, extra))
        for part in self.reached:  # which grows as it goes
            self.dump((part, self.contents_of(part)))
        self.dump(None)

    def contents_of(self, part: Any) -> Any:
        table = as_table(part) if id(part) in self.parts.tables else None
        if table and hashlib.sha256(table).digest() == self.parts.tables[id(part)]:
            has_secrets = self.secrets.split(table) or contents.is_copy_of_environ(part)
            if not has_secrets:
                return Table(table)
        return contents.kind_or_fixed(part).read(part)

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if cls is int or cls is float:
            return None
        if cls is str or cls is bytes:
            return self._id_of_text(value)
        if id(value) in self.numbers:
            return self.numbers[id(value)]
        if id(value) not in self.parts.names:
            return self._id_of_dict(value) if cls is dict else None
        number = self.numbers[id(value)] = len(self.reached)
        self.reached.append(value)
        blank = contents.kind_or_fixed(value).blank
        names = tuple(self.parts.names[id(value)])
        return number, names, contents.form(value), blank and blank(value)

    def _id_of_text(self, text: str | bytes) -> Any:
        if self.secrets.names and (pieces := self.secrets.split(text)):
            for place in range(1, len(pieces), 2):
                secret = os.fsdecode(pieces[place])
                pieces[place] = self.left_out.setdefault(secret, len(self.left_out))
            return pieces
        if isinstance(text, str) or len(text) < LARGE_BYTES:
            return None
        digest = hashlib.sha256(text).hexdigest()
        if digest not in self.large:
            self.large[digest] = zlib.compress(text, 1)
        return digest

    def _id_of_dict(self, items: dict[Any, Any]) -> Any:
        if contents.is_namespace(items):
            raise CannotSnapshot("it holds a module's globals; keep only what it needs of them")
        if contents.is_copy_of_environ(items):
            changed = {key: item for key, item in items.items() if os.environ.get(key) != item}
            copy = Reduced(_environment, (changed, sorted(os.environ.keys() - items.keys())), items)
            return self.copies_of_environ.setdefault(id(items), copy)
        for key, text in secrets.in_items(items, later=True):
            if text not in self.secrets.names:
                self.new_secrets[text] = key
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and contents.has_name(value):
            return NotImplemented  # by name, where cloudpickle would copy the script's own
        if isinstance(value, EzPickle):
            raise CannotSnapshot(
                f"a {type(value).__name__} inside it pickles without its state; make that in the "
                "environment's constructor"
            )
        if isinstance(value, contents.RESTORED_BY_LIGHTNING):  # a copy would hold its settings
            raise CannotSnapshot(
                f"it holds a {type(value).__name__}; give it that when it is made, or only what "
                "it needs of it"
            )
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return self._reduce_view(value) or NotImplemented
        if type(value) is torch.Tensor:
            return _reduce_tensor(value) or NotImplemented
        if type(value) is TensorDict:
            return _tensordict, (dict(value.items()), value.batch_size, value.device)
        if type(value) is LazyStackedTensorDict:
            return _stack, (list(value.tensordicts), value.stack_dim)
        if type(value) is types.CellType:
            return _cell, (), contents.CELL.read(value), None, None, _fill_cell
        if type(value) is types.FunctionType and _has_module(value):
            # cloudpickle would add a copy of each global that it names.
            own = (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
            return _function, (value.__globals__["__name__"], value.__code__, *own)
        return super().reducer_override(value)

    def _reduce_view(self, view: np.ndarray) -> tuple[Any, ...] | None:
        if view.base is None or not view.size:
            return None
        root = view
        while type(root.base) is np.ndarray:
            root = root.base
        owner: Any = root
        start = _address(view)
        if root.base is not None and id(root) not in self.parts.names:
            for struct, name, array in self.parts.engine_arrays:
                if 0 <= start - _address(array) < array.nbytes:
                    root, owner = array, Reduced(_field, (struct, name))
        if (owner is view) or not root.flags.forc or root.dtype.hasobject:
            return None
        return _view, (owner, start - _address(root), view.shape, view.strides, view.dtype)


class Reduced:
    """Loads as the result of a call. It keeps its original alive, whose id stands for it."""

    def __init__(self, function: Any, args: tuple[Any, ...], original: Any = None) -> None:
        self.function, self.args, self.original = function, args, original

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    base = private.base_of(tensor)
    if base is not None and base.dtype == tensor.dtype:
        return torch.as_strided, (base, tensor.shape, tensor.stride(), tensor.storage_offset())
    is_plain = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_quantized)
    if not is_plain or vars(tensor) or not tensor.is_contiguous() or tensor.storage_offset():
        return None
    # Torch would write a file for each, and a batched simulator has hundreds.
    return _tensor, (contents.TENSOR.read(tensor), tensor.dtype, tensor.shape, tensor.device)


def _has_module(function: types.FunctionType) -> bool:
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return getattr(module, "__dict__", None) is function.__globals__


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


# Stored snapshots call the rest by these names.


def _field(struct: Any, name: str) -> Any:
    if not contents.is_engine(struct):
        raise TypeError(f"a {type(struct).__name__} is no MuJoCo structure")
    return contents.engine_fields(struct)[name]


def _view(root: np.ndarray, offset: int, shape: Any, strides: Any, dtype: Any) -> np.ndarray:
    if root.dtype.hasobject or np.dtype(dtype).hasobject:
        raise TypeError("an array's memory cannot be read as objects")
    return np.ndarray(shape, dtype, root, offset, strides)


def _tensor(data: bytes, dtype: torch.dtype, shape: Any, device: torch.device) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.numel():
        tensor.copy_(torch.frombuffer(bytearray(data), dtype=dtype).view(shape))
    return tensor.to(device)


def _tensordict(entries: dict[str, Any], batch_size: Any, device: Any) -> TensorDict:
    return TensorDict(entries, batch_size, device)


def _stack(tensordicts: list[TensorDict], dim: int) -> LazyStackedTensorDict:
    return LazyStackedTensorDict(*tensordicts, stack_dim=dim)


def _environment(changed: dict[str, Any], missing: list[str]) -> dict[str, Any]:
    return contents.copy_of_environ(changed, missing)


def _cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, held: list[Any]) -> None:
    contents.CELL.write(cell, held)


def _function(module: str, code: Any, closure: Any, *rest: Any) -> types.FunctionType:
    function = types.FunctionType(code, vars(importlib.import_module(module)), closure=closure)
    function.__defaults__, function.__kwdefaults__, function.__dict__ = rest
    return function
