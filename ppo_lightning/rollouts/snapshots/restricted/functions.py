"""Lambdas and closures, made again around the program's own code. The file's code never runs."""

import types
from typing import Any

from ppo_lightning.rollouts.snapshots import contents
from ppo_lightning.rollouts.snapshots.parts import SCALARS
from ppo_lightning.rollouts.snapshots.restricted.allowed import Allowed


def make(
    allowed: Allowed, module: str, fields: tuple[Any, ...], closure: Any = None, *rest: Any
) -> types.FunctionType | None:
    """``fields`` are the arguments of the saved code object. None if no code has the same."""
    saved = [_constants(each) if type(each) is tuple else each for each in fields]
    for code, namespace in allowed.code_in(module):
        marks = (code.co_qualname, code.co_code, code.co_names, code.co_freevars)
        if all(mark in saved for mark in (*marks, _constants(code.co_consts))):
            cells = closure or tuple(types.CellType() for _ in code.co_freevars)
            function = types.FunctionType(code, namespace, closure=cells)
            if rest:
                _dress(function, *rest)
            return function
    return None


def fill(function: types.FunctionType, state: Any) -> None:
    """As cloudpickle writes one. Its copies of globals give way to the module's own."""
    attributes, slots = state
    for cell, saved in zip(function.__closure__ or (), slots["__closure__"] or (), strict=True):
        if contents.CELL.read(cell):  # it would be a cell of the program's
            raise ValueError("a function is given its state twice")
        contents.CELL.write(cell, contents.CELL.read(saved))
    _dress(function, slots["__defaults__"], slots["__kwdefaults__"], attributes)


def _dress(function: Any, defaults: Any, keyword_defaults: Any, attributes: Any) -> None:
    function.__defaults__, function.__kwdefaults__ = defaults, keyword_defaults
    vars(function).update(attributes)


def _constants(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(item for item in items if type(item) in SCALARS)
