"""What environments depend on and a snapshot must not overwrite: arguments, and globals."""

import functools
import inspect
import itertools
import types
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.snapshots import contents, own_code
from ppo_lightning.rollouts.snapshots.layers import copies, layers, simulator
from ppo_lightning.rollouts.snapshots.secrets import Secrets, is_secret_name
from ppo_lightning.runtime import randomness
from ppo_lightning.runtime.capacity import same_threads

DEEPEST, MOST_ITEMS = 3, 256


class Arguments:
    """The constructors' arguments on which all the environments agree, as they were made."""

    def __init__(self, envs: Sequence[Any], make: Any, secrets: Secrets) -> None:
        self.make, self.secrets = make, secrets
        self.simulators = [simulator(env) for env in envs]
        self.made = self._agreed(envs)

    def unchanged(self, env: Any) -> dict[str, str]:
        """One that has changed since then is state."""
        return dict(self.made.items() & self._of(env).items())

    def require(self, saved: dict[str, str]) -> None:
        """Refuse a snapshot that would put its own arguments in the place of these."""
        differing = sorted(n for n in saved.keys() & self.made.keys() if saved[n] != self.made[n])
        if differing and self.make is not None:
            # One that is drawn anew for each environment is state too.
            with suppress(Exception), randomness.undisturbed(), same_threads():
                another = self.make()
                if all(simulator(another) is not own for own in self.simulators):
                    again = self._of(another)
                    differing = [name for name in differing if again.get(name) == self.made[name]]
                    another.close()
        for name in differing[:1]:
            raise CannotSnapshot(
                f"{name} was {saved[name]!s:.80} and is now {self.made[name]:.80}, which takes "
                "effect; to continue the saved episodes, make the environments as they were"
            )

    def _agreed(self, envs: Sequence[Any]) -> dict[str, str]:
        first, *others = map(self._of, envs)
        return {n: text for n, text in first.items() if all(o.get(n) == text for o in others)}

    def _of(self, env: Any) -> dict[str, str]:
        stack = layers(env)
        found = {"the stack of wrappers": "/".join(type(layer).__name__ for layer in stack)}
        if inside := copies(env):
            found |= {f"in each copy, {n}": text for n, text in self._agreed(inside).items()}
        for layer in stack:
            held = getattr(layer, "__dict__", {})
            given = dict(getattr(held.get("spec"), "kwargs", None) or {})
            given |= held.get("_ezpickle_kwargs", {})
            for name in _parameters(layer.__class__):
                if name in held or f"_{name}" in held:
                    given[name] = held.get(name, held.get(f"_{name}"))
            for inner in stack:
                given = {name: value for name, value in given.items() if value is not inner}
            found |= _leaves(type(layer).__name__, given, DEEPEST + 1, ())
        return {n: text for n, text in found.items() if not self.secrets.split(f"{n} {text}")}


class Globals:
    """The data that the user's environment reads from modules, classes and enclosing functions."""

    def __init__(self, envs: Sequence[Any]) -> None:
        held_by = [layer for env in envs for layer in layers(env)]
        # The user's code in a VMAS game is its scenario.
        held_by += [getattr(layer, "__dict__", {}).get("scenario") for layer in held_by]
        classes = set(map(type, held_by))
        self.named = own_code.Named(sorted(classes, key=repr), own_code.is_users)
        held = {name: self.named.value_of(name) for name in sorted(self.named.variables)}
        #: These are saved, as the global generators are.
        self.generators = {n: v for n, v in held.items() if isinstance(v, contents.GENERATORS)}
        self.made = {name: _leaves(name, value, DEEPEST, ()) for name, value in held.items()}

    def now(self, saved: Collection[int]) -> tuple[dict[str, int], list[str]]:
        """A checksum of each, and which have changed; but for the objects with these ids.

        Only what was there at the start counts, so a log or a cache may grow.
        """
        checksums, changed = {}, []
        for name, made in self.made.items():
            if not made or is_secret_name(self.named.variables[name][1]):
                continue
            leaves = _leaves(name, self.named.value_of(name), DEEPEST, saved)
            now = {path: leaves.get(path, text) for path, text in made.items() if text != "None"}
            checksums[name] = zlib.crc32(ascii(now).encode()) & 0xFFFF  # too short to give it away
            if not now.items() <= made.items():
                changed.append(name)
        return checksums, changed


@functools.lru_cache(256)
def _parameters(cls: type) -> list[str]:
    constructors = [vars(base).get("__init__") for base in cls.__mro__]
    signatures = [inspect.signature(each) for each in constructors if inspect.isfunction(each)]
    return [name for signature in signatures for name in signature.parameters]


def _leaves(name: str, value: Any, depth: int, skipped: Collection[int]) -> dict[str, str]:
    """The numbers, strings and arrays in a value as text, by their paths."""
    if id(value) in skipped:
        return {}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, PurePath):
        value = str(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int | float | str | itertools.count | None):
        text = repr(value)
        return {name: text if len(text) < 200 else f"a text with checksum {_checksum(text)}"}
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return {name: f"an array with checksum {zlib.crc32(value.tobytes())}"}
    found: dict[str, str] = {}
    for key, item in itertools.islice(_items(value), MOST_ITEMS if depth else 0):
        if isinstance(key, int | str) and not is_secret_name(key):
            found |= _leaves(f"{name}.{key}", item, depth - 1, skipped)
    return found


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if contents.kind_of(value) is contents.FIXED or contents.is_copy_of_environ(value):
        return iter(())
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, list | tuple):
        return enumerate(value)
    is_record = type(value) is types.SimpleNamespace or type(value).__name__ == "Namespace"
    is_users = contents.kind_of(value) is contents.INSTANCE and own_code.is_users(value)
    return iter(vars(value).items() if is_record or is_users else ())
