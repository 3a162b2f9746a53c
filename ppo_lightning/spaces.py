"""Spaces and their values, to and from plain data.

However deeply a space nests, the rest of the library sees a flat list of named entries, and a
value as a dict of arrays under those names.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces as gym

from ppo_lightning.errors import SettingError

Arrays = dict[str, np.ndarray]
MaskSource = Literal["info", "observation", "method"]
MASK = "action_mask"
MAX_DEPTH = 32


@dataclass(frozen=True, eq=False)
class Entry:
    """One array of an observation or action."""

    name: str  #: the path joined by "/", or "observation" or "action" if the space does not nest
    path: tuple[Any, ...]
    categorical: bool  #: each element is one of the integers from ``low`` to ``high``
    low: np.ndarray
    high: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.low.dtype

    @property
    def size(self) -> int:
        return self.low.size

    @cached_property
    def choices(self) -> list[int]:
        """How many values each element of a categorical entry can take."""
        return [
            int(high) - int(low) + 1
            for low, high in zip(self.low.flat, self.high.flat, strict=True)
        ]

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """Its dtype in the batch. Bytes stay bytes, so images take a quarter of the memory."""
        if self.categorical:
            return np.dtype(np.int64)
        return self.dtype if self.dtype == np.uint8 else np.dtype(np.float32)

    @property
    def is_image(self) -> bool:
        """Whether it is a picture or grid, a large plane of bytes, or a stack of pictures."""
        if self.categorical or len(self.shape) not in (2, 3, 4):
            return False
        if len(self.shape) != 3 and self.dtype != np.uint8:
            return False
        return min(self.shape) >= 16 if len(self.shape) == 2 else sorted(self.shape[-3:])[1] >= 3

    def pick(self, value: Any) -> Any:
        """This entry's part of a nested value."""
        for key in self.path:
            value = value[key]
        return value

    def within(self, names: Iterable[str]) -> bool:
        """Whether one of ``names`` is this entry or a ``Dict`` or ``Tuple`` that holds it."""
        return any(_within(self.name, name) for name in names)

    def __str__(self) -> str:
        if self.categorical:
            return f"{self.name}: choices {self.low.tolist()} to {self.high.tolist()}"
        return f"{self.name}: Box{list(self.shape)} {self.dtype}"

    def to_plain(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "path": list(self.path),
            "categorical": self.categorical,
            "shape": list(self.shape),
            "dtype": self.dtype.name,
            "low": _plain_bound(self.low),
            "high": _plain_bound(self.high),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Entry":
        low, high = (np.full(plain["shape"], plain[key], plain["dtype"]) for key in ("low", "high"))
        return cls(plain["name"], tuple(plain["path"]), plain["categorical"], low, high)


@dataclass(frozen=True, eq=False)
class Spaces:
    """What an agent needs to know about its environment."""

    observation: tuple[Entry, ...]
    action: tuple[Entry, ...]
    action_layout: Any  #: entry names, nested in dicts and tuples as the action space is
    mask_source: MaskSource | None = None

    @classmethod
    def from_gymnasium(
        cls,
        observation: gym.Space[Any],
        action: gym.Space[Any],
        *,
        drop: Sequence[str] = (),
        mask_source: MaskSource | None = None,
    ) -> "Spaces":
        leaves = dict(_leaves(observation))
        names = {path: _name(path, "observation") for path in leaves}
        require_entries("drop", drop, list(names.values()))
        unread = [*drop, MASK] if mask_source == "observation" else drop
        observed = tuple(
            _entry("observation", path, space)
            for path, space in leaves.items()
            if not any(_within(names[path], name) for name in unread)
        )
        acted = tuple(_entry("action", path, space) for path, space in _leaves(action))
        if not observed or not acted:
            raise SettingError(
                "the agent needs at least one observation entry and one action entry"
            )
        return cls(observed, acted, _layout(action), mask_source)

    @cached_property
    def mask_size(self) -> int:
        """A mask has one flag for each choice of each categorical action element, in order."""
        return sum(sum(entry.choices) for entry in self.action if entry.categorical)

    def nest_action(self, actions: Arrays, index: int) -> Any:
        """Row ``index`` of a batch of actions, as ``env.step`` takes it."""
        return _fill(self.action_layout, actions, index)

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """A mask that is flat already, or nested as the action space is, as one flat array."""
        flat = np.concatenate(list(self._mask_parts(mask, self.action_layout)))
        if flat.size != self.mask_size:
            raise SettingError(
                f"the action mask has {flat.size} flags, but the action space has "
                f"{self.mask_size} choices ({'; '.join(map(str, self.action))})"
            )
        return flat

    def _mask_parts(self, mask: Any, layout: Any) -> Iterator[np.ndarray]:
        if isinstance(layout, dict) and (mask is None or isinstance(mask, Mapping)):
            if unknown := set(mask or ()) - set(layout):
                raise SettingError(f"the action mask names {unknown}, which the action space lacks")
            for key, inner in layout.items():
                yield from self._mask_parts((mask or {}).get(key), inner)
        elif isinstance(layout, tuple) and (mask is None or _is_nested(mask, len(layout))):
            for part, inner in zip(mask or [None] * len(layout), layout, strict=True):
                yield from self._mask_parts(part, inner)
        elif mask is None:
            entry = next(entry for entry in self.action if entry.name == layout)
            yield np.ones(sum(entry.choices) if entry.categorical else 0, bool)
        else:
            yield from _flags(mask)

    def empty_action_choices(self, masks: np.ndarray) -> np.ndarray:
        """For flat masks ``[N, mask_size]``: the rows that leave some element with no choice."""
        return np.flatnonzero(~np.logical_or.reduceat(masks, self._mask_starts, axis=1).all(1))

    @cached_property
    def _mask_starts(self) -> np.ndarray:
        sizes = [size for entry in self.action if entry.categorical for size in entry.choices]
        return np.cumsum([0, *sizes[:-1]])

    def matches(self, other: "Spaces") -> bool:
        """Whether a policy trained on these spaces can act in ``other``."""
        # Observation bounds may differ: only actions are scaled and clipped by theirs.
        return str(self) == str(other) and all(
            np.array_equal([ours.low, ours.high], [theirs.low, theirs.high])
            for ours, theirs in zip(self.action, other.action, strict=True)
        )

    def require_same(self, other: "Spaces") -> None:
        if not self.matches(other):
            raise SettingError(
                f"the spaces do not match.\n  the saved policy: {self._with_bounds()}\n"
                f"  the environment:  {other._with_bounds()}"
            )

    def _with_bounds(self) -> str:
        boxes = [entry for entry in self.action if not entry.categorical]
        bounds = [f", {e.name} from {_plain_bound(e.low)} to {_plain_bound(e.high)}" for e in boxes]
        return f"{self}{''.join(bounds)}"

    def __str__(self) -> str:
        observation, action = (
            "; ".join(map(str, part)) for part in (self.observation, self.action)
        )
        return f"observes ({observation}), acts ({action}){', masked' if self.mask_source else ''}"

    def to_plain(self) -> dict[str, Any]:
        return {
            "observation": [entry.to_plain() for entry in self.observation],
            "action": [entry.to_plain() for entry in self.action],
            "action_layout": self.action_layout,
            "mask_source": self.mask_source,
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Spaces":
        return cls(
            tuple(map(Entry.from_plain, plain["observation"])),
            tuple(map(Entry.from_plain, plain["action"])),
            plain["action_layout"],
            plain["mask_source"],
        )


def require_entries(setting: str, wanted: Iterable[str], names: Sequence[str]) -> None:
    for name in wanted:
        if not any(_within(entry, name) for entry in names):
            raise SettingError(
                f"{setting} names '{name}', but the observation's entries are {names}"
            )


def _within(entry: str, name: str) -> bool:
    return entry == name or entry.startswith(f"{name}/")


def _name(path: tuple[Any, ...], bare: str) -> str:
    # Escaped, so that the key "a/b" and the key "b" inside "a" get different names.
    return "/".join(str(key).replace("%", "%25").replace("/", "%2F") or "%" for key in path) or bare


def _children(space: gym.Space[Any]) -> list[tuple[Any, gym.Space[Any]]] | None:
    if isinstance(space, gym.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, gym.Tuple) else None


def _leaves(
    space: gym.Space[Any], path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], gym.Space[Any]]]:
    if len(path) > MAX_DEPTH:
        raise SettingError(f"a space nests more than {MAX_DEPTH} levels deep")
    children = _children(space)
    if children is None:
        yield path, space
    for key, child in children or ():
        yield from _leaves(child, (*path, key))


def _layout(space: gym.Space[Any], path: tuple[Any, ...] = ()) -> Any:
    children = _children(space)
    if children is None:
        return _name(path, "action")
    inner = {key: _layout(child, (*path, key)) for key, child in children}
    return inner if isinstance(space, gym.Dict) else tuple(inner.values())


def _fill(layout: Any, actions: Arrays, index: int) -> Any:
    if isinstance(layout, str):
        return actions[layout][index]
    if isinstance(layout, dict):
        return {key: _fill(inner, actions, index) for key, inner in layout.items()}
    return tuple(_fill(inner, actions, index) for inner in layout)


def _entry(role: str, path: tuple[Any, ...], space: gym.Space[Any]) -> Entry:
    name = _name(path, role)
    low: Any
    high: Any
    if isinstance(space, gym.Box):
        low, high = space.low, space.high
    elif isinstance(space, gym.Discrete):
        low, high = space.start, space.start + space.n - 1
    elif isinstance(space, gym.MultiDiscrete):
        low, high = space.start, space.start + space.nvec - 1
    elif isinstance(space, gym.MultiBinary):
        low, high = np.zeros(space.shape), np.ones(space.shape)
    else:
        droppable = role == "observation" and path
        remedy = f"leave it out with --data.drop=[{name}], or convert" if droppable else "convert"
        raise SettingError(
            f"the {role} entry '{name}' is a {type(space).__name__} space, which an agent cannot "
            f"use; {remedy} it with a wrapper (--data.wrappers)"
        )
    categorical = not isinstance(space, gym.Box)
    return Entry(name, path, categorical, np.array(low, space.dtype), np.array(high, space.dtype))


def _plain_bound(bound: np.ndarray) -> Any:
    uniform = bound.size and (bound == bound.flat[0]).all()
    return bound.flat[0].item() if uniform else bound.tolist()


def _is_nested(mask: Any, length: int) -> bool:
    return (
        isinstance(mask, tuple | list) and len(mask) == length and not any(map(np.isscalar, mask))
    )


def _flags(mask: Any) -> Iterator[np.ndarray]:
    if isinstance(mask, tuple | list) and _is_nested(mask, len(mask)):
        for part in mask:
            yield from _flags(part)
    else:
        yield np.asarray(mask, bool).ravel()
