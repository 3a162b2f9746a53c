"""For each type of value that a component may hold: taking it apart, and putting it together.

Putting together imports nothing, and makes no object by running its class's own code, other than
an optimiser. So a checkpoint cannot run code through it.
"""

import collections
import enum
import functools
import pathlib
import random
import types
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from ppo_lightning.spaces.ragged import Ragged
from ppo_lightning.storage.recipes import class_path
from ppo_lightning.storage.state.owners import is_users, own_attributes

SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
SEQUENCES = (list, tuple, set, frozenset, collections.deque)
MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
#: What a new defaultdict may make its values with.
FACTORIES = {class_path(cls): cls for cls in (int, float, list, dict, set)}
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
GLOBAL_GENERATORS = (
    torch.default_generator,
    *(cast(Any, seed).__self__ for seed in (np.random.get_state, random.getstate)),
)
#: Among a network's tensors, the key of its layers' plain attributes.
ATTRIBUTES = ""
Items = dict[Any, Any]


class CannotRestore(Exception):
    """The new process has nothing that the saved value could be made of."""


class Kind(NamedTuple):
    takes: Callable[[Any], bool]
    #: A value's own data, in types that ``weights_only`` loads, and the values inside it.
    split: Callable[[Any], tuple[Any, Items]]
    #: The inverse. It writes into its last argument, unless that is None.
    join: Callable[[Any, Items, Any], Any]


def is_plain(value: Any) -> bool:
    return type(value) in SCALARS or (type(value) is tuple and all(map(is_plain, value)))


def _imported(path: str, base: type = object) -> Any:
    for cls in _subclasses(base):
        if class_path(cls) == path:
            return cls
    raise CannotRestore(f"is a {path}, which is not imported")


def _subclasses(base: type) -> list[type]:
    """Newest first: a class that was defined twice, as in a notebook, means its latest."""
    found, seen = [base], {id(base)}
    for cls in found:  # which grows as it goes
        below: list[type] = type.__subclasses__(cls)
        new = [each for each in below if id(each) not in seen]
        seen.update(map(id, new))
        found += new
    return found[::-1]


def _split_tensor(tensor: Tensor) -> tuple[Any, Items]:
    trains = tensor.requires_grad and tensor.is_leaf
    return (tensor.detach(), isinstance(tensor, nn.Parameter), trains), {}


def _join_tensor(data: Any, _: Items, target: Tensor | None) -> Tensor:
    values, is_parameter, trains = data
    if target is None or (target.shape, target.dtype) != (values.shape, values.dtype):
        made = values.clone()
        return nn.Parameter(made, trains) if is_parameter else made.requires_grad_(trains)
    target.detach().copy_(values)
    return target.requires_grad_(trains)


def _split_array(array: np.ndarray | np.generic) -> tuple[Any, Items]:
    flat = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    return (flat, array.dtype.str, array.shape, isinstance(array, np.generic)), {}


def _join_array(data: Any, _: Items, target: Any) -> Any:
    flat, dtype, shape, is_scalar = data
    array = np.frombuffer(flat.cpu().numpy().tobytes(), dtype).reshape(shape).copy()
    if is_scalar:
        return array[()]
    if target is None or (target.shape, target.dtype) != (array.shape, array.dtype):
        return array
    target[...] = array
    return target


def _split_sequence(items: Any) -> tuple[Any, Items]:
    """A long list of numbers is one value, and not as many."""
    (name, most, _), inner = by_item = split_by_item(items)
    return ((name, most, list(inner.values())), {}) if all(map(is_plain, items)) else by_item


def split_by_item(items: Any) -> tuple[Any, Items]:
    listed = sorted(items, key=repr) if isinstance(items, set | frozenset) else items
    return (type(items).__name__, getattr(items, "maxlen", None), []), _by_place(listed)


def _join_sequence(data: Any, inner: Items, target: Any) -> Any:
    name, most, plain = data
    items = [*plain, *inner.values()]
    if name in ("tuple", "frozenset"):
        return tuple(items) if name == "tuple" else frozenset(items)
    if target is None or getattr(target, "maxlen", None) != most:
        target = {"list": [], "set": set(), "deque": collections.deque(maxlen=most)}[name]
    target.clear()
    (target.update if name == "set" else target.extend)(items)
    return target


def _split_mapping(mapping: Any) -> tuple[Any, Items]:
    (name, _, factory), _ = by_pair = split_by_pair(mapping)
    return ((name, True, factory), dict(mapping)) if all(map(is_plain, mapping)) else by_pair


def split_by_pair(mapping: Any) -> tuple[Any, Items]:
    factory = getattr(mapping, "default_factory", None)
    data = type(mapping).__name__, False, class_path(factory) if type(factory) is type else None
    return data, _by_place(mapping.items())


def _join_mapping(data: Any, inner: Items, target: Any) -> Any:
    name, by_key, factory = data
    if target is None:
        target = next(cls for cls in MAPPINGS if cls.__name__ == name)()
        if name == "defaultdict":
            if factory not in FACTORIES:
                raise CannotRestore("has a default_factory that cannot be saved")
            target.default_factory = FACTORIES[factory]
    target.clear()
    for key, value in inner.items() if by_key else inner.values():
        target[key] = value
    return target


def _by_place(items: Any) -> Items:
    return dict(enumerate(items))


def _join_tensordict(shape: Any, inner: Items, _: Any) -> TensorDict:
    return TensorDict(inner, list(shape))


def _join_torch_generator(data: Any, _: Items, target: Any) -> torch.Generator:
    state, device = data
    return (target or torch.Generator(device)).set_state(state.cpu())


def _join_numpy_generator(_: Any, inner: Items, target: Any) -> np.random.Generator:
    if target is None:
        name = inner["bit_generator"]
        if name not in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"):
            raise CannotRestore(f"is a {name}, which is not one of NumPy's generators")
        target = np.random.Generator(getattr(np.random, name)())
    target.bit_generator.state = inner
    return target


def _join_random_state(_: Any, inner: Items, target: Any) -> np.random.RandomState:
    target = target or np.random.RandomState()
    target.set_state(inner)
    return target


def _join_random(state: Any, _: Items, target: Any) -> random.Random:
    target = target or random.Random()
    target.setstate(state)
    return target


def _generators_in(function: Any) -> Items:
    """Those that it draws from, as ``generator.normal`` does. The global ones are the run's."""
    held = []
    if isinstance(function, functools.partial):
        inner = _generators_in(function.func).values()
        held = [*inner, *function.args, *function.keywords.values()]
    elif isinstance(function, types.FunctionType):
        cells = (cell for cell in function.__closure__ or () if cell != types.CellType())
        held = [*(cell.cell_contents for cell in cells), *(function.__defaults__ or ())]
    elif isinstance(function, types.MethodType | types.BuiltinMethodType):
        held = [function.__self__]
    generators = (each for each in held if type(each) in GENERATOR_TYPES)
    return _by_place(each for each in generators if each not in GLOBAL_GENERATORS)


def _join_sampler(_: Any, generators: Items, target: Any) -> Any:
    if target is None or _generators_in(target) != generators:
        raise CannotRestore("is a function with a generator that cannot be put back")
    return target


def _split_optimizer(optimizer: Optimizer) -> tuple[Any, Items]:
    groups = [group["params"] for group in optimizer.param_groups]
    return class_path(type(optimizer)), {"groups": groups, "state": optimizer.state_dict()}


def _join_optimizer(path: str, inner: Items, target: Any) -> Optimizer:
    if target is None:
        target = _imported(path, Optimizer)([{"params": group} for group in inner["groups"]])
    for group, parameters in zip(target.param_groups, inner["groups"], strict=True):
        group["params"] = parameters
    target.load_state_dict(inner["state"])
    return target


def _split_network(network: nn.Module) -> tuple[Any, Items]:
    tensors: Items = dict(network.named_parameters(remove_duplicate=False))
    tensors |= dict(network.named_buffers(remove_duplicate=False))
    layers = network.named_modules()
    if users := {name: own_attributes(each) for name, each in layers if is_users(type(each))}:
        tensors[ATTRIBUTES] = users
    return (class_path(type(network)), network.training), tensors


def _join_network(data: Any, tensors: Items, target: nn.Module | None) -> nn.Module:
    if target is None:
        raise CannotRestore("is a network that was made after build; make it there")
    for name, attributes in tensors.pop(ATTRIBUTES, {}).items():
        vars(target.get_submodule(name)).update(attributes)
    for name, tensor in tensors.items():
        path, _, own = name.rpartition(".")
        setattr(target.get_submodule(path), own, tensor)
    return target if target.training == data[1] else target.train(data[1])


def _is_plain_class(cls: Any) -> bool:
    """Whether its instances are nothing but their ``__dict__``, and do nothing as they go."""
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    in_python = cls.__new__ is object.__new__ or cls is types.SimpleNamespace
    return in_python and cls.__dictoffset__ and not (has_slots or hasattr(cls, "__del__"))


def _join_object(path: str, attributes: Items, target: Any) -> Any:
    if target is None:
        cls = _imported(path)
        if not _is_plain_class(cls):
            raise CannotRestore(f"is a {path}, which is more than its attributes")
        target = cls.__new__(cls)
    vars(target).clear()
    vars(target).update(attributes)
    return target


def _is_of(*classes: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in classes


def _is_dense_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_array(value: Any) -> bool:
    is_array = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_array and not value.dtype.hasobject and value.dtype.names is None


#: The first that takes a value is its kind. Checkpoints hold these names.
KINDS = {
    "plain": Kind(is_plain, lambda value: (value, {}), lambda value, *_: value),
    "ragged": Kind(
        _is_of(Ragged),
        # The empty tensor is put back on the device, and takes the cells with it.
        lambda cells: ((torch.zeros(0, device=cells.device),), cells.to_plain()),
        lambda data, plain, _: Ragged.from_plain(plain).to(data[0].device),
    ),
    "tensor": Kind(_is_dense_tensor, _split_tensor, _join_tensor),
    "array": Kind(_is_array, _split_array, _join_array),
    "sequence": Kind(_is_of(*SEQUENCES), _split_sequence, _join_sequence),
    "mapping": Kind(_is_of(*MAPPINGS), _split_mapping, _join_mapping),
    "record": Kind(
        lambda value: isinstance(value, tuple) and hasattr(value, "_fields"),
        lambda value: (class_path(type(value)), _by_place(value)),
        lambda path, inner, _: tuple.__new__(_imported(path, tuple), inner.values()),
    ),
    "size": Kind(_is_of(torch.Size), lambda size: (tuple(size), {}), lambda s, *_: torch.Size(s)),
    "path": Kind(
        lambda value: isinstance(value, pathlib.Path),
        lambda path: (str(path), {}),
        lambda text, *_: pathlib.Path(text),
    ),
    "choice": Kind(
        lambda value: isinstance(value, enum.Enum),
        lambda choice: ((class_path(type(choice)), choice.name), {}),
        lambda data, *_: _imported(data[0], enum.Enum)[data[1]],
    ),
    "tensordict": Kind(
        _is_of(TensorDict),
        lambda batch: (tuple(batch.shape), dict(batch.items())),
        _join_tensordict,
    ),
    "torch generator": Kind(
        _is_of(torch.Generator),
        lambda generator: ((generator.get_state(), generator.device.type), {}),
        _join_torch_generator,
    ),
    "numpy generator": Kind(
        _is_of(np.random.Generator),
        lambda generator: (None, generator.bit_generator.state),
        _join_numpy_generator,
    ),
    "random state": Kind(
        _is_of(np.random.RandomState),
        lambda generator: (None, generator.get_state(legacy=False)),
        _join_random_state,
    ),
    "random": Kind(_is_of(random.Random), lambda each: (each.getstate(), {}), _join_random),
    "sampler": Kind(
        lambda value: bool(_generators_in(value)),
        lambda function: (None, _generators_in(function)),
        _join_sampler,
    ),
    "optimizer": Kind(lambda each: isinstance(each, Optimizer), _split_optimizer, _join_optimizer),
    "network": Kind(lambda value: isinstance(value, nn.Module), _split_network, _join_network),
    "object": Kind(
        lambda value: _is_plain_class(type(value)),
        lambda value: (class_path(type(value)), dict(vars(value))),
        _join_object,
    ),
}
