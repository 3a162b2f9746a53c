"""The collector for batched games, whose agents all move at once."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from tensordict import TensorDict

from ppo_lightning.acting import Acting
from ppo_lightning.games.batched import BatchedGames
from ppo_lightning.games.collector import MultiAgentCollector
from ppo_lightning.games.league import League
from ppo_lightning.games.opposed import Opposed
from ppo_lightning.games.scores import Outcome
from ppo_lightning.rollouts.episodes import EpisodeTotals


class BatchedGameCollector(MultiAgentCollector):
    """It reads the games' outcomes back once the rollout has ended."""

    def __init__(
        self,
        envs: BatchedGames,
        agent: Acting,
        steps: int,
        league: League | None,
        greedy: bool = False,
        signals: Sequence[str] = (),
    ) -> None:
        super().__init__(envs, agent, steps, league, greedy, signals)
        # Snapshots stay those of the bare games: a trial could not repeat opponents that change.
        if league is not None:
            self.envs = Opposed(envs, self.matchmaking, self.state.device)
        #: Each seat's result in its game, whoever plays it.
        self.results = EpisodeTotals()
        self.ended_at = torch.arange(steps, device=self.state.device).expand(self.num_envs, -1)

    def restart(self, seed: int) -> None:
        super().restart(seed)
        self.results.restart()

    def _announced(self, steps: int) -> AbstractContextManager[None]:
        self.matchmaking.before_rollout()  # first, so that a copy has no plan for this rollout
        return super()._announced(steps)

    @contextmanager
    def stepping(self) -> Iterator[Callable[[Any], Any]]:
        with super().stepping() as take_step:
            if isinstance(self.envs, Opposed):
                self.envs.before_rollout(self.steps, take_step)
                take_step = self.envs.step
            yield take_step

    def finish(self, steps: dict[str, Any]) -> TensorDict:
        seats = steps.pop("seats")
        batch = super().finish(steps)
        self._check({"reward": seats["reward"]})  # an opponent's too, which decides who has won
        self.results.add(seats)
        self.outcomes = self._outcomes(seats)
        return batch

    def _outcomes(self, seats: dict[str, Any]) -> list[Outcome]:
        move, game = seats["done"][:: self.size].T.nonzero(as_tuple=True)
        players = seats.get("player", torch.zeros_like(seats["episode_length"]))
        of_games = (
            values.unflatten(0, (self.games, -1))[game, :, move].tolist()
            for values in (players, seats["episode_return"], seats["episode_length"])
        )
        return [
            Outcome.of(at, number, who, {s: total for s, total in enumerate(totals) if moves[s]})
            for at, number, who, totals, moves in zip(
                move.tolist(), game.tolist(), *of_games, strict=True
            )
        ]

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict() | {"results": self.results.state_dict()}
        if isinstance(self.envs, Opposed):
            state["opponents_begin"] = self.envs.is_init.cpu()
        return state

    def continue_games(self, state: OrderedDict[str, Any]) -> None:
        super().continue_games(state)
        self.results.load_state_dict(state["results"])
        if isinstance(self.envs, Opposed):
            self.envs.is_init = state["opponents_begin"].to(self.state.device)
