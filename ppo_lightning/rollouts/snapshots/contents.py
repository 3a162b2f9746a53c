"""For each kind of object that can change: reading what it holds, and writing that back."""

import collections
import copy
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
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger

RESTORED_BY_LIGHTNING = (Trainer, LightningDataModule, Logger, torch.optim.Optimizer)


class Kind(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]
    #: A function and its arguments, for an empty one where the new environment has no such part.
    blank: Callable[[Any], tuple[Any, ...]] | None = None


def kind_of(value: Any) -> Kind | None:
    """None for an object that is pickled by value."""
    cls = type(value)
    if cls in BY_TYPE:
        return BY_TYPE[cls]
    if cls is np.ndarray:  # a view of another array is saved as that
        return None if isinstance(value.base, np.ndarray) or value.dtype.hasobject else ARRAY
    if isinstance(value, torch.Tensor):
        return TENSOR
    if isinstance(value, torch.nn.Module):
        return NETWORK
    if _module_of(value).startswith("pygame") and cls.__name__ in ("Surface", "Font", "Clock"):
        return FIXED  # they do not pickle; if the new one's will not do, the trial shows it
    if cls.__name__ in BY_NAME:
        return BY_NAME[cls.__name__]
    if isinstance(value, type | types.FunctionType):
        unnamed = FIXED if isinstance(value, type) else FUNCTION
        return None if has_name(value) else unnamed
    if is_engine(value) or isinstance(value, RESTORED_BY_LIGHTNING):
        return FIXED
    plain = cls.__new__ is object.__new__ and hasattr(value, "__dict__")
    reduces = (
        cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__
    )
    slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return INSTANCE if plain and not (reduces or slots) else None


def is_engine(value: Any) -> bool:
    return _module_of(value).startswith("mujoco.")


def _module_of(value: Any) -> str:
    """A type that C code made, as SWIG's in Box2D, may have none."""
    return getattr(type(value), "__module__", None) or ""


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
    for path, saved in fields.items():
        *inner, name = path.split(".")
        owner = getattr(model, inner[0]) if inner else model
        if isinstance(saved, np.ndarray):
            _write_array(getattr(owner, name), saved)
        else:
            setattr(owner, name, saved)


def _write_data(data: Any, saved: Any) -> None:
    import mujoco

    mujoco.mj_copyData(data, data.model, pickle.loads(zlib.decompress(saved)))


def _write_array(array: np.ndarray, saved: np.ndarray) -> None:
    if array.flags.writeable:
        array[...] = saved
    elif array.tobytes() != saved.tobytes():
        raise ValueError("a read-only array differs from the one that was saved")


def _read_tensor(tensor: torch.Tensor) -> bytes:
    # Not pickled as a tensor, whose bytes differ between equal copies.
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def _write_tensor(tensor: torch.Tensor, saved: bytes) -> None:
    if saved != _read_tensor(tensor):
        tensor.data.copy_(torch.frombuffer(bytearray(saved), dtype=tensor.dtype).view(tensor.shape))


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
NETWORK = Kind(lambda net: net.state_dict(), lambda net, saved: net.load_state_dict(saved))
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
    types.CellType: Kind(_read_cell, _write_cell),
    random.Random: Kind(random.Random.getstate, random.Random.setstate, lambda _: (random.Random,)),
    np.random.RandomState: Kind(lambda rng: rng.get_state(), lambda rng, to: rng.set_state(to)),
    np.random.Generator: Kind(
        lambda rng: rng.bit_generator.state,
        lambda rng, saved: setattr(rng.bit_generator, "state", saved),
        lambda rng: (copy.copy, copy.deepcopy(rng)),
    ),
    torch.Generator: Kind(lambda rng: rng.get_state(), lambda rng, saved: rng.set_state(saved)),
}
#: Of packages that may not be installed.
BY_NAME = {
    "MjModel": Kind(lambda model: copy.deepcopy(engine_fields(model)), _write_model),
    # Mostly zeros, and a megabyte for each environment until it is compressed.
    "MjData": Kind(lambda data: zlib.compress(pickle.dumps(data), 1), _write_data),
    "MujocoRenderer": FIXED,
    "ALEInterface": Kind(
        lambda ale: ale.cloneState(include_rng=True), lambda ale, saved: ale.restoreState(saved)
    ),
}
