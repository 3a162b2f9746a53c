"""An environment's two spaces, as flat lists of entries."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces as gym

from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import keys
from ppo_lightning.spaces.entry import Entry, is_within, plain_bound, require_entries
from ppo_lightning.spaces.reading import as_array

Arrays = dict[str, np.ndarray]
MaskSource = Literal["info", "observation", "method"]
MASK = "action_mask"
MAX_DEPTH = 32


class Team(NamedTuple):
    """Agents of a game that share one policy."""

    name: str
    agents: tuple[str, ...]
    spaces: "Spaces"


@dataclass(frozen=True, eq=False)
class Spaces:
    """What an agent needs to know about its environment."""

    observation: tuple[Entry, ...]
    action: tuple[Entry, ...]
    action_layout: Any  #: entry names, nested in dicts and tuples as the action space is
    mask_source: MaskSource | None = None
    critic_only: tuple[str, ...] = ()  #: entries that a saved policy has to do without
    teams: tuple[Team, ...] = ()  #: in a game with many agents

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
        names = _names(leaves, "observation")
        require_entries("drop", drop, list(names.values()))
        unread = [*drop, MASK] if mask_source == "observation" else drop
        observed = tuple(
            _entry("observation", names[path], path, space)
            for path, space in leaves.items()
            if not any(is_within(names[path], name) for name in unread)
        )
        leaves = dict(_leaves(action))
        names = _names(leaves, "action")
        acted = tuple(_entry("action", names[path], path, space) for path, space in leaves.items())
        if not observed or not acted:
            raise SettingError(
                "the agent needs at least one observation entry and one action entry; drop fewer, "
                "or give the environment spaces that are not empty"
            )
        return cls(observed, acted, _layout(action, names), mask_source)

    @cached_property
    def mask_size(self) -> int:
        """A mask has one flag for each choice of each categorical action element, in order."""
        return sum(sum(entry.choices) for entry in self.action if entry.categorical)

    def nest_action(self, actions: Arrays, index: int | slice) -> Any:
        """Row ``index`` of a batch of actions, as ``env.step`` takes it."""
        return _fill(self.action_layout, actions, index)

    def given_mask(
        self, observation: Any, info: Mapping[str, Any], method: Callable[[], Any] | None = None
    ) -> Any:
        """The action mask as the environment gives it, from where its first reset had one."""
        if self.mask_source in (None, "method"):
            return self.mask_source and method and method()
        holder = info if self.mask_source == "info" else observation
        if MASK not in holder:
            raise ValueError(
                f"the first reset gave {self.mask_source}['{MASK}'], and this call gave none; give "
                "one until the episode ends, or set use_masks=false"
            )
        return holder[MASK]

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """A mask that is flat already, or nested as the action space is, as one flat array."""
        flat = np.concatenate(list(self._mask_parts(mask, self.action_layout)))
        if flat.size != self.mask_size:
            raise SettingError(
                f"the action mask has {flat.size} flags, but the action space has "
                f"{self.mask_size} choices ({'; '.join(map(str, self.action))}); give one flag for "
                "each"
            )
        return flat

    def _mask_parts(self, mask: Any, layout: Any) -> Iterator[np.ndarray]:
        if isinstance(layout, dict) and (mask is None or isinstance(mask, Mapping)):
            own = {str(key): key for key in layout if type(key) is keys.NamedKey}
            mask = {own.get(str(key), key): part for key, part in (mask or {}).items()}
            if unknown := set(mask) - set(layout):
                raise SettingError(
                    f"the action mask names {unknown}, which the action space lacks; use its "
                    f"keys, {list(layout)}"
                )
            for key, inner in layout.items():
                yield from self._mask_parts(mask.get(key), inner)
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
        # Nor does the width of floats matter, since the batch holds float32.
        ours, theirs = (str(each).replace("] float64", "] float32") for each in (self, other))
        return ours == theirs and all(
            np.array_equal([one.low, one.high], [another.low, another.high])
            for one, another in zip(self.action, other.action, strict=True)
        )

    def read_as(self, trained: "Spaces") -> "Spaces":
        """These spaces, with the rules and origins of a policy that was trained on ``trained``."""
        trained.require_same(self)
        pairs = zip(self.observation, trained.observation, strict=True)
        # Their bounds too, by which an entry may be a picture.
        observation = tuple(replace(theirs, path=ours.path) for ours, theirs in pairs)
        return replace(self, observation=observation)

    def require_same(self, other: "Spaces") -> None:
        if not self.matches(other):
            raise SettingError(
                f"the spaces do not match.\n  the saved policy: {self._with_bounds()}\n"
                f"  the environment:  {other._with_bounds()}\n"
                "Use the environment, wrappers and drop that it was trained with"
            )

    def _with_bounds(self) -> str:
        boxes = [entry for entry in self.action if not entry.categorical]
        bounds = [f", {e.name} from {plain_bound(e.low)} to {plain_bound(e.high)}" for e in boxes]
        return f"{self}{''.join(bounds)}"

    def __str__(self) -> str:
        observation, action = (
            "; ".join(map(str, part)) for part in (self.observation, self.action)
        )
        masked = ", masked" if self.mask_source else ""
        agents = f", as {[list(team.agents) for team in self.teams]}" if self.teams else ""
        return f"observes ({observation}), acts ({action}){masked}{agents}"

    def to_plain(self) -> dict[str, Any]:
        return {
            "observation": [entry.to_plain() for entry in self.observation],
            "action": [entry.to_plain() for entry in self.action],
            "action_layout": keys.map_keys(self.action_layout, keys.to_plain),
            "mask_source": self.mask_source,
            "critic_only": list(self.critic_only),
            "teams": [
                [team.name, list(team.agents), team.spaces.to_plain()] for team in self.teams
            ],
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Spaces":
        return cls(
            tuple(map(Entry.from_plain, plain["observation"])),
            tuple(map(Entry.from_plain, plain["action"])),
            keys.map_keys(plain["action_layout"], keys.from_plain),
            plain["mask_source"],
            tuple(plain.get("critic_only", ())),
            tuple(
                Team(name, tuple(agents), cls.from_plain(spaces))
                for name, agents, spaces in plain.get("teams", ())
            ),
        )


def _names(paths: Iterable[tuple[Any, ...]], bare: str) -> dict[tuple[Any, ...], str]:
    """Keys such as 1 and "1" read alike, so the later one gets a number."""
    seen: Counter[str] = Counter()
    names = {}
    for path in paths:
        name = name_of(path, bare)
        seen[name] += 1
        names[path] = name if seen[name] == 1 else f"{name}%#{seen[name]}"
    return names


def name_of(path: tuple[Any, ...], bare: str) -> str:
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
        raise SettingError(
            f"a space nests more than {MAX_DEPTH} levels deep; flatten it with a wrapper"
        )
    children = _children(space)
    if children is None:
        yield path, space
    for key, child in children or ():
        yield from _leaves(child, (*path, key))


def _layout(space: gym.Space[Any], names: Mapping[Any, str], path: tuple[Any, ...] = ()) -> Any:
    children = _children(space)
    if children is None:
        return names[path]
    inner = {key: _layout(child, names, (*path, key)) for key, child in children}
    return inner if isinstance(space, gym.Dict) else tuple(inner.values())


def _fill(layout: Any, actions: Arrays, index: int | slice) -> Any:
    if isinstance(layout, str):
        return actions[layout][index]
    if isinstance(layout, dict):
        filled = {key: _fill(inner, actions, index) for key, inner in layout.items()}
        return keys.ByText(filled) if keys.NamedKey in map(type, filled) else filled
    return tuple(_fill(inner, actions, index) for inner in layout)


def _entry(role: str, name: str, path: tuple[Any, ...], space: gym.Space[Any]) -> Entry:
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


def _is_nested(mask: Any, length: int) -> bool:
    return (
        isinstance(mask, tuple | list) and len(mask) == length and not any(map(np.isscalar, mask))
    )


def _flags(mask: Any) -> Iterator[np.ndarray]:
    if isinstance(mask, tuple | list) and _is_nested(mask, len(mask)):
        for part in mask:
            yield from _flags(part)
    else:
        flags = as_array(mask).ravel()
        if flags.dtype != bool and not (flags >= 0).all():  # logits such as -inf, or NaN
            raise SettingError(
                f"the action mask must hold 1 for allowed and 0 for forbidden, and is {flags[:8]}"
            )
        yield flags.astype(bool, copy=False)
