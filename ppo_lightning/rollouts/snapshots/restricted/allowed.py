"""What the new environments hold and what their code names, which is all that a file may use."""

import collections
import copyreg
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.utils import EzPickle
from lightning.pytorch import LightningModule
from torch import nn

from ppo_lightning.rollouts.snapshots import contents, own_code
from ppo_lightning.rollouts.snapshots.parts import SCALARS, Parts, as_table
from ppo_lightning.rollouts.snapshots.restricted import values
from ppo_lightning.spaces.ragged import Cell

#: Modules whose classes only hold data, though some have a ``__setstate__`` or a ``__call__``.
DATA_MODULES: tuple[str, ...] = ("gymnasium.spaces.", "networkx.classes.", "torch.distributions.")
DATA_MODULES += ("pandas.core.frame", "pandas.core.series", "pandas.core.internals.")
#: Their objects are data, and are rebuilt by the functions that rebuild the new environments'.
DATA_LIBRARIES = ("pandas", "pygame")
ENGINE_STATES = {("mujoco", "MjData"), ("mujoco", "MjModel"), ("ale_py", "ALEState")}
#: Those of the frameworks that count as an environment's own, for its plain objects.
HELPER_MODULES = ("gymnasium.wrappers.utils", "pettingzoo.utils.", "ppo_lightning.games.")
#: Modules whose ``__setstate__`` only sets attributes.
PLAIN_SETTERS = ("dataclasses", "attr._make", "uuid")


class Reduction(NamedTuple):
    """How an object pickles."""

    target: Any
    #: None where the target is a class, and only its ``__new__`` is called.
    args: tuple[Any, ...] | None
    state: Any
    items: list[Any]
    pairs: list[Any]


class Allowed:
    """Take it before anything from a file is written into the environments."""

    def __init__(self, envs: Sequence[Any], parts: Parts | None) -> None:
        self.held: dict[int, Any] = {}
        #: The classes of the held objects. A file may make more of them, but not hand them over.
        self.classes: set[type] = set()
        #: How the held objects pickle, by the id of what they call.
        self.reductions: dict[int, list[Reduction]] = collections.defaultdict(list)
        #: The built-in methods that are held, such as a generator's.
        self.methods: set[tuple[type, str]] = set()
        self.texts: set[bytes] = set()
        self._tables = parts.tables if parts else {}
        self._hold([*envs, *(parts.private if parts else ())])
        self.is_own = own_code.of_environments(envs)
        functions = [each for each in self.held.values() if type(each) is types.FunctionType]
        self.named = own_code.Named([*self.classes, *functions], self.is_own)
        self.functions = [*functions, *self.named.functions]
        # An environment may take hold of the data that its code names at any time.
        self._hold([each for each in self.named.values if not callable(each) and _is_data(each)])
        #: The libraries that the environments are made of.
        self.packages = {own_code.package(each) for each in (*self.classes, *self.named.values)}
        self.may_make: Callable[[type], bool] = functools.cache(self._may_make)
        self._takes_any_state: Callable[[type], bool] = functools.cache(self._has_plain_setstate)

    def _hold(self, waiting: list[Any]) -> None:
        while waiting:
            value = waiting.pop()
            if type(value) in (str, bytes):
                self.texts.add(value.encode(errors="replace") if type(value) is str else value)
            elif type(value) not in SCALARS and id(value) not in self.held:
                self.held[id(value)] = value
                self.classes.add(type(value))
                table = as_table(value) if id(value) in self._tables else None
                waiting += [table] if table else self._inside(value)

    def _inside(self, value: Any) -> Iterable[Any]:
        kind = contents.kind_of(value)
        if kind is contents.FIXED or isinstance(value, type | types.ModuleType | LightningModule):
            return ()
        if type(value) in (list, tuple, set, frozenset):
            return value
        if type(value) is dict:
            return [*value, *value.values()]
        if isinstance(value, types.FunctionType):
            return [value.__closure__, value.__defaults__, value.__kwdefaults__] if kind else ()
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.BuiltinMethodType):
            self.methods.add((type(value.__self__), value.__name__))
            return () if isinstance(value.__self__, types.ModuleType) else [value.__self__]
        if isinstance(value, types.CellType):
            return contents.CELL.read(value)
        if isinstance(value, np.ndarray):
            return list(value.flat) if value.dtype == object else [value.base]
        if isinstance(value, EzPickle):
            return [vars(value)]
        if kind is contents.TORCHRL:
            return [kind.read(value)]
        if isinstance(value, torch.Tensor) or type(value).__name__ in contents.BY_NAME:
            return ()
        reduction = _reduction(value)
        if reduction is None:
            return ()
        self.reductions[id(reduction.target)].append(reduction)
        return reduction[1:]

    def may_have(self, value: Any) -> bool:
        """Whether the environments may be given this function, class or module, to call later."""
        return id(value) in self.held or id(value) in self.named.own or values.is_harmless(value)

    def may_call(self, function: Any, args: tuple[Any, ...]) -> bool:
        """Only as an object of the new environments asks for it, when it is itself copied."""
        asked = self.reductions.get(id(function), [])
        if own_code.package(function) in DATA_LIBRARIES:
            is_for_pickle = "unpickle" in getattr(function, "__name__", "")
            return is_for_pickle or any(each.args is not None for each in asked)
        return any(same(args, each.args) for each in asked)

    def may_set(self, cls: type, state: Any) -> bool:
        """A state that could run code must be one that the new environments have too."""
        if cls is functools.partial:
            function = getattr(state[0], "__func__", state[0])
            is_plain = self.is_own(function) or values.is_harmless(function)
        else:
            is_plain = self._takes_any_state(cls)
        return is_plain or any(same(state, each.state) for each in self.reductions[id(cls)])

    def _may_make(self, cls: type) -> bool:
        """Whether an instance may be made without its constructor, and given a state."""
        if (own_code.package(cls), cls.__name__) in ENGINE_STATES or cls in values.RECORDS:
            return True
        if cls is Cell:  # the latest observation of a set, which only holds arrays
            return True
        if issubclass(cls, EzPickle | type):
            return False
        is_data = own_code.module_of(cls).startswith(DATA_MODULES)
        is_used = own_code.package(cls) in self.packages and not own_code.is_framework(cls)
        is_named = cls.__name__ in self.named.words and (is_used or issubclass(cls, nn.Module))
        if is_data or is_named or cls in self.classes or id(cls) in self.named.own:
            # A library's finaliser may delete the files that an attribute names.
            return not _defines(cls, "__del__") or self.is_own(cls) or hasattr(cls, "unwrapped")
        if any(_defines(cls, name) for name in ("__call__", "__del__")):
            return False
        setter = getattr(cls, "__setstate__", None)
        if setter and getattr(setter, "__module__", None) not in PLAIN_SETTERS:
            return False
        return is_used or self.is_own(cls) or own_code.module_of(cls).startswith(HELPER_MODULES)

    def may_write(self, part: Any) -> bool:
        """Whether this object of the program's may be given the file's contents."""
        if isinstance(part, contents.GENERATORS):
            return True
        if contents.kind_of(part) in (contents.INSTANCE, None):
            is_safe = isinstance(part, EzPickle) or self.may_make(type(part))
            return id(part) in self.held and is_safe and self._takes_any_state(type(part))
        return id(part) in self.held

    def _has_plain_setstate(self, cls: type) -> bool:
        if issubclass(cls, EzPickle) or own_code.package(cls) in DATA_LIBRARIES:
            return True  # EzPickle's own is never called
        return not own_code.setstate_runs_code(cls, self.is_own)

    def class_called(self, module: str, name: str) -> type | None:
        """The one class that a copy in the file stands for."""
        known = (*self.classes, *self.held.values(), *self.named.values)
        classes = {each for each in known if isinstance(each, type) and each.__name__ == name}
        found = {each for each in classes if each.__module__ == module}
        named = inspect.getattr_static(sys.modules.get(module), name, None)
        if isinstance(named, type) and (named in found or not found):
            return named
        return found.pop() if len(found) == 1 else None

    def code_in(self, module: str) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
        """The code of which the environments have a function, or may make one; and its globals."""
        for function in self.functions:
            if function.__globals__.get("__name__") == module:
                own, *inner = own_code.nested(function.__code__)
                if self.may_have(function):
                    yield own, function.__globals__
                if self.is_own(function):
                    yield from ((code, function.__globals__) for code in inner)


def _is_data(value: Any) -> bool:
    return contents.kind_or_fixed(value) is not contents.FIXED


def _defines(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__)


def _reduction(value: Any) -> Reduction | None:
    try:
        reduced = values.reduced(value)
        if isinstance(reduced, str):
            return None
        padded: Any = (*reduced, None, None, None)
        target, args, state, items, pairs = padded[:5]
        if target is copyreg.__newobj__:  # type: ignore[attr-defined]
            target, args = args[0], None
        return Reduction(target, args, state, list(items or ()), list(pairs or ()))
    except Exception:  # whatever a class raises to say that it does not pickle
        return None


def same(first: Any, second: Any) -> bool:
    """Whether two objects hold equal data."""
    waiting, seen = [(first, second)], {}
    while waiting:
        one, other = pair = waiting.pop()
        if one is other or (id(one), id(other)) in seen:
            continue
        seen[id(one), id(other)] = pair
        if type(one) is not type(other):
            return False
        if type(one) in (*SCALARS, set, frozenset):
            if one != other and repr(one) != repr(other):  # NaN is equal to nothing
                return False
        elif type(one) in (list, tuple, Reduction):
            if len(one) != len(other):
                return False
            waiting += zip(one, other, strict=True)
        elif type(one) is dict:
            waiting.append((list(one.items()), list(other.items())))
        elif isinstance(one, torch.Tensor):
            read = contents.TENSOR.read
            waiting += [(tuple(one.shape), tuple(other.shape)), (read(one), read(other))]
        elif reduction := _reduction(one):
            waiting.append((reduction, _reduction(other)))
        else:
            return False
    return True
