"""Everything in Python that a traced function may read, and whether any of it has changed.

A graph holds Python's values as constants. The watch follows the names in a function's code, and in
all the code that it can reach, to the attributes, globals and closures that they may mean. It errs
toward watching too much, since a false alarm costs only one more trace.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sized
from enum import Enum
from functools import cached_property, partial
from itertools import chain
from operator import call, getitem, is_
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from tensordict import TensorDict
from torch import Tensor, jit, nn

from ppo_lightning.tracing import private
from ppo_lightning.tracing.reach import OURS, hides_state, imported, is_pure, package_of, reach_of

PLAIN = (type(None), int, float, complex, str, bytes, range, slice, Enum, PurePath, np.generic)
#: Code that has one of these may read any attribute.
REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
#: Their code is not followed beyond layers, so any attribute of another object may be read.
LIBRARIES = {"torch", "torchrl", "gymnasium"}
#: Special methods run without being named, but for these.
SETTING_UP = {"__init__", "__post_init__", "__new__", "__init_subclass__", "__setattr__"}
SETTING_UP |= {"__repr__", "__getstate__", "__setstate__", "__reduce__", "__deepcopy__", "__del__"}
#: Our notes on how an object was made and how it is run.
NOTES = {"_arguments", "_kept_as_given", "_passes"}
LARGEST_ARRAY, MOST_OBJECTS = 65_536, 20_000


class Watch:
    """Takes note of all that can be reached from the ``roots``.

    Attributes:
        obstacle: Why a graph cannot stand in for this code, if it cannot.
        tensors: Those that were found, by id.
    """

    def __init__(self, *roots: Any) -> None:
        found = _Search(roots)
        self.obstacle, self.tensors = found.obstacle, found.tensors
        self._sized, self._gauges, self._whole = found.sized, found.gauges, found.whole
        self._cells = list(found.cells)
        self._spaces, self._names = list(found.variables.values()), [n for _, n in found.variables]
        self._measures, self._values = self._measure(), list(self._read())

    def is_unchanged(self) -> bool:
        try:
            return self._measure() == self._measures and all(map(is_, self._read(), self._values))
        except KeyError:  # an attribute or a global was deleted
            return False

    def _measure(self) -> list[Any]:
        return [*map(len, self._sized), *map(call, self._gauges)]

    def _read(self) -> Iterator[Any]:
        variables = map(getitem, self._spaces, self._names)
        return chain(variables, map(_content, self._cells), *self._whole)


class _Search:
    """Each value comes with ``user``: the user's function that leads to it, or nothing.

    A library's code is trusted with whatever it reads. The user's has to be seen through.
    """

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.obstacle: str | None = None
        self.tensors: dict[int, Tensor] = {}
        self.sized: list[Sized] = []
        #: Each gives a copy of some state that changes in place.
        self.gauges: list[Callable[[], Any]] = []
        #: Live views of containers, the cells of closures, and each variable's namespace.
        self.whole: list[Any] = []
        self.cells: list[CellType] = []
        self.variables: dict[tuple[int, str], Mapping[str, Any]] = {}
        self.waiting: deque[tuple[Any, str]] = deque((root, "") for root in roots)
        self.names = {"forward": "", "backward": "", "training": ""}  # which torch reads
        #: For each name, the namespaces that have it, and whether it may change there.
        self.spaces: dict[str, list[tuple[Mapping[str, Any], bool]]] = defaultdict(list)
        self.attributes: set[str] = set()
        self.entered: set[int] = set()
        seen: dict[tuple[int, bool], Any] = {}
        while self.waiting and self.obstacle is None:
            value, user = self.waiting.popleft()
            if not isinstance(value, PLAIN) and (id(value), bool(user)) not in seen:
                seen[id(value), bool(user)] = value
                self.visit(value, user)
            if len(seen) + len(self.waiting) > MOST_OBJECTS:
                self.refuse(user or "a component", f"reaches more than {MOST_OBJECTS:,} objects")
            if not self.waiting:
                self.reflect()

    def visit(self, value: Any, user: str) -> None:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            if user and value.requires_grad and not isinstance(value, nn.Parameter):
                self.refuse(user, "reads a tensor that needs a gradient and is no nn.Parameter")
        elif isinstance(value, FunctionType):
            self.function(value)
        elif isinstance(value, ModuleType):
            if package_of(value.__name__) == OURS or (user and not is_pure(value.__name__)):
                self.enter(value, changes=bool(user))
        elif user and hides_state(value):
            self.refuse(user, f"uses {getattr(value, '__name__', type(value).__name__)}")
        elif user and isinstance(value, LightningModule | Trainer):
            self.refuse(user, "reads the model or the Trainer")
        elif isinstance(value, jit.ScriptModule):
            self.refuse(user or "a component", "uses TorchScript")
        elif isinstance(value, np.random.Generator):  # such as that of a space's ``sample``
            self.gauges.append(lambda: repr(value.bit_generator.state))
        elif isinstance(value, type):
            self.enter_classes(value)
            if user and not is_pure(value.__module__):  # it may make one
                self.waiting.append((value.__init__, user))  # type: ignore[misc]
        elif isinstance(value, np.ndarray):
            if user and (value.nbytes > LARGEST_ARRAY or value.dtype == object):
                self.refuse(user, "reads a large NumPy array")
            self.gauges += [value.tobytes] if user else []
        elif parts := _parts(value):
            self.wrapper(value, parts, user)
        else:
            self.object(value, user)

    def wrapper(self, value: Any, parts: tuple[Any, ...], user: str) -> None:
        if isinstance(value, partial):  # its arguments are for its function to read
            user = user or _author(getattr(value.func, "__func__", value.func))
        self.waiting += [(part, user) for part in parts]
        if not is_pure(type(value).__module__):
            self.object(value, user)
        elif _author(parts[0]) and hasattr(value, "cache_info"):
            self.gauges.append(lambda: value.cache_info().misses)

    def function(self, function: FunctionType) -> None:
        module, scope = function.__globals__.get("__name__"), function.__globals__
        user, reach = _author(function), reach_of(function.__code__)
        for name in reach.names:
            self.name(name, user)
        cells = function.__closure__ or ()
        self.waiting += [(_content(cell), user) for cell in cells]
        if user:
            if reach.effect:
                self.refuse(user, reach.effect)
            self.cells += cells
            self.enter(function, changes=True)
            for name in reach.globals:
                self.follow(name, user, scope, changes=True)
            defaults = function.__defaults__, function.__kwdefaults__
            self.waiting += [(each, user) for each in (*defaults, *imported(reach.imports))]
        elif package_of(module) == OURS:  # only for the names that its helpers read
            helpers = (scope.get(name) for name in reach.globals)
            self.waiting += [(each, "") for each in helpers if _is_ours(each)]

    def object(self, value: Any, user: str) -> None:
        if isinstance(value, TensorDict):
            return self.container(private.entries_of(value), user)
        if isinstance(value, dict | list | deque | set):
            self.container(value, user)
        elif isinstance(value, tuple | frozenset):
            self.waiting += [(part, user) for part in value]
        is_layer, module = isinstance(value, nn.Module), type(value).__module__
        if is_layer:
            for held in private.registered_in(value):
                self.container(held, "")
        if is_layer or user or package_of(module) == OURS or not is_pure(module):
            self.enter_classes(type(value))
            if hasattr(value, "__dict__"):
                self.attributes.update(vars(value))
                self.enter(value, changes=True)
                is_namespace = isinstance(value, SimpleNamespace)
                if is_layer or is_namespace or not is_pure(module):  # a new attribute may be read
                    self.sized.append(vars(value))
        if not is_layer and package_of(module) in LIBRARIES:
            for name in getattr(value, "__dict__", ()):
                self.follow(name, "", vars(value), changes=True)

    def container(self, held: Any, user: str) -> None:
        values = held.values() if isinstance(held, dict) else held
        self.sized.append(held)
        if held:
            self.whole += [values, held.keys()] if user and isinstance(held, dict) else [values]
            self.waiting += [(value, user) for value in values]

    def enter_classes(self, kind: type) -> None:
        for base in kind.__mro__:
            is_layer = issubclass(base, nn.Module) and base is not nn.Module
            if not is_pure(base.__module__):
                self.attributes.update(n for n, v in vars(base).items() if not _is_code(v))
                self.enter(base, changes=True)
            elif is_layer or package_of(base.__module__) == OURS:
                self.enter(base, changes=False)

    def enter(self, owner: Any, changes: bool) -> None:
        """Follow each of its attributes as soon as any code that has been reached has the name."""
        if id(owner) in self.entered:
            return
        self.entered.add(id(owner))
        space = vars(owner)
        for name in space.keys() - SETTING_UP - NOTES - private.MODULE_FIELDS:
            if name.startswith("__"):
                if isinstance(owner, type) and isinstance(space[name], FunctionType):
                    self.follow(name, "", space, changes)
                continue
            self.spaces[name].append((space, changes))
            if name in self.names:
                self.follow(name, self.names[name], space, changes)

    def name(self, name: str, user: str) -> None:
        if name not in self.names or (user and not self.names[name]):
            self.names[name] = user
            for space, changes in self.spaces.get(name, ()):
                self.follow(name, user, space, changes)

    def follow(self, name: str, user: str, space: Mapping[str, Any], changes: bool) -> None:
        if name not in space:  # a builtin, unless a global of that name is set later
            self.gauges.append(partial(space.__contains__, name))
        elif changes or isinstance(space[name], PLAIN):
            self.variables[id(space), name] = space
        self.waiting.append((space.get(name), user))

    def reflect(self) -> None:
        for user in filter(None, map(self.names.get, REFLECTION)):
            for name in self.attributes:
                self.name(name, user)

    def refuse(self, user: str, what: str) -> None:
        self.obstacle = self.obstacle or f"{user} {what}"


def _author(value: Any) -> str:
    """Its name, if it is a function of the user's."""
    is_users = isinstance(value, FunctionType) and not is_pure(value.__globals__.get("__name__"))
    return value.__qualname__ if is_users else ""


def _parts(value: Any) -> tuple[Any, ...]:
    """What a callable wraps."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, BuiltinFunctionType):
        return (value.__self__,)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, cached_property):
        return (value.func,)
    wrapped = vars(value).get("__wrapped__") if hasattr(value, "__dict__") else None
    if isinstance(value, staticmethod | classmethod):
        wrapped = value.__func__
    return () if wrapped is None else (wrapped,)


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, ModuleType | property | classmethod)


def _is_ours(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return _is_code(value) and package_of(module) == OURS


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has not been given a value
        return None
