"""Any setting as plain data that tells it from others. Unlike a recipe, it rebuilds nothing."""

import functools
import inspect
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from ppo_lightning.runtime.recorded import SCALARS, Recorded, arguments_of
from ppo_lightning.storage import digests
from ppo_lightning.storage.secrets import without_secrets

#: A longer list, such as one of prompts, is given by its digest.
LONGEST = 50


def outline(value: Any) -> Any:
    """A component becomes its ``class_path`` and ``init_args``, as in a config file."""
    if value is None or type(value) in SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return outline(value.tolist())
    if isinstance(value, str | PurePath | Enum | range | torch.dtype | torch.device):
        return "".join(str(value))  # a plain str, also for a subclass
    if isinstance(value, Mapping | nn.ModuleDict):
        return {str(key): outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple | nn.ModuleList):
        items = [outline(item) for item in value]
        return items if len(items) <= LONGEST else tagged(f"{len(items)} items", items)
    if isinstance(value, functools.partial):
        arguments = {str(place): item for place, item in enumerate(value.args)} | value.keywords
        return {"class_path": outline(value.func), "init_args": outline(arguments)}
    if inspect.isfunction(value):
        return _of_function(value)
    if isinstance(value, type) or inspect.isroutine(value):
        return name_of(value)
    return {"class_path": name_of(type(value)), "init_args": outline(_arguments(value))}


def name_of(named: Any) -> str:
    """The library's own classes go by their public names, wherever their code lies."""
    module = str(getattr(named, "__module__", ""))
    home = "ppo_lightning" if module.startswith("ppo_lightning.") else module
    return f"{home}.{named.__qualname__}"


def tagged(name: str, contents: Any) -> str:
    return f"{name} #{digests.of_records([without_secrets(contents)])[:8]}"


def _arguments(value: Any) -> dict[str, Any]:
    if isinstance(type(value), Recorded):
        return arguments_of(value)
    if isinstance(value, nn.Module):
        return {"layers": tagged(type(value).__name__, repr(value))}
    # Any other object is known by the numbers and words that it keeps of its arguments.
    names = inspect.signature(type(value).__init__).parameters
    held = _scalars(getattr(value, "__dict__", {}))
    return {name: held[name] for name in names if name in held}


def _of_function(function: Any) -> str:
    """Its name does not tell one lambda from another, nor what a loop has given it to read."""
    code, is_named = function.__code__, "<" not in function.__qualname__
    try:
        outer = inspect.getclosurevars(function)
    except ValueError:  # it reads a variable that has no value yet
        return name_of(function)
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    read = _scalars({**outer.globals, **outer.nonlocals, **({} if is_named else defaults)})
    read.pop("seed", None)
    if is_named and not read:
        return name_of(function)
    constants = [item for item in code.co_consts if type(item) in SCALARS]
    return tagged(name_of(function), [read, code.co_names, constants])


def _scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if type(value) in SCALARS}
