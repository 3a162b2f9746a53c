"""Which code is an environment's own, and what that code names."""

import dis
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ppo_lightning.rollouts.snapshots.layers import is_group, layers, simulator

#: Environments are built on them, but most of their code has other jobs.
FRAMEWORKS = {
    *("gym", "gymnasium", "pettingzoo", "supersuit", "numpy", "torch", "torchrl", "tensordict"),
    *("lightning", "wandb", "ppo_lightning", *sys.stdlib_module_names),
} - {"__main__"}
#: They turn data into code.
LOADERS = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "marshal", "importlib"}
LOADERS |= {"subprocess", "runpy"}
MOST_ITEMS = 1_000


def module_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    has_own = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    # Cython's functions have a class of their own, and SWIG's classes may have no module.
    has_own |= type(value).__name__.startswith(("cython_", "fused_cython_"))
    name = getattr(value if has_own else type(value), "__module__", None)
    return name if isinstance(name, str) else ""


def package(value: Any) -> str:
    return module_of(value).partition(".")[0]


def is_framework(value: Any) -> bool:
    return package(value) in FRAMEWORKS


def is_users(value: Any) -> bool:
    """Whether it was defined in the script, or in a file that no installer put there."""
    module = module_of(value)
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if is_framework(value):
        return False
    return module == "__main__" or (bool(file) and not _is_installed(file))


@functools.cache
def _is_installed(file: str) -> bool:
    folder = Path(file).parent
    while folder != folder.parent and (folder / "__init__.py").exists():
        folder = folder.parent
    is_site = not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
    return is_site or any(folder.glob("*.dist-info"))


def of_environments(envs: Sequence[Any]) -> Callable[[Any], bool]:
    """Tells the user's code, and that of the packages which the environments come from."""
    classes = {cls for env in envs for layer in layers(env) for cls in type(layer).__mro__}
    packages = {package(cls) for cls in classes} - FRAMEWORKS
    # In a framework, that is a folder such as pettingzoo.classic.go.
    simulators = [simulator(env) for env in envs if not is_group(env)]
    paths = {tuple(module_of(type(each)).split(".")[:3]) for each in simulators}
    return lambda value: (
        package(value) in packages
        or tuple(module_of(value).split(".")[:3]) in paths
        or is_users(value)
    )


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


@functools.cache
def _global_names(code: types.CodeType) -> set[str]:
    """Those that it reads, sets or imports; ``co_names`` has the attributes' too."""
    steps = (step for each in nested(code) for step in dis.get_instructions(each))
    kinds = ("LOAD_GLOBAL", "STORE_GLOBAL", "IMPORT_NAME")
    return {step.argval for step in steps if step.opname in kinds}


class Named:
    """What the code of some classes and functions names, followed as far as it is own code."""

    def __init__(self, roots: Iterable[Any], is_own: Callable[[Any], bool]) -> None:
        self.is_own = is_own
        self.functions: list[types.FunctionType] = []
        #: The names and the strings in that code.
        self.words: set[str] = set()
        #: Where it finds each global, class attribute and enclosed variable, and under what key.
        self.variables: dict[str, tuple[Any, str]] = {}
        self.values: list[Any] = []
        self._members: list[tuple[str, Any]] = []
        self._seen: set[int] = set()
        self._waiting = list(roots)
        while self._waiting:
            self._read(self._waiting.pop())
        methods = [member for name, member in self._members if name in self.words]
        #: The ids of the own functions and classes among them.
        self.own = {id(each) for each in (*self.values, *methods) if is_own(each)}

    def value_of(self, variable: str) -> Any:
        holder, key = self.variables[variable]
        try:
            return holder.cell_contents if isinstance(holder, types.CellType) else holder.get(key)
        except ValueError:  # the variable has no value yet
            return None

    def _read(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if type(value) in (list, tuple, dict) and len(value) <= MOST_ITEMS:
            self._found(value.values() if type(value) is dict else value)
        elif isinstance(value, type):
            for base in filter(self.is_own, value.__mro__):
                self._read_class(base)
        elif isinstance(value, types.FunctionType):
            self._waiting.append(getattr(value, "__wrapped__", None))
            if self.is_own(value):
                self._read_function(value)

    def _read_class(self, cls: type) -> None:
        for name, member in vars(cls).items():
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            if isinstance(member, property | functools.cached_property):
                self._waiting.append(getattr(member, "fget", None) or getattr(member, "func", None))
            elif isinstance(member, types.FunctionType):
                self._waiting.append(member)
                if not name.startswith("__"):
                    self._members.append((name, member))
            elif not name.startswith("__"):
                self._variable(f"{cls.__name__}.{name}", vars(cls), name)

    def _read_function(self, function: types.FunctionType) -> None:
        self.functions.append(function)
        codes = list(nested(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self.words |= names | {c for code in codes for c in code.co_consts if type(c) is str}
        spaces, of_its_own = [function.__globals__], _global_names(function.__code__)
        for space in spaces:  # which grows by the modules that it names
            named = of_its_own if space is function.__globals__ else names
            for name in sorted(named & space.keys()):
                self._variable(f"{space.get('__name__')}.{name}", space, name)
                is_module = isinstance(space[name], types.ModuleType) and self.is_own(space[name])
                if is_module and not any(vars(space[name]) is each for each in spaces):
                    spaces.append(vars(space[name]))
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._variable(name, cell, name)
        self._found(function.__defaults__ or ())

    def _variable(self, name: str, holder: Any, key: str) -> None:
        self.variables[name] = (holder, key)
        self._found([self.value_of(name)])

    def _found(self, found: Iterable[Any]) -> None:
        objects = [each for each in found if not isinstance(each, int | float | str | bytes)]
        self.values += objects
        self._waiting += objects


def setstate_runs_code(cls: type, is_own: Callable[[Any], bool]) -> bool:
    """Whether it unpickles, imports or evaluates, also by way of other methods or own code."""
    methods: list[Any] = []
    words = {"__setstate__"}
    while True:
        members = [vars(base)[word] for base in cls.__mro__ for word in words & vars(base).keys()]
        found = [each for each in members if isinstance(each, types.FunctionType)]
        if len(found) == len(methods):
            break
        methods = found
        words |= {
            word for each in found for code in nested(each.__code__) for word in code.co_names
        }
    named = Named(methods, lambda each: any(each is one for one in methods) or is_own(each))
    used = {name for each in named.functions for name in _global_names(each.__code__)}
    used |= {package(each) for each in named.values}
    from_torch = "torch" in used and "load" in named.words
    from_os = not used.isdisjoint({"os", "posix", "nt"}) and {"system", "popen"} & named.words
    return bool(from_torch or from_os or used & {"eval", "exec", "__import__", *LOADERS})
