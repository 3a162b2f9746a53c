"""A component's class path and arguments as plain data, so that a checkpoint can rebuild it."""

import importlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.runtime.recorded import SCALARS, Recorded, arguments_of
from ppo_lightning.storage import trust
from ppo_lightning.storage.secrets import with_secrets, without_secrets

Bases = type | tuple[type, ...]


def class_path(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def import_object(path: str) -> Any:
    """A function or a class of the user's, which the caller is going to call."""
    found = _imported(path)
    trust.require_fit_to_call(found, path)
    return found


def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingError(
            f"cannot import '{path}' ({first_line(error)}). Give the full path, such as "
            "my_file.MyClass, and run from the folder that holds the file"
        ) from error


def import_subclass(path: str, base: Bases) -> Any:
    found = _imported(path)
    if not (isinstance(found, type) and issubclass(found, base)):
        name = (base[0] if isinstance(base, tuple) else base).__name__
        raise SettingError(f"'{path}' is not a subclass of {name}; name a class that is")
    return found


def import_ahead(arguments: Mapping[str, Any]) -> None:
    """What a data module with these arguments would import later, when no guard is in place."""
    wrappers = arguments.get("wrappers") or ()
    named = [each.get("class_path") if isinstance(each, dict) else each for each in wrappers]
    paths = [path for path in (arguments.get("backend"), *named) if "." in str(path)]
    for path in (arguments.get("env_id"), *paths):
        if isinstance(path, str):
            with suppress(ImportError, ValueError):  # as in module:Task-v0, or a game's module
                importlib.import_module(path.partition(":")[0])
            with suppress(SettingError):  # it is reported when the environment is made
                import_object(path)


def to_recipe(value: Any) -> Any:
    """Plain data, without secrets, that ``from_recipe`` rebuilds. Raises ``TypeError`` if none."""
    return without_secrets(whole_recipe(value))


def whole_recipe(value: Any) -> Any:
    """With its secrets."""
    if value is None or type(value) in SCALARS:
        return value
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return [whole_recipe(item) for item in value]
    if isinstance(value, Mapping):
        return {"items": {_plain_key(key): whole_recipe(item) for key, item in value.items()}}
    if isinstance(value, type):
        return {"class_path": class_path(value)}
    if isinstance(type(value), Recorded):
        arguments = {name: whole_recipe(item) for name, item in arguments_of(value).items()}
        return {"class_path": class_path(type(value)), "init_args": arguments}
    raise TypeError(f"a {type(value).__name__} is not plain data")


def _plain_key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    if key is None or type(key) in SCALARS or isinstance(key, np.number | np.bool_):
        return whole_recipe(key)
    raise TypeError(f"a {type(key).__name__} is not plain data")


def recipe_or_none(value: Any) -> Any:
    try:
        return to_recipe(value)
    except TypeError:
        return None


def from_recipe(recipe: Any, base: Bases, argument_base: Bases) -> Any:
    """Rebuild a value. It is a ``base``; classes among its arguments are ``argument_base``s."""
    return _rebuilt(with_secrets(recipe), base, argument_base)


def _rebuilt(recipe: Any, base: Bases, argument_base: Bases) -> Any:
    def rebuild(inner: Any) -> Any:
        return _rebuilt(inner, argument_base, argument_base)

    if isinstance(recipe, list):
        return [rebuild(item) for item in recipe]
    if not isinstance(recipe, dict):
        return recipe
    if "items" in recipe:
        return {key: rebuild(item) for key, item in recipe["items"].items()}
    cls = import_subclass(recipe["class_path"], base)
    if "init_args" not in recipe:
        return cls
    if not isinstance(cls, Recorded):
        raise SettingError(
            f"'{recipe['class_path']}' is not a component that a checkpoint may make; make it "
            "yourself, and pass it as an argument"
        )
    return cls(**{name: rebuild(item) for name, item in recipe["init_args"].items()})
