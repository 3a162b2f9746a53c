"""The collector for games in which agents move at different times."""

from collections import OrderedDict
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ppo_lightning.batch import unpack
from ppo_lightning.games import migrations
from ppo_lightning.games.collector import MultiAgentCollector
from ppo_lightning.games.scores import Episode, Outcome
from ppo_lightning.games.turn_buffer import TurnBuffer
from ppo_lightning.games.vector import MOVING, RESULT, TURN, UNPLAYED
from ppo_lightning.rollouts.checks import require_choices
from ppo_lightning.rollouts.environments import Ending, Environments
from ppo_lightning.rollouts.recording import without_values
from ppo_lightning.spaces import MASK, Arrays
from ppo_lightning.spaces.ragged import from_numpy, with_ragged, without_ragged


class TurnCollector(MultiAgentCollector):
    """Each game goes on until one of its rows is full, and is to move again.

    A move whose outcome is still open then begins its row in the next rollout, as ``carried``. It
    keeps the distribution that drew it, so its ratio corrects for the update in between.
    """

    envs: Environments

    def restart(self, seed: int) -> None:
        super().restart(seed)
        #: Each row's open move, with the memory from before it.
        self.waiting: TensorDict | None = None
        self.before = self.state

    def _announced(self, steps: int) -> AbstractContextManager[None]:
        self.matchmaking.before_rollout()  # first, so that a copy has no plan for this rollout
        return nullcontext()

    def _moves(self) -> Generator[int, None, None]:
        # Enough for each row to fill, where agents move one at a time and sit half the games out.
        most = 2 * self.steps * self.size
        # An agent may draw noise for all rows and so many moves at once.
        announced = 2 * self.steps * min(self.size, 8)
        for first in range(0, most, announced):
            with super()._announced(announced):
                yield from range(first, min(first + announced, most))

    def rollout(self) -> TensorDict:
        envs, buffer = self.envs, TurnBuffer(self.envs, self.steps, self.totals.signals)
        self.outcomes, self.unplayed = [], []
        self._reopen(buffer)
        turn = self._turn()
        with closing(self._moves()) as moves, self.stepping() as take_step:
            for move in moves:
                learner = self.matchmaking.players.numpy() == 0
                full = (turn & learner & (buffer.count == self.steps)).reshape(-1, self.size).any(1)
                moving = turn & ~full.repeat(self.size)
                if not moving.any():
                    break
                self._require_playable(moving, move)
                actions, record = self._act(moving, moving & learner)
                buffer.open(
                    moving & learner, record, envs.observation, envs.mask, self.is_init.numpy()
                )
                self.is_init = self.is_init & torch.from_numpy(~moving)
                endings = take_step(actions)
                buffer.add(endings, move)
                self._conclude(endings, learner, move)
                turn = self._turn()
                buffer.close(turn)
        batch = self.finish(buffer.stacked())
        self.ended_at = torch.from_numpy(buffer.ended_at).to(self.state.device)
        self.waiting = self._open_moves(buffer, batch)
        return batch

    def _turn(self) -> np.ndarray:
        return np.array([TURN in info for info in self.envs.info])

    def _act(self, moving: np.ndarray, learning: np.ndarray) -> tuple[Arrays, TensorDict]:
        """The agent acts in every row, so that shapes stay fixed; only a mover's memory moves."""
        envs, device = self.envs, self.state.device
        observation = {
            name: from_numpy(v.copy()).to(device) for name, v in envs.observation.items()
        }
        mask = None if envs.mask is None else from_numpy(envs.mask.copy()).to(device)
        is_init, moves = self.is_init.to(device), torch.tensor(learning, device=device)
        state = torch.where(is_init[:, None], self.agent.initial_state(self.num_envs), self.state)
        actions, record, after = self.agent.act(observation, mask, state, self.sampling)
        self.before = torch.where(moves[:, None], state, self.before)
        self.state = torch.where(moves[:, None], after, self.state)
        actions = self.matchmaking.act(
            torch.from_numpy(moving), is_init, observation, mask, actions
        )
        sent = {e.name: actions[e.name].cpu().numpy().astype(e.dtype) for e in envs.spaces.action}
        return sent | {MOVING: moving}, TensorDict(record, [self.num_envs])

    def _conclude(self, endings: list[Ending], learner: np.ndarray, move: int) -> None:
        known = len(self.outcomes)
        self.is_init.numpy()[[ending.env for ending in endings]] = True
        for row, info in enumerate(self.envs.info):
            if UNPLAYED in info and learner[row]:
                self.unplayed.append(Episode(move, row, info[UNPLAYED]))
            if RESULT in info:
                game, players = row // self.size, self.matchmaking.players[row : row + self.size]
                self.outcomes.append(Outcome.of(move, game, players.tolist(), info[RESULT]))
        self.matchmaking.deal_to([outcome.game for outcome in self.outcomes[known:]])

    def _require_playable(self, moving: np.ndarray, move: int) -> None:
        if self.envs.mask is not None and not self.envs.spaces.ragged_masks:
            require_choices(
                self.envs.spaces, self.envs.mask | ~moving[:, None], self.steps_taken + move
            )

    def _reopen(self, buffer: TurnBuffer) -> None:
        """Its memory and its value are the new weights', as they will be when it is scored."""
        if self.waiting is None:
            return
        step, rows = self.waiting.to(self.state.device), self.waiting["valid"].numpy()
        observation, mask = unpack(step["observation"], "observation"), step.get(MASK, None)
        _, record, after = self.agent.act(observation, mask, self.before, None)
        self.state = torch.where(step["valid"][:, None], after, self.state)
        arrays = {name: values.cpu().numpy() for name, values in observation.items()}
        allowed = None if mask is None else mask.cpu().numpy()
        drawn = step.exclude("observation", "is_init", "valid", MASK)
        fresh = TensorDict(record, [self.num_envs])
        buffer.open(rows, fresh.update(drawn), arrays, allowed, self.waiting["is_init"].numpy())
        buffer.arrays["carried"][:, 0] = rows

    def _open_moves(self, buffer: TurnBuffer, batch: TensorDict) -> TensorDict | None:
        if not buffer.is_open.any():
            return None
        assert buffer.records is not None
        drawn = without_values(buffer.records).keys(True, True)
        kept = batch.select("observation", "is_init", MASK, *drawn, strict=False)
        latest = torch.from_numpy(np.maximum(buffer.count - 1, 0)).to(self.state.device)
        rows = torch.arange(self.num_envs, device=self.state.device)
        return kept[rows, latest].cpu().set("valid", torch.from_numpy(buffer.is_open))

    def state_dict(self) -> OrderedDict[str, Any]:
        waiting = None if self.waiting is None else without_ragged(self.waiting.to_dict())
        return super().state_dict() | {"before": self.before.cpu(), "waiting": waiting}

    def continue_games(self, state: OrderedDict[str, Any]) -> None:
        super().continue_games(state)
        self.before = state["before"].to(self.state.device)
        self.waiting = state["waiting"] and TensorDict(
            with_ragged(state["waiting"]), [self.num_envs]
        )
        if "seating" in state:
            learner = self.matchmaking.players.numpy() == 0
            self.totals.totals = migrations.of_the_learner(
                self.totals.totals, learner, self.waiting
            )
