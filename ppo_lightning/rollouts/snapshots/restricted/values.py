"""The values of NumPy, torch and the standard library, and how each is made from data alone."""

import argparse
import array
import collections
import copy
import copyreg
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import io
import itertools
import math
import operator
import pathlib
import pickle
import random
import re
import types
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ppo_lightning.rollouts.snapshots import contents, pickling
from ppo_lightning.rollouts.snapshots.trust import needs_trust, plain

BUILT_IN = (bool, int, float, complex, str, bytes, bytearray, tuple, list, set, frozenset, dict)
CONTAINERS = (
    *(collections.Counter, collections.defaultdict, collections.OrderedDict, collections.deque),
    *(set, frozenset),
)
#: Their instances are their attributes.
RECORDS = (
    *(argparse.Namespace, collections.ChainMap, collections.UserDict, collections.UserList),
    *(uuid.UUID, np.iinfo),
)
ARITHMETIC = (
    *(abs, len, max, min, round, sum, operator.add, operator.sub, operator.mul, operator.neg),
    *(operator.truediv, operator.floordiv, operator.mod, operator.eq, operator.ne),
    *(operator.lt, operator.le, operator.gt, operator.ge),
)
_HARMLESS = {id(each) for each in (*BUILT_IN, *CONTAINERS, *ARITHMETIC, *vars(math).values())}
_HARMLESS -= {id(math.__loader__), id(math.__spec__)}
_HARMLESS |= {id(each) for each in (..., NotImplemented, types.NoneType)}


def is_harmless(value: Any) -> bool:
    """Whether an environment may be handed it, and call it with anything."""
    if isinstance(value, type) and issubclass(value, np.generic | enum.Enum):
        return True
    return id(value) in _HARMLESS or isinstance(value, np.ufunc | torch.dtype | enum.Enum)


def is_kind(value: Any) -> bool:
    """Whether it may tell a function of ``MAKERS`` what to make."""
    kinds = (np.ndarray, np.matrix, np.recarray, np.ma.MaskedArray, array.array)
    if any(value is each for each in (*kinds, np.random.SeedSequence, _NEW_BITS)):
        return True
    return isinstance(value, type) and issubclass(value, np.random.BitGenerator)


def instance(cls: Any, *args: Any) -> Any:
    """Made by the nearest built-in ``__new__``, so with none of the class's Python code."""
    makers = (vars(base).get("__new__") for base in cls.__mro__)
    new = next(each for each in makers if isinstance(each, types.BuiltinFunctionType))
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return new(cls, args)
    if args and new.__self__ not in BUILT_IN:  # another's may do anything with its arguments
        raise needs_trust(f"calls {cls.__name__}.__new__")
    return new(cls, *args)


def is_container_class(cls: Any) -> bool:
    """Whether it is a subclass that pickles as its built-in base does."""
    if not (isinstance(cls, type) and cls.__reduce_ex__ is object.__reduce_ex__):
        return False
    return any(cls.__reduce__ is base.__reduce__ for base in CONTAINERS)


def container(cls: Any, *args: Any) -> Any:
    base: Any = next(base for base in cls.__mro__ if base in CONTAINERS)
    made = base.__new__(cls, *args)
    if base is not frozenset:
        base.__init__(made, *args)
    return made


def set_state(made: Any, state: Any) -> None:
    if hasattr(type(made), "__setstate__"):
        type(made).__setstate__(made, state)
        return
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        vars(made).update(attributes)
    for name, value in slots.items():
        slot = inspect.getattr_static(type(made), name)
        if not isinstance(slot, types.MemberDescriptorType):
            raise needs_trust(f"sets a property of a {type(made).__name__}")
        slot.__set__(made, value)


def _empty_array(cls: type[np.ndarray], *_: Any) -> np.ndarray:
    return np.ndarray.__new__(cls, (0,), "b")


def _copy(value: Any) -> Any:
    if type(value) not in contents.BY_TYPE:
        raise needs_trust(f"copies a {type(value).__name__}")
    return copy.copy(value)


def _storage(stream: bytes) -> Any:
    """As the checkpoint around it is read."""
    try:
        return torch.load(io.BytesIO(stream), weights_only=True)
    except pickle.UnpicklingError as error:
        raise needs_trust("has a pickle inside it that is more than data") from error


def _bit_generator(kind: Any) -> Any:
    if not (isinstance(kind, str) or issubclass(kind, np.random.BitGenerator)):
        raise needs_trust(f"calls {kind.__qualname__}")
    return _NEW_BITS(kind)


def _generator(cls: type) -> Callable[..., Any]:
    def make(bits: Any, *_: Any) -> Any:  # before NumPy 2, it is the name of their class
        return cls(_NEW_BITS(bits) if isinstance(bits, str) else bits)

    return make


def reduced(value: Any) -> Any:
    """As pickle takes a value apart: first comes the function, often private, that rebuilds it."""
    reducer = copyreg.dispatch_table.get(type(value))
    return reducer(value) if reducer else value.__reduce_ex__(4)


_NEW_BITS = reduced(np.random.PCG64(0))[0]
_ZERO = torch.zeros(1, device="cpu")
_EXAMPLES = (
    *(re.compile(""), array.array("b"), np.ma.array([0]), np.random.SeedSequence(0)),
    *(np.float32(0), _ZERO, torch.nn.Parameter(_ZERO)),
)
_AS_THEY_ARE: tuple[Any, ...] = (
    *(*BUILT_IN, *CONTAINERS, object, range, slice, enumerate, reversed, zip, random.Random),
    *(types.SimpleNamespace, types.MappingProxyType, types.MethodType),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(pathlib.PurePosixPath, pathlib.PureWindowsPath, type(pathlib.Path())),
    *(itertools.count, itertools.cycle, itertools.repeat, itertools.chain, itertools.islice),
    *(decimal.Decimal, fractions.Fraction, np.empty, np.zeros(1).__reduce_ex__(5)[0]),
    *(torch.Size, torch.device, torch.Generator, torch.as_strided),
    *(pickling._view, pickling._field, pickling._cell),
    *(pickling._tensor, pickling._tensordict, pickling._stack),
    *(reduced(example)[0] for example in _EXAMPLES),
)
#: By the id of what a pickle calls: what is called in its place.
MAKERS: dict[int, Callable[..., Any]] = {
    **{id(each): each for each in _AS_THEY_ARE},
    id(iter): lambda items: iter(items),  # with a second argument, it calls the first
    id(functools.partial): lambda function: functools.partial(function),
    id(copy.copy): _copy,
    id(pickle.loads): lambda stream: plain(stream),
    id(np.dtype): lambda name, *_: np.dtype(name, False, True),  # a copy, as it is given a state
    id(_NEW_BITS): _bit_generator,
    id(reduced(np.zeros(1))[0]): _empty_array,
    id(reduced(np.random.default_rng(0))[0]): _generator(np.random.Generator),
    id(reduced(np.random.RandomState(0))[0]): _generator(np.random.RandomState),
    id(reduced(reduced(_ZERO)[1][0])[0]): _storage,
}
