"""The collector for games in which agents move at different times."""

from collections import OrderedDict
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ppo_lightning.acting import Acting
from ppo_lightning.batch import unpack
from ppo_lightning.games.league import League
from ppo_lightning.games.scores import Episode, Outcome
from ppo_lightning.games.seating import Seating
from ppo_lightning.games.tables import MOVING, RESULT, TURN, UNPLAYED
from ppo_lightning.games.tape import Tape
from ppo_lightning.rollouts.checks import require_choices
from ppo_lightning.rollouts.collector import ArrayCollector
from ppo_lightning.rollouts.environments import CannotSnapshot, Ending, Environments, PartlyRestored
from ppo_lightning.rollouts.infos import require_one_number
from ppo_lightning.spaces import MASK, Arrays
from ppo_lightning.spaces.teams import seats
from ppo_lightning.spaces.tensors import bare, each


class GameCollector(ArrayCollector):
    """Each game goes on until one of its rows is full, and is to move again.

    A move whose outcome is still open then begins its row in the next rollout, as ``carried``. It
    keeps the distribution that drew it, so its ratio corrects for the update in between.
    """

    envs: Environments

    def __init__(
        self,
        envs: Environments,
        agent: Acting,
        steps: int,
        league: League | None,
        greedy: bool = False,
        signals: Sequence[str] = (),
    ) -> None:
        super().__init__(envs, agent, steps, greedy, signals)
        self.size = len(seats(envs.spaces))
        self.seating = Seating(league, self.num_envs // self.size, self.size)
        #: Enough for each row to fill, where agents move one at a time and sit half the games out.
        self.most_moves = 2 * steps * self.size
        #: An agent may draw noise for all rows and so many moves at once.
        self.announced_moves = 2 * steps * min(self.size, 8)
        #: What ended in the latest rollout: whole games, and the learner's episodes.
        self.outcomes: list[Outcome] = []
        self.episodes: list[Episode] = []

    def restart(self, seed: int) -> None:
        super().restart(seed)
        self.seating.restart(seed)
        #: Each row's open move, with the memory from before it.
        self.waiting: TensorDict | None = None
        self.before = self.state

    def _announced(self, steps: int) -> AbstractContextManager[None]:
        if self.seating.league is not None:  # first, so that a copy has no plan for this rollout
            self.seating.league.before_rollout()
        return nullcontext()

    def _moves(self) -> Generator[int, None, None]:
        for first in range(0, self.most_moves, self.announced_moves):
            with super()._announced(self.announced_moves):
                yield from range(first, min(first + self.announced_moves, self.most_moves))

    def rollout(self) -> TensorDict:
        envs, tape = self.envs, Tape(self.envs, self.steps, self.totals.signals)
        self.outcomes, self.episodes = [], []
        self._reopen(tape)
        turn = self._turn()
        with closing(self._moves()) as moves, self.snapshots.stepping(self.steps) as take_step:
            for move in moves:
                learner = self.seating.players == 0
                full = (turn & learner & (tape.count == self.steps)).reshape(-1, self.size).any(1)
                moving = turn & ~full.repeat(self.size)
                if not moving.any():
                    break
                self._require_playable(moving, move)
                actions, record = self._act(moving, moving & learner)
                tape.open(
                    moving & learner, record, envs.observation, envs.mask, self.is_init.numpy()
                )
                self.is_init = self.is_init & torch.from_numpy(~moving)
                self._note(tape, take_step(actions), move)
                turn = self._turn()
                tape.close(turn)
        return self._batch(tape)

    def _turn(self) -> np.ndarray:
        return np.array([TURN in info for info in self.envs.info])

    def _act(self, moving: np.ndarray, learning: np.ndarray) -> tuple[Arrays, TensorDict]:
        """The agent acts in every row, so that shapes stay fixed; only a mover's memory moves."""
        envs, device = self.envs, self.state.device
        observation = {name: torch.tensor(v, device=device) for name, v in envs.observation.items()}
        mask = None if envs.mask is None else torch.tensor(envs.mask, device=device)
        is_init, moves = self.is_init.to(device), torch.tensor(learning, device=device)
        state = torch.where(is_init[:, None], self.agent.initial_state(self.num_envs), self.state)
        actions, record, after = self.agent.act(observation, mask, state, self.sampling)
        self.before = torch.where(moves[:, None], state, self.before)
        self.state = torch.where(moves[:, None], after, self.state)
        self.seating.act(moving, is_init, observation, mask, actions, self.generator, self.greedy)
        sent = {e.name: actions[e.name].cpu().numpy().astype(e.dtype) for e in envs.spaces.action}
        return sent | {MOVING: moving}, TensorDict(record, [self.num_envs])

    def _note(self, tape: Tape, endings: list[Ending], move: int) -> None:
        tape.credit()
        learner = self.seating.players == 0
        for row, info in enumerate(self.envs.info):
            if UNPLAYED in info and learner[row]:
                self.episodes.append(Episode(move, row, info[UNPLAYED], has_steps=False))
            for name in self.totals.signals:
                if name in info:
                    require_one_number(name, np.shape(info[name]))
                    self.totals.unreported.discard(name)
                    if tape.is_open[row]:
                        tape.info[name][row, tape.count[row] - 1] = info[name].item()
            if RESULT in info:
                self.outcomes.append(self.seating.conclude(row // self.size, info[RESULT], move))
        for ending in endings:
            if learner[ending.env] and ending.score is not None:
                self.episodes.append(Episode(move, ending.env, ending.score[0]))
            tape.end(ending, move)
            self.is_init[ending.env] = True

    def _require_playable(self, moving: np.ndarray, move: int) -> None:
        if self.envs.mask is not None:
            require_choices(
                self.envs.spaces, self.envs.mask | ~moving[:, None], self.steps_taken + move
            )

    def _reopen(self, tape: Tape) -> None:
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
        tape.open(rows, fresh.update(drawn), arrays, allowed, self.waiting["is_init"].numpy())
        tape.arrays["carried"][:, 0] = rows

    def _batch(self, tape: Tape) -> TensorDict:
        tape.cut()
        device, records = self.state.device, tape.gather_records()
        drawn = [key for key in records.keys(True, True) if not _is_value(key)]
        arrays = dict(tape.arrays)
        score = np.stack([arrays.pop("episode_return"), arrays.pop("episode_length")], -1)
        steps = arrays | {
            "observation": bare(tape.observation),
            "next_observation": bare(tape.following),
            "game_over": arrays["done"] & ~arrays["cut"],
            "score": score,
            "info": {k: v for k, v in tape.info.items() if k not in self.totals.unreported},
        }
        batch = self.finish(each(torch.from_numpy, steps) | dict(records.items()))
        self.ended_at, self.waiting = torch.from_numpy(tape.ended_at).to(device), None
        if tape.is_open.any():
            latest = torch.from_numpy(np.maximum(tape.count - 1, 0)).to(device)
            rows = torch.arange(self.num_envs, device=device)
            kept = batch.select("observation", "is_init", MASK, *drawn, strict=False)
            self.waiting = kept[rows, latest].cpu().set("valid", torch.from_numpy(tape.is_open))
        return batch

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict()
        state["seating"], state["before"] = self.seating.state_dict(), self.before.cpu()
        state["waiting"] = None if self.waiting is None else self.waiting.to_dict()
        return state

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        if "seating" in state_dict and not self.seating.fits(state_dict["seating"]):
            raise CannotSnapshot("their games were against other opponents")
        try:
            super().load_state_dict(state_dict)
        except PartlyRestored:
            self._load_own(state_dict)
            raise
        self._load_own(state_dict)

    def _load_own(self, state: OrderedDict[str, Any]) -> None:
        self.seating.load_state_dict(state["seating"], self.state.device)
        self.before = state["before"].to(self.state.device)
        self.waiting = state["waiting"] and TensorDict(state["waiting"], [self.num_envs])


def _is_value(key: str | tuple[str, ...]) -> bool:
    return (key if isinstance(key, str) else key[-1]) == "old_value"
