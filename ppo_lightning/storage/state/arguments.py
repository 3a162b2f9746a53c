"""Telling whether a component was made with the same arguments as before, whatever they are."""

import functools
import math
import os
import types
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import gymnasium as gym
from torch import nn

from ppo_lightning.runtime.recorded import Recorded, settings_of
from ppo_lightning.storage import digests
from ppo_lightning.storage.secrets import is_secret_name
from ppo_lightning.storage.state import trees

REMEDY = "put it back, or start a new run from these weights with warm_start or --init_from"


def digests_of(component: Any) -> dict[str, str]:
    """Each argument's, and under ``class`` its class's. A component counts by its class."""
    if not isinstance(type(component), Recorded):
        return {}
    return digests_by_name({"class": type(component).__name__} | settings_of(component))


def digests_by_name(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: digests.of_records([_form(value, 0)])
        for name, value in values.items()
        if not is_secret_name(name)
    }


def differing(now: Mapping[str, str], saved: Sequence[Mapping[str, str]]) -> list[str]:
    """Those that are neither as they were at the run's start, nor as it last had them."""
    return [
        name
        for name, digest in now.items()
        if name in saved[0] and all(each.get(name) != digest for each in saved)
    ]


def _form(value: Any, depth: int) -> Any:
    """Plain data that is equal where two values mean the same, such as 1e3 and 1000."""

    def inner(each: Any) -> Any:
        return _form(each, depth + 1) if depth < trees.DEEPEST else None

    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Real):
        return math.floor(value) if value % 1 == 0 else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | nn.ModuleList):
        return [inner(each) for each in value] or None
    if isinstance(value, Mapping | nn.ModuleDict):
        return {repr(k): inner(each) for k, each in value.items() if not is_secret_name(k)} or None
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType):
        return [value.__name__, inner(_constants_of(value))]
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, nn.Module | gym.Env | gym.vector.VectorEnv) or _is_component(value):
        return type(value).__name__
    return trees.read(value, {}).digest


def _is_component(value: Any) -> bool:
    return isinstance(type(value), Recorded)


def _constants_of(function: types.FunctionType) -> list[Any]:
    """A function that makes an environment holds its settings in these, as in ``g=9.8``."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closed = {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()}
    written = [each for each in function.__code__.co_consts if isinstance(each, Real)]
    return [written, function.__defaults__, {k: v for k, v in closed.items() if trees.is_plain(v)}]
