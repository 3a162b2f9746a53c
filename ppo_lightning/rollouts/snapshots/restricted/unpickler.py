"""An unpickler that imports nothing, calls nothing of the file's choice, and changes nothing."""

import collections
import enum
import gc
import inspect
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.snapshots import contents, own_code
from ppo_lightning.rollouts.snapshots.restricted import functions, values
from ppo_lightning.rollouts.snapshots.restricted.allowed import Allowed
from ppo_lightning.rollouts.snapshots.trust import needs_trust

Step = Callable[[Any], None]
_STEPS: dict[int, Step] = pickle._Unpickler.dispatch


class Withheld:
    """Stands in for a name that the environments may not have, or a call that was not made.

    A pickle names much that it only needs on the way, such as the class of each instance. So the
    file is refused only if one of these is left in what was loaded.
    """

    def __init__(self, why: str, value: Any = None) -> None:
        self.why, self.value = why, value

    def __call__(self, *_: Any) -> NoReturn:
        raise needs_trust(self.why)


def _into_new(step: Step, batch: int | None = None) -> Step:
    """Guards an opcode that adds ``batch`` entries of the stack, or all since a mark."""

    def guarded(self: "Restricted") -> None:
        target = self.stack[-1 - batch] if batch else self.metastack[-1][-1]
        if not isinstance(target, list | dict | set | collections.deque):
            raise needs_trust(getattr(target, "why", f"adds items to a {_name(type(target))}"))
        self.require_new(target)
        step(self)

    return guarded


class Restricted(pickle._Unpickler):  # the one in C cannot be told to leave out a call
    memo: dict[int, Any]
    stack: list[Any]
    metastack: list[list[Any]]
    dispatch: ClassVar[dict[int, Step]] = dict(_STEPS)

    def __init__(self, stream: bytes, allowed: Allowed) -> None:
        super().__init__(io.BytesIO(stream))
        self.allowed = allowed
        #: The objects of the program that the file has referred to, by id.
        self.existing: dict[int, Any] = {}
        self.withheld: list[weakref.ref[Withheld]] = []

    def run(self, read: Callable[["Restricted"], Any]) -> Any:
        """The result of ``read``, which calls ``load`` as often as the stream needs."""
        try:
            loaded = read(self)
        except CannotSnapshot:
            raise
        except Exception as error:
            calls = [each.why for each in self._left() if each.value is None]
            why = calls[0] if calls else f"cannot be read as data ({first_line(error)})"
            raise needs_trust(why) from error
        self.memo = {}
        if self._left():
            gc.collect()  # what the file has dropped may be in a cycle
        for each in self._left():
            raise needs_trust(each.why)
        return loaded

    def _left(self) -> list[Withheld]:
        return [each for reference in self.withheld if (each := reference())]

    def _withhold(self, why: str, value: Any = None) -> Withheld:
        withheld = Withheld(why, value)
        self.withheld.append(weakref.ref(withheld))
        return withheld

    def offer(self, value: Any) -> Any:
        """An object of the program's, if the environments may have it."""
        self.existing[id(value)] = value
        if self.allowed.may_have(value):
            return value
        return self._withhold(f"hands the environments {_name(value)}", value)

    def require_new(self, value: Any) -> None:
        if id(value) in self.existing or id(value) in self.allowed.held:
            raise needs_trust("writes into an object that it did not make")

    def find_class(self, module: str, name: str) -> Any:
        for place in (module, module.replace("numpy.core.", "numpy._core.")):  # NumPy 1's name
            found: Any = sys.modules.get(place)
            for step in name.split(".") if name else ():
                found = _attribute(found, step)
            if found is not None:
                return self.offer(found)
        return self._withhold(f"names {module}.{name}, which is not imported")

    def call(self, target: Any, args: tuple[Any, ...]) -> Any:
        """What the call would give, made without it."""
        function = _value(target)
        if function is None:
            return target
        if own_code.package(function) in ("builtins", "cloudpickle", "ppo_lightning"):
            name = getattr(function, "__name__", "")
            if name in self.STAND_INS:
                return self.STAND_INS[name](self, *args)
        if isinstance(function, enum.EnumType) and len(args) == 1:
            return self.offer(function(*args))
        if id(function) in values.MAKERS:
            kinds = [_value(each) if values.is_kind(_value(each)) else each for each in args]
            return values.MAKERS[id(function)](*kinds)
        if self.allowed.may_call(function, args):
            return function(*args)
        if values.is_container_class(function) and self.allowed.may_make(function):
            return values.container(function, *args)
        return self._withhold(f"calls {_name(function)}")

    def _instance(self, target: Any, *args: Any) -> Any:
        cls = _value(target)
        if cls is None:
            return target
        if isinstance(cls, type) and self.allowed.may_make(cls):
            return values.instance(cls, *args)
        return self._withhold(f"makes a {_name(cls)}")

    def _getattr(self, target: Any, name: str) -> Any:
        owner = _value(target)
        if isinstance(owner, type) and (found := _attribute(owner, name)) is not None:
            return self.offer(found)
        if (type(target), name) in self.allowed.methods:
            return getattr(type(target), name).__get__(target)
        return self._withhold(f"hands the environments a method, {name}")

    def _class(self, module: str, name: str) -> Any:
        """The program's own class, where cloudpickle wrote a copy of one."""
        cls = self.allowed.class_called(module, name)
        return self.offer(cls) if cls else self._withhold(f"defines a class, {module}.{name}")

    def _function(self, module: str, code: Any, *rest: Any) -> Any:
        function = functions.make(self.allowed, module, code.value, *rest)
        return function or self._withhold("holds code that the new environments do not have")

    def _fill(self, fill: Callable[[Any, Any], None], target: Any, state: Any) -> None:
        if not isinstance(target, Withheld):
            self.require_new(target)
            fill(target, state)

    def _environment(self, *changes: Any) -> Any:
        if any(map(contents.is_copy_of_environ, self.allowed.held.values())):
            return contents.copy_of_environ(*changes)
        return self._withhold("hands the environments a copy of os.environ")

    #: For the helpers of Python, cloudpickle and this package, by name.
    STAND_INS: ClassVar[dict[str, Callable[..., Any]]] = {
        "_new": _instance,
        "getattr": _getattr,
        "_function": _function,
        "_environment": _environment,
        "type": lambda self, value: self.offer(type(value)),
        "subimport": lambda self, module: self.find_class(module, ""),
        "_builtin_type": lambda self, name: self.find_class("types", name),
        "code": lambda self, *fields: self._withhold("holds code", fields),
        "_make_function": lambda self, code, names, *_: self._function(names["__name__"], code),
        "_function_setstate": lambda self, *args: self._fill(functions.fill, *args),
        "_fill_cell": lambda self, *args: self._fill(contents.CELL.write, *args),
        "_make_skeleton_class": lambda self, *args: self._class(args[3].get("__module__"), args[1]),
        "_make_skeleton_enum": lambda self, *args: self._class(args[4], args[1]),
        "_make_cell": lambda _, held: types.CellType(held),
        "_make_empty_cell": lambda _: types.CellType(),
        "_make_dict_keys": lambda _, keys, *__: dict.fromkeys(keys).keys(),
        "_make_dict_values": lambda _, items, *__: dict(enumerate(items)).values(),
        "_make_dict_items": lambda _, items, *__: dict(items).items(),
        "_class_setstate": lambda *_: None,  # the program's class stays as it is
    }

    def _set_state(self, made: Any, state: Any) -> None:
        if not self.allowed.may_set(type(made), state):
            raise needs_trust(f"gives a {_name(type(made))} a state that could run code")
        values.set_state(made, state)

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], args)

    def _new_object(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self._instance(self.stack[-1], *args)

    def _build(self) -> None:
        state = self.stack.pop()
        self._fill(self._set_state, self.stack[-1], state)

    def _pop(self) -> None:
        """A call whose result is dropped is there for its effect, which would be missing."""
        if self.stack and isinstance(self.stack[-1], Withheld):
            raise needs_trust(self.stack[-1].why)
        _STEPS[pickle.POP[0]](self)

    def _refuse(self) -> NoReturn:
        raise needs_trust("calls a class")

    dispatch[pickle.REDUCE[0]] = _reduce
    dispatch[pickle.NEWOBJ[0]] = _new_object
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.POP[0]] = _pop
    dispatch[pickle.NEWOBJ_EX[0]] = dispatch[pickle.INST[0]] = dispatch[pickle.OBJ[0]] = _refuse
    dispatch[pickle.APPEND[0]] = _into_new(dispatch[pickle.APPEND[0]], 1)
    dispatch[pickle.SETITEM[0]] = _into_new(dispatch[pickle.SETITEM[0]], 2)
    dispatch[pickle.APPENDS[0]] = _into_new(dispatch[pickle.APPENDS[0]])
    dispatch[pickle.SETITEMS[0]] = _into_new(dispatch[pickle.SETITEMS[0]])
    dispatch[pickle.ADDITEMS[0]] = _into_new(dispatch[pickle.ADDITEMS[0]])


def load_values(stream: bytes) -> Any:
    return Restricted(stream, Allowed([], None)).run(Restricted.load)


def _value(item: Any) -> Any:
    return item.value if isinstance(item, Withheld) else item


def _attribute(owner: Any, name: str) -> Any:
    """With no property or ``__getattr__``, which may import."""
    if isinstance(owner, enum.EnumType) and name in owner.__members__:
        return owner.__members__[name]
    found = inspect.getattr_static(owner, name, None)
    return found.__func__ if isinstance(found, staticmethod | classmethod) else found


def _name(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return f"the module {value.__name__}"
    name = getattr(value, "__qualname__", None) or type(value).__qualname__
    return f"{own_code.module_of(value)}.{name}"
