"""For each kind of object that can change: reading what it holds, and writing that back."""

import collections
import copy
import os
import pickle
import random
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.utils import EzPickle
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from ppo_lightning.rollouts.snapshots import own_code, torchrl_state
from ppo_lightning.rollouts.snapshots.trust import plain

RESTORED_BY_LIGHTNING = (Trainer, LightningDataModule, Logger)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_OF_EVERY_NETWORK = vars(torch.nn.Module()).keys()


class Kind(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]
    #: A function and its arguments, for an empty one where the new environment has no such part.
    blank: Callable[[Any], tuple[Any, ...]] | None = None


def kind_of(value: Any) -> Kind | None:
    """None for an object that is pickled by value."""
    cls = type(value)
    if value is os.environ or (cls in (dict, list) and is_namespace(value)):
        return FIXED
    if cls in BY_TYPE:
        return BY_TYPE[cls]
    if cls is np.ndarray:  # a view of another array is saved as that
        return None if isinstance(value.base, np.ndarray) or value.dtype.hasobject else ARRAY
    if isinstance(value, torch.Tensor):
        return TENSOR
    if isinstance(value, torch.nn.Module):
        return TORCHRL if torchrl_state.is_module(value) else NETWORK
    if isinstance(value, torch.optim.Optimizer):
        return OPTIMIZER
    if own_code.package(cls) == "pygame" and cls.__name__ in ("Surface", "Font", "Clock"):
        return FIXED  # they do not pickle; if the new one's will not do, the trial shows it
    if cls.__name__ in BY_NAME:
        return BY_NAME[cls.__name__]
    if isinstance(value, type | types.FunctionType):
        unnamed = FIXED if isinstance(value, type) else FUNCTION
        return None if has_name(value) else unnamed
    if is_engine(value) or isinstance(value, RESTORED_BY_LIGHTNING):
        return FIXED
    is_plain = cls.__new__ is object.__new__ and hasattr(value, "__dict__")
    reduces = (
        cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__
    )
    slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return INSTANCE if is_plain and not (reduces or slots) else None


def kind_or_fixed(part: Any) -> Kind:
    return kind_of(part) or FIXED


def form(part: Any) -> tuple[Any, ...]:
    """What a part of the new environment must share with the saved one, to take its contents."""
    if isinstance(part, np.ndarray):
        return "array", part.shape, str(part.dtype), part.strides
    if isinstance(part, torch.Tensor):
        return "tensor", tuple(part.shape), str(part.dtype)
    if isinstance(part, type | types.FunctionType):
        return (part.__qualname__,)
    return (type(part).__qualname__,)


def is_engine(value: Any) -> bool:
    return own_code.package(type(value)) == "mujoco"


def is_namespace(value: Any) -> bool:
    """Whether it is a module's globals, or decides what an import finds."""
    if type(value) is dict and "__spec__" in value:
        return getattr(sys.modules.get(value.get("__name__", "")), "__dict__", None) is value
    return value is sys.modules or value is sys.path


def is_copy_of_environ(value: Any) -> bool:
    """Whether it has most of the process's variables, among which any may be a secret."""
    if type(value) is not dict or 2 * len(value) <= len(os.environ) or "PATH" not in value:
        return False
    shared = [key for key, text in os.environ.items() if _is_text(value.get(key), text)]
    return 2 * len(shared) > len(os.environ)


def _is_text(value: Any, text: str) -> bool:
    return type(value) is str and value == text


def copy_of_environ(changed: dict[str, Any], missing: list[str]) -> dict[str, Any]:
    return {key: text for key, text in os.environ.items() if key not in missing} | changed


def has_name(value: Any) -> bool:
    """Whether a class or function is what its module gives under its name, in the script too."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def engine_fields(struct: Any) -> dict[str, Any]:
    """The arrays and numbers of a MuJoCo model or state, and of the options in it."""
    fields = {}
    for name, attribute in vars(type(struct)).items():
        if isinstance(attribute, property) and not name.startswith("_"):
            value = getattr(struct, name)
            if isinstance(value, np.ndarray) or (type(value) in (int, float) and attribute.fset):
                fields[name] = value
            elif name in ("opt", "stat"):
                fields |= {f"{name}.{key}": item for key, item in engine_fields(value).items()}
    return fields


def _write_model(model: Any, fields: dict[str, Any]) -> None:
    for path in [path for path in engine_fields(model) if path in fields]:
        saved = fields[path]
        *inner, name = path.split(".")
        owner = getattr(model, inner[0]) if inner else model
        if isinstance(saved, np.ndarray):
            _write_array(getattr(owner, name), saved)
        else:
            setattr(owner, name, saved)


def write_data(data: Any, saved: Any) -> None:
    import mujoco

    mujoco.mj_copyData(data, data.model, plain(zlib.decompress(saved), type(data)))


def _write_array(array: np.ndarray, saved: np.ndarray) -> None:
    if array.flags.writeable:
        array[...] = saved
    elif array.tobytes() != saved.tobytes():
        raise ValueError("a read-only array differs from the one that was saved")


def _read_tensor(tensor: torch.Tensor) -> bytes:
    # Not pickled as a tensor, whose bytes differ between equal copies.
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()


def _write_tensor(tensor: torch.Tensor, saved: bytes) -> None:
    if saved != _read_tensor(tensor):
        tensor.data.copy_(torch.frombuffer(bytearray(saved), dtype=tensor.dtype).view(tensor.shape))


def network_attributes(network: torch.nn.Module) -> dict[str, Any]:
    """What the user's layers hold beside their ``state_dict``, by dotted names."""
    found: dict[str, Any] = {}
    for path, layer in () if isinstance(network, LightningModule) else network.named_modules():
        if own_code.is_users(layer):
            held = {key: item for key, item in vars(layer).items() if key not in _OF_EVERY_NETWORK}
            kept = layer.state_dict().keys()
            held |= {k: item for k, item in layer.named_buffers(recurse=False) if k not in kept}
            found |= {f"{path}.{key}": item for key, item in held.items()}
    return found


def _read_network(network: torch.nn.Module) -> tuple[Any, ...]:
    return network.state_dict(), network_attributes(network)


def _write_network(network: torch.nn.Module, saved: Any) -> None:
    weights, attributes = saved if type(saved) is tuple else (saved, {})  # as older ones have it
    network.load_state_dict(weights)
    for name, item in attributes.items():
        path, _, key = name.rpartition(".")
        layer = network.get_submodule(path)
        if key in dict(layer.named_buffers(recurse=False)):
            setattr(layer, key, item)
        elif own_code.is_users(layer):
            vars(layer)[key] = item


def _write_torchrl(module: torch.nn.Module, saved: Any) -> None:
    # Older snapshots hold one as any other network.
    (torchrl_state.write if type(saved) is dict else _write_network)(module, saved)


def _write_optimizer(optimizer: torch.optim.Optimizer, saved: Any) -> None:
    if saved is not None:  # older snapshots have none
        optimizer.load_state_dict(saved)


def _refill(add: str) -> Callable[[Any, Any], None]:
    def refill(container: Any, items: Any) -> None:
        container.clear()
        getattr(container, add)(items)

    return refill


def _read_instance(value: Any) -> Any:
    own = not isinstance(value, EzPickle) and type(value).__getstate__ is not object.__getstate__
    return value.__getstate__() if own else dict(vars(value))


def _write_instance(value: Any, state: Any) -> None:
    if hasattr(type(value), "__setstate__") and not isinstance(value, EzPickle):
        value.__setstate__(state)
        return
    if isinstance(value, EzPickle) or type(value).__getstate__ is object.__getstate__:
        vars(value).clear()
    vars(value).update(state or {})


def _read_cell(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # its variable has no value yet
        return []


def _write_cell(cell: Any, contents: list[Any]) -> None:
    if contents:
        (cell.cell_contents,) = contents


def _new(cls: type) -> Any:
    return object.__new__(cls)


def _emptied(container: Any) -> tuple[Any, ...]:
    empty = copy.copy(container)
    empty.clear()
    return copy.copy, empty


def _new_array(array: np.ndarray) -> tuple[Any, ...]:
    return np.empty, array.shape, array.dtype, "F" if np.isfortran(array) else "C"


#: It has no contents of its own to save, but must stay the object that it is.
FIXED = Kind(lambda _: None, lambda *_: None)
MAPPING = Kind(dict, _refill("update"), _emptied)
SEQUENCE = Kind(list, _refill("extend"), _emptied)
ARRAY = Kind(np.array, _write_array, _new_array)
TENSOR = Kind(_read_tensor, _write_tensor)
NETWORK = Kind(_read_network, _write_network)
TORCHRL = Kind(torchrl_state.read, _write_torchrl)
OPTIMIZER = Kind(lambda optimizer: optimizer.state_dict(), _write_optimizer)
CELL = Kind(_read_cell, _write_cell)
FUNCTION = FIXED._replace(read=lambda function: function.__closure__)  # so its cells are reached
INSTANCE = Kind(_read_instance, _write_instance, lambda value: (_new, type(value)))
BY_TYPE: dict[type, Kind] = {
    **dict.fromkeys([dict, collections.OrderedDict, collections.defaultdict], MAPPING),
    collections.Counter: MAPPING,
    list: SEQUENCE,
    collections.deque: SEQUENCE,
    set: Kind(list, _refill("update"), _emptied),
    object: FIXED._replace(blank=lambda _: (object,)),
    types.SimpleNamespace: INSTANCE._replace(blank=lambda _: (types.SimpleNamespace,)),
    types.CellType: CELL,
    random.Random: Kind(random.Random.getstate, random.Random.setstate, lambda _: (random.Random,)),
    np.random.RandomState: Kind(lambda rng: rng.get_state(), lambda rng, to: rng.set_state(to)),
    np.random.Generator: Kind(
        lambda rng: rng.bit_generator.__getstate__(),  # which also counts what it has spawned
        lambda rng, saved: rng.bit_generator.__setstate__(saved),
        lambda rng: (copy.copy, copy.deepcopy(rng)),
    ),
    torch.Generator: Kind(lambda rng: rng.get_state(), lambda rng, saved: rng.set_state(saved)),
}
#: Of packages that may not be installed.
BY_NAME = {
    "MjModel": Kind(lambda model: copy.deepcopy(engine_fields(model)), _write_model),
    # Mostly zeros, and a megabyte for each environment until it is compressed.
    "MjData": Kind(lambda data: zlib.compress(pickle.dumps(data), 1), write_data),
    "MujocoRenderer": FIXED,
    "ALEInterface": Kind(
        lambda ale: ale.cloneState(include_rng=True), lambda ale, saved: ale.restoreState(saved)
    ),
}
