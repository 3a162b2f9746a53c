"""Gymnasium environments stepped one after another in this process."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppo_lightning.errors import SettingError, SimulatorError
from ppo_lightning.rollouts import snapshots
from ppo_lightning.rollouts.environments import (
    CannotSnapshot,
    Ending,
    Environments,
    failure,
    no_attribute,
    no_mask,
    one_each,
)
from ppo_lightning.rollouts.making import EnvMaker, Scorekeeper, find_wrapper, first_step
from ppo_lightning.spaces import MASK, Arrays, Spaces, reading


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
        self.envs: list[Any] = []
        try:
            self.envs.extend(make(first + row) for row in range(num_envs))
            if len({id(env.unwrapped) for env in self.envs}) < num_envs:
                raise SettingError(
                    f"{make.name} gave the same environment twice; make a new one in each call"
                )
        except BaseException:
            self.close()
            raise
        self.parts = snapshots.Parts(self.envs, [make.env_id, *make.wrappers], make)
        self.returns = [0.0] * num_envs
        self.lengths = [0] * num_envs
        self.targets = [(reading.reader(e), self.observation[e.name]) for e in spaces.observation]
        # One unnested array of the declared type is common enough to skip the general case.
        entry = spaces.observation[0]
        simple = not entry.path and entry.origin is None and self.mask is None
        self.plain_dtype = entry.dtype if simple else None

    def reset(self, seed: int) -> None:
        for index, env in enumerate(self.envs):
            try:
                observation, info = first_step(env, seed + self.first + index)
                self._observe(index, observation, info)
                if self.first + index == 0:
                    self._warn_of_rounding(observation)
            except Exception as error:
                raise self._failure(index, "reset", error) from error
        self.returns = [0.0] * self.num_envs
        self.lengths = [0] * self.num_envs

    def step(self, actions: Arrays) -> list[Ending]:
        endings, layout, (_, target) = [], self.spaces.action_layout, self.targets[0]
        ndarray, dtype, shape = np.ndarray, self.plain_dtype, target.shape[1:]
        rewards, returns, lengths = self.reward, self.returns, self.lengths
        rows = actions[layout] if isinstance(layout, str) else None
        index = 0
        try:
            for index, env in enumerate(self.envs):
                action = self.spaces.nest_action(actions, index) if rows is None else rows[index]
                observation, reward, terminated, truncated, info = env.step(action)
                if type(reward) is not float:
                    reward = reading.read_reward(reward)
                rewards[index] = reward
                returns[index] += reward
                lengths[index] += 1
                if self.info_keys:
                    self.info[index] = {
                        key: reading.as_array(info[key]).copy()
                        for key in self.info_keys
                        if key in info
                    }
                if terminated or truncated:
                    endings.append(self._end_episode(index, observation, bool(terminated)))
                elif (
                    type(observation) is ndarray
                    and observation.dtype is dtype
                    and observation.shape == shape
                ):
                    target[index] = observation
                else:
                    self._observe(index, observation, info)
        except Exception as error:
            raise self._failure(index, "step", error) from error
        return endings

    def _end_episode(self, index: int, observation: Any, terminated: bool) -> Ending:
        env = self.envs[index]
        if observation is not None or not terminated:  # nothing is learned from a terminal one
            for read, target in self.targets:
                target[index] = read(observation)
        final = {name: np.array(values[index]) for name, values in self.observation.items()}
        keeper = find_wrapper(env, Scorekeeper)
        raw_return, game = (keeper.score, keeper.games) if keeper else (self.returns[index], None)
        self._observe(index, *first_step(env, None))
        if keeper and keeper.games == game:
            return Ending(self.first + index, terminated, final, None)
        score = (raw_return, self.lengths[index])
        self.returns[index], self.lengths[index] = 0.0, 0
        return Ending(self.first + index, terminated, final, score)

    def _observe(self, index: int, observation: Any, info: Mapping[str, Any]) -> None:
        for read, target in self.targets:
            target[index] = read(observation)
        if self.mask is not None:
            if self.spaces.mask_source == "method":
                mask = self.envs[index].get_wrapper_attr("action_masks")()
            elif self.spaces.mask_source == "info" and MASK not in info:
                raise no_mask()
            else:
                mask = (info if self.spaces.mask_source == "info" else observation)[MASK]
            self.mask[index] = self.spaces.flatten_mask(mask)

    def _warn_of_rounding(self, observation: Any) -> None:
        for entry in self.spaces.observation:
            if not reading.is_wide(entry):
                reading.warn_of_rounding(entry, reading.read_value(entry, entry.pick(observation)))

    def _failure(self, index: int, call: str, error: Exception) -> SimulatorError:
        failed = f"environment {self.first + index} failed in {call}"
        if "values to unpack (expected 5" in str(error):  # here, or in a wrapper
            return SimulatorError(
                f"{failed}: step must return (observation, reward, terminated, truncated, info). "
                "One written for the older Gym, with a single done, needs the shimmy package"
            )
        return failure(failed, error)

    def holds(self, env: Any) -> bool:
        return any(env.unwrapped is own.unwrapped for own in self.envs)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        self._require_attribute(name)
        results = []
        for index, env in enumerate(self.envs):
            try:
                found = env.get_wrapper_attr(name)
                results.append(found(*args, **kwargs) if callable(found) else found)
            except Exception as error:
                raise self._failure(index, name, error) from error
        return results

    def set_attr(self, name: str, values: Any) -> None:
        self._require_attribute(name)  # or Gymnasium would add it to the outermost wrapper
        for env, value in zip(self.envs, one_each(values, self.num_envs), strict=True):
            env.set_wrapper_attr(name, value)

    def _require_attribute(self, name: str) -> None:
        if not all(env.has_wrapper_attr(name) for env in self.envs):
            raise no_attribute(name)

    def snapshot(self) -> dict[str, Any]:
        own = (self.observation, self.mask, self.returns, self.lengths)
        return snapshots.dump(self.envs, own, self.parts)

    def restore(self, snapshot: Any) -> None:
        if not isinstance(snapshot, bytes | dict):
            raise CannotSnapshot("the checkpoint was saved by another back end")
        self.envs, (observation, mask, self.returns, self.lengths) = snapshots.load(
            snapshot, self.envs, self.parts
        )
        for name, values in observation.items():
            self.observation[name][:] = values
        if self.mask is not None:
            self.mask[:] = mask

    def close(self) -> None:
        for env in self.envs:
            env.close()
