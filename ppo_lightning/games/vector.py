"""PettingZoo games stepped one after another, with a row for each of their agents."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ppo_lightning.errors import first_line, warn
from ppo_lightning.games import migrations
from ppo_lightning.games.making import is_turn_based
from ppo_lightning.games.turns import Parallel, Report, TurnBased
from ppo_lightning.rollouts.backends.in_process import Copies
from ppo_lightning.rollouts.environments import (
    Ending,
    failure,
    no_attribute,
    one_each,
)
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.rollouts.migrations import Counted
from ppo_lightning.rollouts.snapshots import loading, pickling
from ppo_lightning.spaces import Arrays, Spaces, reading
from ppo_lightning.spaces.teams import STATE, TEAM, Place, blank, seats, with_identity

#: Among the actions: the rows that move. A game in which none does stays as it is.
MOVING = "%moving"
#: In a row's info: it is to move next; and in a game's first row, each agent's return as it ends.
TURN, RESULT = "%turn", "%result"
#: In a row's info: the return of an episode that ended before the agent's first move.
UNPLAYED = "%unplayed"
#: In a row's info, with its first move's outcome: what it had been paid before that move.
EARLY = "%early"
#: The attributes that a snapshot holds beside the games themselves.
SAVED = ("games", "observation", "mask", "info", "movers", "playing", "results")


class MultiAgentVectorEnv(Copies):
    """A row's reward and info come on the step that brings its next turn, or its end."""

    def __init__(
        self,
        make: EnvMaker,
        spaces: Spaces,
        games: int,
        info_keys: Sequence[str] = (),
        first: int = 0,
    ) -> None:
        self.seats = list(seats(spaces).values())
        self.numbers = {name: number for number, name in enumerate(seats(spaces))}
        super().__init__(make, spaces, games, info_keys, first, rows_each=len(self.seats))
        for entry in spaces.observation:
            self.observation[entry.name][:] = blank(entry)
        kind = TurnBased if is_turn_based(self.envs[0], make.name) else Parallel
        self.games: list[Any] = [kind(env) for env in self.envs]
        self.readers = [
            [
                (e.within([STATE]), reading.reader(e), place.prefix + e.name)
                for e in place.spaces.observation
            ]
            for place, _ in self.seats
        ]
        self.has_state = bool(spaces.teams[0].spaces.critic_only)
        if len(spaces.teams) > 1:
            self.observation[TEAM][:] = [place.number for place, _ in self.seats] * games

    def reset(self, seed: int) -> None:
        self.info = [{} for _ in range(self.num_envs)]
        #: For each game: who is to move; the seats in play, each with an early reward that it has
        #: yet to be told of; and each seat's return in the game.
        self.movers: list[list[Any]] = [[] for _ in self.games]
        self.playing: list[dict[int, float]] = [{} for _ in self.games]
        self.results: list[dict[int, float]] = [{} for _ in self.games]
        for number in range(len(self.games)):
            try:
                self._begin(number, seed + self.first + number)
            except Exception as error:
                raise failure(f"game {self.first + number} failed in reset", error) from error

    def step(self, actions: Arrays) -> list[Ending]:
        size, endings = len(self.seats), []
        by_team = {place.number: place.own(actions) for place, _ in self.seats}
        self.reward[:] = 0
        for number, moves in enumerate(map(any, actions[MOVING].reshape(-1, size).tolist())):
            rows = slice(number * size, (number + 1) * size)
            self.info[rows] = [
                {TURN: True} if not moves and TURN in i else {} for i in self.info[rows]
            ]
            if not moves:
                continue
            try:
                chosen = {}
                for agent in self.movers[number]:
                    seat = self.numbers[str(agent)]
                    place = self.seats[seat][0]
                    chosen[agent] = place.spaces.nest_action(
                        by_team[place.number], rows.start + seat
                    )
                endings += self._take(number, self.games[number].step(chosen))
                if not self.movers[number]:
                    self.info[rows.start][RESULT], self.results[number] = self.results[number], {}
                    self._begin(number, None)
            except Exception as error:
                raise failure(f"game {self.first + number} failed in step", error) from error
        return endings

    def _begin(self, number: int, seed: int | None) -> None:
        self._take(number, self.games[number].reset(seed))
        if not self.movers[number]:
            raise ValueError("no agent is to move after reset; it must fill the game's agents")

    def _take(self, number: int, reports: Iterable[Report]) -> list[Ending]:
        self.movers[number], endings, state = [], [], None
        for report in reports:
            seat = self.numbers.get(str(report.agent))
            if seat is None:
                raise ValueError(f"'{report.agent}' is not among possible_agents; list it there")
            row, playing = number * len(self.seats) + seat, self.playing[number]
            self.results[number][seat] = self.results[number].get(seat, 0) + report.reward
            has_moved = seat in playing
            if has_moved:
                self._credit(row, report, playing.pop(seat))
            if report.observation is not None or not report.terminated:
                if self.has_state and state is None:
                    state = self._state(number, report)
                self._show(row, seat, report, state)
            if not report.done:
                playing[seat] = 0 if has_moved else report.reward
                self.movers[number].append(report.agent)
                self.info[row][TURN] = True
            elif has_moved:
                final = self.observation_in(row)
                endings.append(Ending(self.first * len(self.seats) + row, report.terminated, final))
            else:
                self.info[row][UNPLAYED] = report.reward
        return endings

    def _credit(self, row: int, report: Report, early: float) -> None:
        self.reward[row] = report.reward
        for key in self.info_keys:
            if key in report.info:
                self.info[row][key] = np.array(reading.as_array(report.info[key]))
        if early:
            self.info[row][EARLY] = early

    def _state(self, number: int, report: Report) -> Any:
        """None where a game cannot give it for an agent that is done. The row keeps its last."""
        try:
            return self.envs[number].state()
        except Exception as error:
            if not report.done:
                raise ValueError(
                    f"state() failed while '{report.agent}' was in play ({first_line(error)}); "
                    "mend it, or leave out use_state"
                ) from error
            if not report.terminated:
                warn(
                    "The game gives no state() at its time limit, so an episode is bootstrapped "
                    "from the state one step earlier."
                )
            return None

    def _show(self, row: int, seat: int, report: Report, state: Any) -> None:
        place, index = self.seats[seat]
        observation = with_identity(report.observation, index, state)
        for of_state, read, name in self.readers[seat]:
            if state is not None or not of_state:
                self.observation[name][row] = read(observation)
        if place.spaces.ragged_masks:
            self._show_choices(row, place, observation, report)
        elif self.mask is not None and place.spaces.mask_source and not report.done:
            mask = place.spaces.given_mask(observation, report.info)
            self.mask[row, place.flags] = place.spaces.flatten_mask(mask)

    def _show_choices(self, row: int, place: Place, observation: Any, report: Report) -> None:
        """A row that is done still acts, and its last mask would not fit its last items."""
        spaces, cells = place.spaces, place.spaces.all_allowed(1)[0]
        if not report.done:
            seen = {e.name: self.observation[place.prefix + e.name][row] for e in spaces.sets}
            cells = spaces.mask_cells(spaces.given_mask(observation, report.info), seen)
        if self.mask is not None:
            self.mask[row, place.flags] = cells

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        found = (getattr(_owner(env, name), name) for env in self.envs)
        return [value(*args, **kwargs) if callable(value) else value for value in found]

    def set_attr(self, name: str, values: Any) -> None:
        for env, value in zip(self.envs, one_each(values, len(self.envs)), strict=True):
            setattr(_owner(env, name), name, value)

    def snapshot(self) -> dict[str, Any]:
        return pickling.dump(self.envs, tuple(getattr(self, name) for name in SAVED), self.parts)

    def restore(self, snapshot: Any) -> Counted | None:
        self.envs, saved = loading.load(snapshot, self.envs, self.parts)
        vars(self).update(zip(SAVED, saved, strict=True))
        return migrations.taken_out(self.playing, len(self.seats))


def _owner(game: Any, name: str) -> Any:
    """The game itself first, since a wrapper passes reads on, and keeps what is written."""
    for layer in (game.unwrapped, game):
        if hasattr(layer, name):
            return layer
    raise no_attribute(name)
