"""An algorithm's arguments as plain data: components as recipes, and its optimiser by class."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ppo_lightning.schedules import Schedule
from ppo_lightning.storage import recipes
from ppo_lightning.storage.secrets import with_secrets, without_secrets

#: What a checkpoint may name. Of these, only a class that records its arguments is ever made.
BASES = (nn.Module, Schedule)


def describe_all(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not plain data, nor components made of it, are left out, as secrets are."""
    described = {}
    for name, value in values.items():
        try:
            described[name] = describe(value)
        except TypeError:
            continue
    return dict(without_secrets(described))


def describe(value: Any) -> Any:
    """A component becomes its ``class_path`` and ``init_args``, as in a config file."""
    if isinstance(value, nn.ModuleList):
        return [describe(item) for item in value]
    if isinstance(value, list | tuple):
        items = [describe(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping | nn.ModuleDict):
        described = {key: describe(item) for key, item in value.items()}
        return {"items": described} if {"items", "class_path"} & described.keys() else described
    if isinstance(value, functools.partial):
        return _describe_optimizer(value)
    return recipes.whole_recipe(value)


def rebuild(value: Any) -> Any:
    """The inverse of ``describe``. A value that is no description passes through."""
    return _rebuilt(with_secrets(value))


def _rebuilt(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(item) for item in value)
    if type(value) is not dict:
        return value
    if "class_path" not in value:
        return {key: _rebuilt(item) for key, item in value.get("items", value).items()}
    cls = recipes.import_subclass(value["class_path"], (*BASES, Optimizer))
    if not issubclass(cls, Optimizer):
        return recipes.from_recipe(value, BASES, BASES)
    return functools.partial(cls, **value["init_args"]) if "init_args" in value else cls


def _describe_optimizer(make: functools.partial[Any]) -> dict[str, Any]:
    cls, positional = make.func, make.args
    if getattr(cls, "__module__", "").startswith("jsonargparse"):  # it passes on the class
        cls, positional = positional[-1], ()
    if positional or not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError("a function is not plain data")
    return {"class_path": recipes.class_path(cls), "init_args": describe(make.keywords)}
