"""Which rows the learner plays, and what the opponents do in the others."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.games.fixed import RandomPlayer
from ppo_lightning.games.league import League
from ppo_lightning.games.scores import Outcome


class Seating:
    """With no league, the learner plays every row."""

    def __init__(self, league: League | None, games: int, size: int) -> None:
        self.league, self.size = league, size
        self.generator = torch.Generator()
        #: For each row, the number of who plays it; the learner's is 0.
        self.players = np.zeros(games * size, np.int64)
        self.dealt = np.arange(games)
        #: The memories of the opponents that have one, for all rows.
        self.states: dict[int, Tensor] = {}

    def restart(self, seed: int) -> None:
        self.generator.manual_seed(seed)
        self.dealt, self.states = np.arange(len(self.dealt)), {}
        for game in range(len(self.dealt)):
            self.deal(game)

    def deal(self, game: int) -> None:
        if self.league is not None:
            sides = self.league.sides
            own = sides == self.dealt[game] % (sides.max() + 1)
            self.players.reshape(-1, self.size)[game] = np.where(
                own, 0, self.league.pick(self.generator)
            )
            self.dealt[game] += 1

    def conclude(self, game: int, returns: Mapping[int, float], move: int) -> Outcome:
        """``returns`` has those of the agents that took part. Then it deals anew."""
        players = self.players.reshape(-1, self.size)[game]
        own, others = (
            [value for seat, value in returns.items() if (players[seat] == 0) == is_own]
            for is_own in (True, False)
        )
        each = [returns.get(seat, 0.0) for seat in range(self.size)]
        outcome = Outcome(move, each, int(players.max()), (fmean(own or [0]), fmean(others or [0])))
        self.deal(game)
        return outcome

    def act(
        self,
        moving: np.ndarray,
        is_init: Tensor,
        observation: dict[str, Tensor],
        mask: Tensor | None,
        actions: dict[str, Tensor],
        generator: torch.Generator,
        greedy: bool,
    ) -> None:
        """Write the opponents' actions over the learner's."""
        for number in np.unique(self.players[moving & (self.players > 0)]).tolist():
            assert self.league is not None
            player = self.league.players[number]
            rows = torch.from_numpy((moving & (self.players == number)).nonzero()[0]).to(
                is_init.device
            )
            fresh = player.initial_state(len(moving)).to(is_init.device)
            held = self.states.setdefault(number, fresh.clone())
            state = torch.where(is_init[:, None], fresh, held)[rows]
            seen = {name: values[rows] for name, values in observation.items()}
            drawing = None if greedy and not isinstance(player, RandomPlayer) else generator
            decision = player.act(seen, None if mask is None else mask[rows], state, drawing)
            held[rows] = decision.state
            for name, values in decision.action.items():
                actions[name] = actions[name].index_copy(0, rows, values.to(actions[name].dtype))

    def opponent_names(self) -> list[str]:
        return [opponent.name for opponent in self.league.opponents] if self.league else []

    def fits(self, state: Mapping[str, Any]) -> bool:
        """Whether its games are against these opponents. Earlier releases tell only how many."""
        if "opponents" in state:
            return bool(state["opponents"] == self.opponent_names())
        return len(state["results"]) == len(self.opponent_names())

    def state_dict(self) -> dict[str, Any]:
        return {
            "generator": self.generator.get_state(),
            "players": torch.tensor(self.players),
            "dealt": torch.tensor(self.dealt),
            "states": {number: state.to("cpu", copy=True) for number, state in self.states.items()},
            "opponents": self.opponent_names(),
        }

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        self.generator.set_state(state["generator"])
        self.players, self.dealt = state["players"].numpy(), state["dealt"].numpy()
        self.states = {number: held.to(device) for number, held in state["states"].items()}
        if self.league is not None:  # earlier releases kept the results here
            saved = zip(self.league.opponents, state.get("results", ()), strict=False)
            for opponent, results in saved:
                opponent.results.extend(results)
