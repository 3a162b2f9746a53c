"""Each agent's latest returns over all processes, and whether they add up to a constant."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np

from ppo_lightning.batch import WINDOW

#: The share of the returns' size that is put down to rounding.
ROUNDING = 1e-5


class Episode(NamedTuple):
    """One that the learner's agent has finished."""

    move: int  #: of the rollout
    row: int
    total: float


class Outcome(NamedTuple):
    """Of a whole game."""

    move: int
    game: int  #: which of the process's copies
    returns: list[float]  #: each agent's
    opponent: int  #: its number in the league; 0 is the learner itself
    means: tuple[float, float]  #: of the learner's agents' returns, and of the others'

    @classmethod
    def of(cls, move: int, game: int, players: list[int], returns: Mapping[int, float]) -> Self:
        """``players`` has who played each seat, and ``returns`` the seats that took part."""
        own = [total for seat, total in returns.items() if not players[seat]]
        others = [total for seat, total in returns.items() if players[seat]]
        each = [returns.get(seat, 0.0) for seat in range(len(players))]
        return cls(move, game, each, max(players), (fmean(own or [0]), fmean(others or [0])))


def window(agents: int) -> int:
    """At least ``WINDOW`` episodes, in whole games, so that no agent is left out of a mean."""
    return math.ceil(WINDOW / agents) * agents


class Scores:
    """``names`` has each agent's prefix in the metrics. Agents that share one are a team."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.sizes = names, Counter(names)
        self.returns = {name: deque[float](maxlen=window(n)) for name, n in self.sizes.items()}
        #: The latest games' returns, until their sums differ. Then it is None for good.
        self.games: list[list[float]] | None = []

    @property
    def sum_is_constant(self) -> bool:
        return bool(self.games)

    def add_episodes(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self.returns[self.names[episode.row % len(self.names)]].append(episode.total)

    def add_games(self, returns: list[list[float]]) -> None:
        if self.games is None or not returns:
            return
        games = np.array(self.games + returns)
        is_constant = _has_constant_sum(games) or _has_constant_sum(self._by_side(games))
        self.games = games[-WINDOW:].tolist() if is_constant else None

    def _by_side(self, games: np.ndarray) -> np.ndarray:
        """Each side counts once, whatever its size. Agents that are always paid alike are one."""
        if len(self.sizes) > 1:
            sizes = np.array(list(self.sizes.values()))
            games = np.add.reduceat(games, sizes.cumsum() - sizes, axis=1) / sizes
        return np.unique(games, axis=1)

    def metrics(self) -> dict[str, float]:
        return {
            f"{name}/return": fmean(values)
            for name, values in sorted(self.returns.items())
            if values
        }

    def state_dict(self) -> dict[str, Any]:
        returns = {name: list(values) for name, values in self.returns.items()}
        return {"returns": returns, "games": self.games}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "games" not in state:
            state = self._migrated(state["returns"])
        for name, values in self.returns.items():
            values.extend(state["returns"].get(name, ()))
        self.games = state["games"]
        if self.games and len(self.games[0]) != len(self.names):
            self.games = []

    def _migrated(self, shares: Sequence[Mapping[str, list[float]]]) -> dict[str, Any]:
        """Earlier releases kept each process's own returns, from which the games are read."""
        for share in shares:
            count = min(len(share.get(name, ())) // size for name, size in self.sizes.items())
            if count:
                columns = [share[name][-count * size :] for name, size in self.sizes.items()]
                self.add_games(np.hstack([np.reshape(c, (count, -1)) for c in columns]).tolist())
        returns = {}
        for name in self.returns:
            turns = zip_longest(*(share.get(name, ()) for share in shares))
            returns[name] = [value for turn in turns for value in turn if value is not None]
        return {"returns": returns, "games": self.games}


def _has_constant_sum(games: np.ndarray) -> bool:
    return bool(np.ptp(games.sum(1)) <= ROUNDING * np.abs(games).sum(1).max())
