"""The secrets that environments hold: finding them, and cutting them out of any string."""

import functools
import os
import re
import types
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ppo_lightning.storage import secrets as settings

#: Shorter strings are no secrets, and only longer ones are looked for inside other strings.
SHORTEST, SHORTEST_INSIDE, SHORTEST_IN_BYTES = 4, 6, 8
#: A shorter word may be a piece of a game, as the secret of a guessing game is.
LONG = 12
VARIABLE, LATER = "$", "later "
is_secret_name = functools.lru_cache(10_000)(settings.is_secret_name)


class Secrets:
    """Each secret under its names, by which another process finds its own."""

    def __init__(self, by_name: Mapping[str, str | None]) -> None:
        self.by_name = dict(by_name)
        for name, value in by_name.items():
            if value and urllib.parse.quote(os.fsencode(value), safe="") != value:
                self.by_name[f"{name} quoted"] = urllib.parse.quote(os.fsencode(value), safe="")
        self.names: dict[str, list[str]] = {}
        for name, value in self.by_name.items():
            if value:
                self.names.setdefault(value, []).append(name)
        longest_first = sorted(self.names, key=len, reverse=True)
        self._inside = [value for value in longest_first if len(value) >= SHORTEST_INSIDE]
        self._encoded = [os.fsencode(v) for v in longest_first if len(v) >= SHORTEST_IN_BYTES]

    def split(self, text: Any) -> list[Any] | None:
        """A string or bytes in pieces, of which every second is a secret; None if it has none."""
        is_bytes = isinstance(text, bytes)
        if len(text) < 256 and os.fsdecode(text) in self.names:
            return [text[:0], text, text[:0]]
        found = [value for value in (self._encoded if is_bytes else self._inside) if value in text]
        if not found:
            return None
        pattern = "(" + "|".join(_pattern(os.fsdecode(value)) for value in found) + ")"
        pieces = re.split(os.fsencode(pattern) if is_bytes else pattern, text)
        return pieces if len(pieces) > 1 else None

    def hide(self, text: str) -> str:
        return settings.HIDDEN.join((self.split(text) or [text])[::2])


def _pattern(secret: str) -> str:
    """A short one must stand alone, or it would be found in names that only contain it."""
    return re.escape(secret) if len(secret) >= LONG else rf"(?<!\w){re.escape(secret)}(?!\w)"


def in_variables() -> dict[str, str | None]:
    return {
        VARIABLE + name: value
        for name, value in os.environ.items()
        if len(value) >= SHORTEST and (is_secret_name(name) or settings.is_secret_address(value))
    }


def in_objects(objects: Iterable[tuple[str, Any]], later: bool = False) -> dict[str, str | None]:
    """By the name of the place that holds each. A place that is still empty holds None."""
    found: dict[str, str | None] = {}
    known = settings.known_values()
    for path, value in objects:
        items = _named_items(value)
        found |= {f"{path}/{key}": text for key, text in in_items(items, later)}
        for key, item in items.items():
            is_text = type(item) is str and len(item) >= SHORTEST
            if is_text and (item in known or settings.is_secret_address(item)):
                found[f"{path}/{key}"] = item
            elif item is None and type(key) is str and is_secret_name(key):
                found[f"{path}/{key}"] = None
    return {LATER + name: text for name, text in found.items()} if later else found


def in_items(items: Mapping[Any, Any], later: bool) -> Iterator[tuple[str, str]]:
    """The strings under a secret's name, or in a container under one."""
    for key, item in items.items():
        if type(item) not in (str, bytes, dict, list, tuple) or type(key) is not str:
            continue
        if not is_secret_name(key):
            continue
        inside = item.items() if type(item) is dict else enumerate(item)
        leaves = [("", item)] if type(item) in (str, bytes) else [(f"/{k}", v) for k, v in inside]
        for place, leaf in leaves:
            text = os.fsdecode(leaf) if type(leaf) in (str, bytes) else ""
            if len(text) >= SHORTEST and not _may_be_a_piece(key, text, later):
                yield key + place, text


def _may_be_a_piece(key: str, text: str, later: bool) -> bool:
    """Whether it is likelier to be the state of a game, which a resume must have."""
    is_word = text.isalpha() or text.isdigit()
    has_other_senses = key.lower().rstrip("s").strip("_") in ("token", "secret")
    return len(text) < LONG and is_word + has_other_senses + later >= 2


def _named_items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, functools.partial):
        return value.keywords
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=False))
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    if isinstance(value, type | types.ModuleType):
        return {}
    try:
        state: Any = object.__getstate__(value)  # which has the slots too
    except TypeError:
        return {}
    return (state[0] or {}) | state[1] if type(state) is tuple else state or {}


def shown(names: list[str]) -> str:
    """The one of a secret's names that its owner knows best."""
    variables = [name[1:] for name in names if name.startswith(VARIABLE)]
    steps = [step for name in names for step in name.split("/") if is_secret_name(step)]
    return [*variables, *steps, names[0].rpartition("/")[2]][0].removesuffix(" quoted")
