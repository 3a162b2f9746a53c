"""EnvPool's C++ simulators behind the common interface."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from ppo_lightning.errors import SettingError, first_line, missing_extra
from ppo_lightning.rollouts.environments import Ending, Environments
from ppo_lightning.rollouts.making import EnvMaker, with_origins
from ppo_lightning.runtime.capacity import usable_cores
from ppo_lightning.spaces import Arrays, Spaces


def _make_pool(make: EnvMaker, **settings: Any) -> Any:
    try:
        import envpool
    except ImportError as error:
        raise missing_extra("envpool", "backend=envpool") from error
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # about EnvPool's own bounds
            pool = envpool.make(make.name, env_type="gymnasium", **settings, **make.env_kwargs)
            _ = pool.observation_space, pool.action_space
    except Exception as error:
        raise SettingError(
            f"EnvPool cannot make '{make.name}' ({first_line(error)}); check env_kwargs, and that "
            "envpool.list_all_envs() has the id"
        ) from error
    return pool


class EnvPool(Environments):
    def __init__(
        self, make: EnvMaker, spaces: Spaces, num_envs: int, info_keys: Sequence[str] = ()
    ) -> None:
        super().__init__(spaces, num_envs, info_keys)
        self.make = make
        self.threads = min(make.num_workers or usable_cores(), num_envs)
        self.pool: Any = None

    @classmethod
    def read_spaces(cls, make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
        with closing(_make_pool(make, num_envs=1)) as pool:
            spaces = Spaces.from_gymnasium(pool.observation_space, pool.action_space, drop=drop)
            return with_origins(spaces, lambda _: pool.reset()[0], batched=True)

    @classmethod
    def open(
        cls, make: EnvMaker, spaces: Spaces, num_envs: int, info_keys: Sequence[str]
    ) -> "EnvPool":
        return cls(make, spaces, num_envs, info_keys)

    def reset(self, seed: int) -> None:
        self.close()  # EnvPool takes its seed only when it is made
        self.pool = _make_pool(
            self.make, num_envs=self.num_envs, num_threads=self.threads, seed=seed
        )
        self._observe(self.pool.reset()[0], slice(None))
        self.atari_score = np.zeros(self.num_envs)

    def step(self, actions: Arrays) -> list[Ending]:
        (action,) = actions.values()
        observation, self.reward[:], terminated, truncated, info = self.pool.step(action)
        self._observe(observation, slice(None))
        # Atari reports its unclipped reward, and whether the game and not just a life has ended.
        atari = "lives" in info
        if atari:
            self.atari_score += info["reward"]
        if self.info_keys:
            for env in range(self.num_envs):
                self.info[env] = {key: info[key][env] for key in self.info_keys if key in info}

        endings, ended = [], np.flatnonzero(terminated | truncated).astype(np.int32)
        for env in ended.tolist():
            final = {name: np.array(values[env]) for name, values in self.observation.items()}
            ending = Ending(env, bool(terminated[env]), final)
            if atari and (info["terminated"][env] or truncated[env]):
                ending = ending._replace(score=(float(self.atari_score[env]), None))
                self.atari_score[env] = 0
            elif atari:
                ending = ending._replace(score=None)
            endings.append(ending)
        if endings:
            # The step after an end only resets. Taking it now keeps it out of the batch.
            observation, *_, info = self.pool.step(action[ended], ended)
            self._observe(observation, info["env_id"])
        return endings

    def _observe(self, observation: Any, rows: Any) -> None:
        for entry in self.spaces.observation:
            value = entry.pick(observation)
            self.observation[entry.name][rows] = (
                value if entry.origin is None else value - entry.origin
            )

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()
            self.pool = None
