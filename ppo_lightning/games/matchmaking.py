"""Which rows the learner plays, and what the opponents do in the others."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.games.fixed import RandomPlayer
from ppo_lightning.games.league import League
from ppo_lightning.spaces.tensors import Tensors, choose


class Matchmaking:
    """With no league, the learner plays every row. It reads nothing back from a device.

    Args:
        sampling: What opponents draw their actions from.
        greedy: They take the likeliest instead, but for the random player.
    """

    def __init__(
        self, league: League | None, games: int, size: int, sampling: torch.Generator, greedy: bool
    ) -> None:
        self.league, self.games, self.size = league, games, size
        self.sampling, self.greedy = sampling, greedy
        #: What opponents are picked with.
        self.generator = torch.Generator()
        self.restart(0)

    def restart(self, seed: int) -> None:
        self.generator.manual_seed(seed)
        #: For each row, the number of who plays it; the learner's is 0.
        self.players = torch.zeros(self.games * self.size, dtype=torch.long)
        #: For each game, a count that tells which side the learner takes next.
        self.dealt = torch.arange(self.games)
        self.sides = torch.tensor(self.league.sides if self.league else range(self.size))
        #: The memories of the opponents that have one, for all rows.
        self.states: dict[int, Tensor] = {}

    def before_rollout(self) -> None:
        if self.league is not None:
            self.league.before_rollout()

    def to(self, device: torch.device) -> None:
        """Keep the rows' players where the games tell their endings."""
        self.players, self.dealt = self.players.to(device), self.dealt.to(device)
        self.sides = self.sides.to(device)

    def pick(self, count: int) -> Tensor:
        """Opponents for so many games."""
        assert self.league is not None
        return self.league.pick(count, self.generator)

    def deal(self, games: Tensor, opponents: Tensor) -> None:
        """In the games that are True, the learner takes its next side against ``opponents``."""
        assert self.league is not None
        is_own = self.sides == self.dealt[:, None] % (max(self.league.sides) + 1)
        players = torch.where(is_own, 0, opponents[:, None])
        self.players = torch.where(games[:, None], players, self.players.view_as(players)).flatten()
        self.dealt = self.dealt + games

    def deal_to(self, games: Sequence[int]) -> None:
        """As ``deal``, to the games of these numbers and with opponents picked for them."""
        if self.league is not None and games:
            numbers, none = torch.tensor(games), torch.zeros(self.games, dtype=torch.long)
            # One at a time, so that a seed's draws do not depend on which games end together.
            opponents = none.index_copy(0, numbers, torch.cat([self.pick(1) for _ in games]))
            self.deal(none.bool().index_fill_(0, numbers, True), opponents)

    def act(
        self,
        moving: Tensor | bool,
        is_init: Tensor,
        observation: Tensors,
        mask: Tensor | None,
        actions: Tensors,
    ) -> Tensors:
        """``actions``, with the opponents' own in those of their rows that are ``moving``."""
        if self.league is None:
            return actions
        players, actions = self.players * moving, dict(actions)
        for number, rows in self._rows_to_ask(players, is_init.device).items():
            for name, values in self._decide(number, rows, is_init, observation, mask).items():
                own = values.to(actions[name].dtype)
                if not players.is_cpu:
                    own = choose(players.to(rows.device) == number, own, actions[name])
                actions[name] = actions[name].index_copy(0, rows, own)
        return actions

    def _rows_to_ask(self, players: Tensor, device: torch.device) -> dict[int, Tensor]:
        """Each opponent's own. To find those on a device would wait for it, so there it is all."""
        assert self.league is not None
        if not players.is_cpu:
            every_row = torch.arange(len(players), device=device)
            return dict.fromkeys(range(1, len(self.league.players)), every_row)
        known = players.numpy()
        return {
            number: torch.from_numpy((known == number).nonzero()[0]).to(device)
            for number in sorted(set(known.tolist()) - {0})
        }

    def _decide(
        self, number: int, rows: Tensor, is_init: Tensor, observation: Tensors, mask: Tensor | None
    ) -> Tensors:
        assert self.league is not None
        player = self.league.players[number]
        fresh = player.initial_state(len(is_init)).to(is_init.device)
        held = self.states.get(number, fresh)
        state = choose(is_init, fresh, held)[rows] if held.numel() else held[: len(rows)]
        seen = {name: values[rows] for name, values in observation.items()}
        drawing = None if self.greedy and not isinstance(player, RandomPlayer) else self.sampling
        action: Tensors
        action, _, after = player.act(seen, None if mask is None else mask[rows], state, drawing)
        if held.numel():
            self.states[number] = held.index_copy(0, rows, after)
        return action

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
            "players": self.players.cpu(),
            "dealt": self.dealt.cpu(),
            "states": {number: state.cpu() for number, state in self.states.items()},
            "opponents": self.opponent_names(),
        }

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        self.generator.set_state(state["generator"])
        self.players, self.dealt = state["players"].cpu(), state["dealt"].cpu()
        self.states = {number: held.to(device) for number, held in state["states"].items()}
        if self.league is not None:  # earlier releases kept the results here
            saved = zip(self.league.opponents, state.get("results", ()), strict=False)
            for opponent, results in saved:
                opponent.results.extend(results)
