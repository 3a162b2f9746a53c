"""Gymnasium environments stepped one after another in this process."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_lightning.errors import SimulatorError, first_line
from ppo_lightning.rollouts import snapshots
from ppo_lightning.rollouts.environments import CannotSnapshot, Ending, Environments
from ppo_lightning.rollouts.making import EnvMaker, Scorekeeper, find_wrapper
from ppo_lightning.spaces import MASK, Arrays, Spaces


class InProcess(Environments):
    """Gymnasium's ``SyncVectorEnv`` spends longer on ``info`` than CartPole does on physics."""

    def __init__(
        self,
        make: EnvMaker,
        spaces: Spaces,
        num_envs: int,
        info_keys: Sequence[str] = (),
        first: int = 0,
    ) -> None:
        super().__init__(spaces, num_envs, info_keys)
        self.first = first  # a worker's environments are numbered after the earlier workers'
        self.envs = [make() for _ in range(num_envs)]
        self.returns = [0.0] * num_envs
        self.lengths = [0] * num_envs
        self.targets = [(entry, self.observation[entry.name]) for entry in spaces.observation]
        # One unnested vector and no mask is common enough to skip the general case.
        entry = spaces.observation[0]
        simple = not entry.path and self.mask is None
        self.only_target = self.observation[entry.name] if simple else None

    def reset(self, seed: int) -> None:
        for index, env in enumerate(self.envs):
            try:
                observation, info = env.reset(seed=seed + self.first + index)
                for entry in self.spaces.observation:
                    # Copying into the arrays would broadcast a wrong shape without a word.
                    if np.size(value := entry.pick(observation)) != entry.size:
                        raise ValueError(f"shape {list(np.shape(value))} does not fit ({entry})")
                self._observe(index, observation, info)
            except Exception as error:
                raise self._failure(index, "reset", error) from error
        self.returns = [0.0] * self.num_envs
        self.lengths = [0] * self.num_envs

    def step(self, actions: Arrays) -> list[Ending]:
        endings, layout, target = [], self.spaces.action_layout, self.only_target
        rewards, returns, lengths = self.reward, self.returns, self.lengths
        rows = actions[layout] if isinstance(layout, str) else None
        index = 0
        try:
            for index, env in enumerate(self.envs):
                action = self.spaces.nest_action(actions, index) if rows is None else rows[index]
                observation, reward, terminated, truncated, info = env.step(action)
                rewards[index] = reward = float(reward)
                returns[index] += reward
                lengths[index] += 1
                if self.info_keys:
                    self.info[index] = {
                        key: np.array(info[key]) for key in self.info_keys if key in info
                    }
                if terminated or truncated:
                    endings.append(self._end_episode(index, observation, bool(terminated)))
                elif target is not None:
                    target[index] = observation
                else:
                    self._observe(index, observation, info)
        except Exception as error:
            raise self._failure(index, "step", error) from error
        return endings

    def _end_episode(self, index: int, observation: Any, terminated: bool) -> Ending:
        env, final = self.envs[index], {}
        for entry, target in self.targets:
            target[index] = entry.pick(observation)
            final[entry.name] = np.array(target[index])
        keeper = find_wrapper(env, Scorekeeper)
        raw_return, game = (keeper.score, keeper.games) if keeper else (self.returns[index], None)
        self._observe(index, *env.reset())
        if keeper and keeper.games == game:
            return Ending(self.first + index, terminated, final, None)
        score = (raw_return, self.lengths[index])
        self.returns[index], self.lengths[index] = 0.0, 0
        return Ending(self.first + index, terminated, final, score)

    def _observe(self, index: int, observation: Any, info: dict[str, Any]) -> None:
        for entry, target in self.targets:
            target[index] = entry.pick(observation)
        if self.mask is not None:
            if self.spaces.mask_source == "method":
                mask = self.envs[index].get_wrapper_attr("action_masks")()
            else:
                mask = (info if self.spaces.mask_source == "info" else observation)[MASK]
            self.mask[index] = self.spaces.flatten_mask(mask)

    def _failure(self, index: int, call: str, error: Exception) -> SimulatorError:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return SimulatorError(
            f"environment {self.first + index} failed in {call}: {first_line(error)} "
            f"({Path(frame.filename).name}, line {frame.lineno})"
        )

    def snapshot(self) -> bytes:
        own = (self.observation, self.mask, self.returns, self.lengths)
        return snapshots.dump(self.envs, own)

    def restore(self, snapshot: Any) -> None:
        if not isinstance(snapshot, bytes):
            raise CannotSnapshot("the checkpoint was saved by another back end")
        self.envs, (observation, mask, self.returns, self.lengths) = snapshots.load(
            snapshot, self.envs
        )
        for name, values in observation.items():
            self.observation[name][:] = values
        if self.mask is not None:
            self.mask[:] = mask

    def close(self) -> None:
        for env in self.envs:
            env.close()
