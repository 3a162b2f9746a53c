"""Which attributes of an object are its user's, and which a library's."""

import collections
import dis
import functools
import inspect
import itertools
from typing import Any

import numpy as np
from torch import Tensor, nn

#: Their classes save their own state.
LIBRARIES = {"builtins", "lightning", "peft", "ppo_lightning", "tensordict", "torch", "torchrl"}
LIBRARIES |= {"transformers"}
START = "_as_built"
#: What torch, W&B and this library put on a component from outside.
FROM_OUTSIDE = {START, *vars(nn.Module()), "_wandb_hook_names", "local_state"}
FROM_OUTSIDE |= {"_arguments", "_kept_as_given", "built_for"}
#: A method may change these where they lie, and so in its class.
MUTABLE = (list, dict, set, collections.deque, np.ndarray, Tensor, np.random.Generator)
STORE_ATTR = dis.opmap["STORE_ATTR"]


def is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in LIBRARIES


def own_attributes(owner: Any) -> dict[str, Any]:
    cls: type = type(owner)
    return {key: value for key, value in vars(owner).items() if key not in set_by_libraries(cls)}


def of_class(cls: type) -> dict[str, Any]:
    """The containers in the body of the user's class, such as ``history = []``."""
    names = {name for base in cls.__mro__ if is_users(base) for name in vars(base)}
    held = {name: inspect.getattr_static(cls, name) for name in sorted(names) if name[:2] != "__"}
    return {name: value for name, value in held.items() if isinstance(value, MUTABLE)}


@functools.cache
def set_by_libraries(cls: type) -> set[str]:
    """The attributes that its bases from a library assign, and its own code does not."""
    users = {name for base in cls.__mro__ if is_users(base) for name in assigned(base)}
    theirs = {name for base in cls.__mro__ if not is_users(base) for name in assigned(base)}
    return FROM_OUTSIDE | (theirs - users)


@functools.cache
def assigned(cls: type, but: tuple[str, ...] = ()) -> frozenset[str]:
    """As Python 3.13's ``__static_attributes__``, with cached properties too."""
    names = set()
    for name, member in vars(cls).items():
        if isinstance(member, functools.cached_property):
            names.add(name)
        function = member.fset if isinstance(member, property) else member
        if inspect.isfunction(function) and name not in but:
            names |= _assigned_in(inspect.unwrap(function))
    return frozenset(names)


def _assigned_in(function: Any) -> set[str]:
    # Most methods assign nothing, and their raw bytes show that far sooner than dis does.
    if inspect.isfunction(function) and STORE_ATTR not in function.__code__.co_code[::2]:
        return set()
    pairs = itertools.pairwise(dis.get_instructions(function))
    return {b.argval for a, b in pairs if b.opcode == STORE_ATTR and _is_self(a)}


def _is_self(step: dis.Instruction) -> bool:
    loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return "self" in loaded[-1:] or step.opname == "SWAP"  # the latter, in self.count += 1
