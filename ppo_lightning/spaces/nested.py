"""An environment's two spaces, as flat lists of entries."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces as gym

from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import keys, masks
from ppo_lightning.spaces.entry import Entry, is_within, plain_bound, require_entries
from ppo_lightning.spaces.pick import Pick, PickEntry
from ppo_lightning.spaces.ragged import cells_of
from ppo_lightning.spaces.reading import as_array
from ppo_lightning.spaces.sets import LARGEST_CODE, SetEntry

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
    mask_axes: bool = False  #: an entry's mask may have an axis for each earlier choice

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
        acted = tuple(
            _pick_entry(names[path], path, space, observed)
            if isinstance(space, Pick)
            else _entry("action", names[path], path, space)
            for path, space in leaves.items()
        )
        if not observed or not acted:
            raise SettingError(
                "the agent needs at least one observation entry and one action entry; drop fewer, "
                "or give the environment spaces that are not empty"
            )
        return cls(observed, acted, _layout(action, names), mask_source)

    @cached_property
    def sets(self) -> tuple[SetEntry, ...]:
        """The observation's sequences and graphs."""
        return tuple(entry for entry in self.observation if isinstance(entry, SetEntry))

    @cached_property
    def ragged_masks(self) -> bool:
        """Whether a mask is a cell for each categorical action entry, as in ``masks.py``."""
        return self.mask_axes or any(isinstance(entry, PickEntry) for entry in self.action)

    def require_fixed_sizes(self, who: str, remedy: str) -> None:
        if self.sets or self.ragged_masks:
            what = f"({self.sets[0]})" if self.sets else "a mask with an axis for an earlier choice"
            raise SettingError(f"{who} cannot take {what}; {remedy}")

    def with_mask_like(self, mask: Any) -> "Spaces":
        """Ready for masks with axes for earlier choices, if this one has any."""
        given = self._mask_by_entry(mask) if isinstance(mask, Mapping | tuple | list) else None
        has_axes = any(masks.has_axes(entry, own) for entry, own in (given or {}).items())
        return replace(self, mask_axes=True) if has_axes else self

    def all_allowed(self, rows: int) -> np.ndarray:
        return np.full((rows, self.mask_size), masks.ALLOW_ALL if self.ragged_masks else True)

    @cached_property
    def mask_size(self) -> int:
        """A mask has one flag for each choice of each categorical action element, in order."""
        if self.ragged_masks:
            return sum(entry.categorical for entry in self.action)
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

    def mask_cells(self, mask: Any, observation: Mapping[str, Any]) -> np.ndarray:
        """A ragged mask's row, checked against the cells that are observed. None allows all."""
        given = self._mask_by_entry(mask)
        if given is None:
            raise SettingError(
                f"the action mask must nest as the action space does, as {self.action_layout}, "
                f"and is {mask!r:.60}; give each entry its own, or leave it out to allow all"
            )
        cells = []
        for entry, own in given.items():
            flags = None if own is None else _shaped_flags(entry, own)
            cells.append(masks.mask_cell(entry, flags, masks.choices_now(entry, observation)))
        return cells_of(cells)

    def _mask_by_entry(self, mask: Any) -> dict[Entry, Any] | None:
        """Each categorical entry's own part. None unless the mask nests as the actions do."""
        entries = [entry for entry in self.action if entry.categorical]
        if len(entries) == 1 and not isinstance(mask, Mapping | tuple):
            return {entries[0]: mask}
        found = _by_name(mask, self.action_layout)
        return None if found is None else {entry: found[entry.name] for entry in entries}

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """A mask that is flat already, or nested as the action space is, as one flat array."""
        flat = np.concatenate(list(self._mask_parts(mask, self.action_layout)))
        if flat.size != self.mask_size:
            raise SettingError(
                f"the action mask has {flat.size} flags, but the action space has "
                f"{self.mask_size} choices ({'; '.join(map(str, self.action))}); give one flag for "
                "each. One with an axis for an earlier choice needs it from the first reset on, "
                "and backend=sync or async"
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

    def empty_action_choices(self, flags: np.ndarray) -> np.ndarray:
        """For flat masks ``[N, mask_size]``: the rows that leave some element with no choice."""
        if self.ragged_masks:  # which were checked as they were read
            return np.zeros(0, np.int64)
        return np.flatnonzero(~np.logical_or.reduceat(flags, self._mask_starts, axis=1).all(1))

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
        return replace(self, observation=observation, mask_axes=self.mask_axes or trained.mask_axes)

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
        } | ({"mask_axes": True} if self.mask_axes else {})

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Spaces":
        return cls(
            tuple(map(_from_plain, plain["observation"])),
            tuple(map(_from_plain, plain["action"])),
            keys.map_keys(plain["action_layout"], keys.from_plain),
            plain["mask_source"],
            tuple(plain.get("critic_only", ())),
            tuple(
                Team(name, tuple(agents), cls.from_plain(spaces))
                for name, agents, spaces in plain.get("teams", ())
            ),
            plain.get("mask_axes", False),
        )


def _from_plain(plain: Mapping[str, Any]) -> Entry:
    if "of" in plain:
        return PickEntry(**vars(Entry.from_plain(plain)), of=plain["of"])
    return (SetEntry if "fields" in plain else Entry).from_plain(plain)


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
    elif isinstance(space, gym.Sequence | gym.Graph) and role == "observation":
        return _set_entry(name, path, space)
    else:
        droppable = role == "observation" and path
        remedy = f"leave it out with --data.drop=[{name}], or convert" if droppable else "convert"
        raise SettingError(
            f"the {role} entry '{name}' is a {type(space).__name__} space, which an agent cannot "
            f"use; {remedy} it with a wrapper (--data.wrappers)"
        )
    categorical = not isinstance(space, gym.Box)
    return Entry(name, path, categorical, np.array(low, space.dtype), np.array(high, space.dtype))


def _set_entry(name: str, path: tuple[Any, ...], space: gym.Sequence | gym.Graph) -> SetEntry:
    zero = np.zeros((), np.float32)
    own = SetEntry(name, path, False, zero, zero)
    try:
        if isinstance(space, gym.Graph):
            nodes, given = _fields(f"{name}/nodes", space.node_space), space.edge_space
            edges = () if given is None else _fields(f"{name}/edges", given)
            return replace(own, fields=nodes, edge_fields=edges)
        fields = _fields(name, space.feature_space)
    except SettingError as error:
        remedy = f", or leave it out with --data.drop=[{name}]" if path else ""
        raise SettingError(f"{error}{remedy}") from None
    # Items that do not nest read alike either way.
    return replace(own, fields=fields, stacked=space.stack or not fields[0].path)


def _fields(name: str, space: gym.Space[Any]) -> tuple[Entry, ...]:
    leaves = dict(_leaves(space))
    fields = tuple(
        _entry("item", f"{name}/{inner}" if path else name, path, leaves[path])
        for path, inner in _names(leaves, name).items()
    )
    codes = [np.abs([field.low, field.high]).max() for field in fields if field.categorical]
    if not fields or max(codes, default=0) > LARGEST_CODE:
        raise SettingError(
            f"an item of '{name}' needs at least one field, and no choice beyond {LARGEST_CODE:,}; "
            "convert it with a wrapper (--data.wrappers)"
        )
    return fields


def _pick_entry(
    name: str, path: tuple[Any, ...], space: Pick, observed: Sequence[Entry]
) -> PickEntry:
    sets = [
        entry.name for entry in observed if isinstance(entry, SetEntry) and not entry.within([MASK])
    ]
    named = [each for each in sets if space.of is None or each == str(space.of)]
    if len(named) != 1:
        raise SettingError(
            f"the action '{name}' is {space}, and the observation's Sequence and Graph entries "
            f"are {sets}; name one of them with Pick(of=...), and do not drop it"
        )
    zero = np.zeros((), np.int64)
    return PickEntry(name, path, True, zero, zero, of=named[0])


def _by_name(mask: Any, layout: Any) -> dict[str, Any] | None:
    if isinstance(layout, str):
        return {layout: mask}
    if isinstance(layout, dict) and isinstance(mask, Mapping | None):
        given = {str(key): part for key, part in (mask or {}).items()}
        if given.keys() - set(map(str, layout)):
            return None
        pairs = [(given.get(str(key)), inner) for key, inner in layout.items()]
    elif isinstance(layout, tuple) and (mask is None or _is_nested(mask, len(layout))):
        pairs = list(zip(mask or [None] * len(layout), layout, strict=True))
    else:
        return None
    found: dict[str, Any] = {}
    for pair in pairs:
        if (inner := _by_name(*pair)) is None:
            return None
        found |= inner
    return found


def _shaped_flags(entry: Entry, mask: Any) -> np.ndarray:
    by_element = entry.size > 1 and (isinstance(mask, tuple) or _is_uneven(mask))
    flags = np.concatenate(list(_flags(mask if by_element else as_array(mask))))
    return flags if by_element else flags.reshape(as_array(mask).shape)


def _is_uneven(mask: Any) -> bool:
    return isinstance(mask, list) and len({as_array(part).size for part in mask}) > 1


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
