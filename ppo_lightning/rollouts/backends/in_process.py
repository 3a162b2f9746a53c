"""Gymnasium environments stepped one after another in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppo_lightning.errors import SettingError, SimulatorError
from ppo_lightning.rollouts import making, video
from ppo_lightning.rollouts.environments import (
    Ending,
    Environments,
    failure,
    no_attribute,
    one_each,
    require_another,
)
from ppo_lightning.rollouts.making import EnvMaker, Scorekeeper, find_wrapper, first_step
from ppo_lightning.rollouts.migrations import Counted
from ppo_lightning.rollouts.snapshots import loading, pickling
from ppo_lightning.rollouts.snapshots.parts import Parts
from ppo_lightning.spaces import Arrays, SetEntry, Spaces, reading


class Copies(Environments):
    """Copies of a simulator that are made and kept in this process, each with ``rows_each``."""

    def __init__(
        self,
        make: EnvMaker,
        spaces: Spaces,
        copies: int,
        info_keys: Sequence[str],
        first: int,
        rows_each: int = 1,
    ) -> None:
        super().__init__(spaces, copies * rows_each, info_keys)
        self.first = first  # a worker's environments are numbered after the earlier workers'
        self.envs: list[Any] = []
        try:
            self.envs.extend(make(first + number) for number in range(copies))
            if len({id(env.unwrapped) for env in self.envs}) < copies:
                raise SettingError(
                    f"{make.name} gave the same environment twice; make a new one in each call"
                )
        except BaseException:
            self.close()
            raise
        self.parts = Parts(self.envs, [make.env_id, *make.wrappers], make)

    def require_evaluable(self, make: EnvMaker) -> None:
        require_another(make, lambda env: any(env.unwrapped is own.unwrapped for own in self.envs))

    def close(self) -> None:
        for env in self.envs:
            env.close()


class InProcess(Copies):
    """Gymnasium's ``SyncVectorEnv`` spends longer on ``info`` than CartPole does on physics."""

    def __init__(
        self,
        make: EnvMaker,
        spaces: Spaces,
        num_envs: int,
        info_keys: Sequence[str] = (),
        first: int = 0,
    ) -> None:
        super().__init__(make, spaces, num_envs, info_keys, first)
        self.targets = [(reading.reader(e), self.observation[e.name]) for e in spaces.observation]
        # One unnested array of the declared type is common enough to skip the general case.
        entry = spaces.observation[0]
        simple = not entry.path and entry.origin is None and self.mask is None and not spaces.sets
        self.plain_dtype = entry.dtype if simple else None
        # Writing into a row's own view takes half as long as indexing for it.
        self.plain_rows = [self.targets[0][1][index, ...] for index in range(num_envs)]

    @classmethod
    def read_spaces(cls, make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
        if make.num_envs > 1:
            return making.read_spaces(make, drop, use_masks)
        make.spare.append(make())  # a lone simulator may be one that cannot be opened twice
        make.flaws.extend(making.flaws(make.spare[0]))
        return making.spaces_of(make.spare[0], drop, use_masks)

    @classmethod
    def open(
        cls, make: EnvMaker, spaces: Spaces, num_envs: int, info_keys: Sequence[str]
    ) -> "InProcess":
        return cls(make, spaces, num_envs, info_keys)

    @classmethod
    def filming(cls, make: EnvMaker, path: Path) -> EnvMaker:
        arguments = {**make.env_kwargs, "render_mode": "rgb_array"}
        wrappers = [*make.wrappers, video.record_first_episode(path)]
        return replace(make, env_kwargs=arguments, wrappers=wrappers)

    def reset(self, seed: int) -> None:
        for index, env in enumerate(self.envs):
            try:
                observation, info = first_step(env, seed + self.first + index)
                self._observe(index, observation, info)
                if self.first + index == 0:
                    self._warn_of_rounding(observation)
            except Exception as error:
                raise self._failure(index, "reset", error) from error

    def step(self, actions: Arrays) -> list[Ending]:
        endings, layout, plain_rows = [], self.spaces.action_layout, self.plain_rows
        ndarray, dtype, shape = np.ndarray, self.plain_dtype, plain_rows[0].shape
        rewards, info_keys = self.reward, self.info_keys
        rows = actions[layout] if isinstance(layout, str) else None
        index = 0
        try:
            for index, env in enumerate(self.envs):
                action = self.spaces.nest_action(actions, index) if rows is None else rows[index]
                observation, reward, terminated, truncated, info = env.step(action)
                if not isinstance(reward, float):
                    reward = reading.read_reward(reward)
                rewards[index] = reward
                if info_keys:
                    self.info[index] = {
                        key: reading.as_array(info[key]).copy() for key in info_keys if key in info
                    }
                if terminated or truncated:
                    endings.append(self._end_episode(index, observation, bool(terminated)))
                elif (
                    type(observation) is ndarray
                    and observation.dtype is dtype
                    and observation.shape == shape
                ):
                    plain_rows[index][...] = observation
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
        final = self.observation_in(index)
        keeper = find_wrapper(env, Scorekeeper)
        raw_return, game = (keeper.score, keeper.games) if keeper else (None, None)
        self._observe(index, *first_step(env, None))
        goes_on = keeper and keeper.games == game
        return Ending(
            self.first + index, terminated, final, None if goes_on else (raw_return, None)
        )

    def _observe(self, index: int, observation: Any, info: Mapping[str, Any]) -> None:
        for read, target in self.targets:
            target[index] = read(observation)
        if self.mask is not None or self.spaces.ragged_masks:
            env = self.envs[index]
            mask = self.spaces.given_mask(
                observation, info, lambda: env.get_wrapper_attr("action_masks")()
            )
            self.set_mask(index, mask)

    def _warn_of_rounding(self, observation: Any) -> None:
        for entry in self.spaces.observation:
            if isinstance(entry, SetEntry):
                entry.warn_of_rounding(entry.pick(observation))
            elif not reading.is_wide(entry):
                reading.warn_of_rounding(entry, reading.read_value(entry, entry.pick(observation)))

    def _failure(self, index: int, call: str, error: Exception) -> SimulatorError:
        failed = f"environment {self.first + index} failed in {call}"
        if "values to unpack (expected 5" in str(error):  # here, or in a wrapper
            return SimulatorError(
                f"{failed}: step must return (observation, reward, terminated, truncated, info). "
                "One written for the older Gym, with a single done, needs the shimmy package"
            )
        return failure(failed, error)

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
        return pickling.dump(self.envs, (self.observation, self.mask), self.parts)

    def restore(self, snapshot: Any) -> Counted | None:
        self.envs, (observation, mask, *counted) = loading.load(snapshot, self.envs, self.parts)
        for name, values in observation.items():
            self.observation[name][:] = values
        if self.mask is not None:
            self.mask[:] = mask
        return Counted(*counted) if counted else None
