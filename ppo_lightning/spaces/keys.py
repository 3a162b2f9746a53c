"""A ``Dict`` space's keys as plain data. Gymnasium takes any that can be hashed."""

import enum
import functools
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

TAG = "<key>"
PLAIN = (str, int, float, bool, bytes, type(None))


@dataclass(frozen=True)
class NamedKey:
    """Stands for a key that a checkpoint cannot make again, and knows it by its text."""

    text: str

    def __str__(self) -> str:
        return self.text

    def find_in(self, mapping: Mapping[Any, Any]) -> Any:
        return {str(key): value for key, value in mapping.items()}[self.text]


class ByText(dict[Any, Any]):
    """An action that the environment can index with its own keys."""

    def __missing__(self, key: Any) -> Any:
        if type(key) is NamedKey or NamedKey(str(key)) not in self:
            raise KeyError(key)
        return self[NamedKey(str(key))]


def to_plain(key: Any) -> Any:
    if type(key) in PLAIN:
        return key
    if isinstance(key, np.generic) and type(key.item()) in PLAIN:
        return key.item()
    if isinstance(key, enum.Enum):
        return (TAG, str(key), type(key).__module__, type(key).__qualname__, key.name)
    if isinstance(key, tuple) and all(type(part) in PLAIN for part in key):
        return tuple(key)
    return (TAG, str(key), "", "", "")


def from_plain(plain: Any) -> Any:
    if not (isinstance(plain, tuple) and len(plain) == 5 and plain[0] == TAG):
        return plain
    _, text, module, name, member = plain
    # Only among modules that are imported: to import one that a file names would run its code.
    with suppress(AttributeError, KeyError):
        found: Any = functools.reduce(getattr, name.split("."), sys.modules[module])
        if isinstance(found, enum.EnumType):
            return found[member]
    return NamedKey(text)


def map_keys(layout: Any, convert: Any) -> Any:
    if isinstance(layout, dict):
        return {convert(key): map_keys(inner, convert) for key, inner in layout.items()}
    if isinstance(layout, tuple):
        return tuple(map_keys(inner, convert) for inner in layout)
    return layout
