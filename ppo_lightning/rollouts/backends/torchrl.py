"""Any TorchRL environment, stepped as one batch."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import data
from torchrl.envs import SerialEnv

from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts import infos
from ppo_lightning.rollouts.backends import attributes
from ppo_lightning.rollouts.backends import torchrl_specs as specs
from ppo_lightning.rollouts.environments import BatchedEnvironments, one_each, require_another
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.rollouts.snapshots.in_place import InPlace
from ppo_lightning.rollouts.snapshots.layers import simulator
from ppo_lightning.runtime.capacity import same_threads
from ppo_lightning.spaces import MASK, Entry, Spaces
from ppo_lightning.spaces.reading import as_array, warn_of_rounding
from ppo_lightning.spaces.tensors import Tensors, per_row, read_entry, read_mask


class TorchRL(BatchedEnvironments):
    """A batched environment is used as it is; ``num_envs=None`` accepts any size."""

    saver: InPlace

    def __init__(
        self, make: EnvMaker, spaces: Spaces, num_envs: int | None, info_keys: Sequence[str]
    ) -> None:
        #: Around each Gymnasium environment, if it runs those.
        self.reporters: list[specs.Reporter] = []

        def make_copy(row: int) -> Any:
            if not specs.is_gymnasium_id(make):
                return specs.make_torchrl_env(make, row)
            self.reporters.append(specs.Reporter(make(row), info_keys))
            return specs.from_gymnasium(self.reporters[-1])

        env = make_copy(0)
        self.copies: list[Any] = []
        if not env.batch_size:
            self.copies = [env, *map(make_copy, range(1, num_envs or 1))]
            if len(set(map(id, self.copies))) < len(self.copies):
                raise SettingError(
                    f"{make.name} gave the same environment twice; make a new one in each call"
                )
            # Its buffers would hold False for a "done" or "terminated" that a copy leaves implied.
            makers = [partial(_itself, each) for each in self.copies]
            env = SerialEnv(len(makers), makers, use_buffers=False)
        elif num_envs not in (None, env.batch_size[0]):
            raise SettingError(
                f"'{make.name}' is a batch of {env.batch_size[0]}; set num_envs to that"
            )
        super().__init__(spaces, env.batch_size[0], info_keys)
        self.env, group = env, simulator(env)
        if isinstance(group, SerialEnv) and group.is_closed:
            group.start()  # or snapshots would not know the copies, which it makes at its reset
        self.action_specs = {e.name: env.full_action_spec[_key(e)] for e in spaces.action}
        self.one_hot = {
            entry.name: isinstance(env.full_observation_spec[_key(entry)], data.OneHot)
            for entry in spaces.observation
        }

    @classmethod
    def read_spaces(cls, make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
        return specs.read_spaces(make, drop, use_masks)

    @classmethod
    def open(
        cls, make: EnvMaker, spaces: Spaces, num_envs: int, info_keys: Sequence[str]
    ) -> "TorchRL":
        envs = cls(make, spaces, num_envs, info_keys)
        makers = [make.env_id, make.env_kwargs, *make.wrappers]
        envs.saver = InPlace(envs.env, makers, lambda: cls(make, spaces, num_envs, info_keys).env)
        return envs

    @classmethod
    def open_for_evaluation(cls, make: EnvMaker, spaces: Spaces, episodes: int) -> "TorchRL":
        return cls(make, spaces, None, ())

    def require_evaluable(self, make: EnvMaker) -> None:
        held = (self.env, *self.copies)
        require_another(
            lambda: specs.make_torchrl_env(make), lambda env: any(env is own for own in held)
        )

    def reset(self, seed: int) -> None:
        self.env.set_seed(seed)
        self._observe(self.env.reset())
        for entry in self.spaces.observation:
            warn_of_rounding(entry, as_array(self.current[_key(entry)][:1]))

    def step(self, actions: Tensors) -> dict[str, Any]:
        for entry in self.spaces.action:
            spec, action = self.action_specs[entry.name], actions[entry.name]
            if isinstance(spec, data.OneHot):
                action = torch.nn.functional.one_hot(action, spec.n)
            self.current[_key(entry)] = action.reshape(spec.shape).to(spec.dtype)
        stepped, following = self.env.step_and_maybe_reset(self.current)
        after, rows = stepped["next"], self.num_envs
        self._observe(following)
        done = per_row("done", after["done"], rows, torch.bool)
        reported = (key for key in self.info_keys if key in after.keys())
        step = {
            "reward": per_row("the reward", after["reward"], rows, torch.float32),
            "terminated": per_row("terminated", after["terminated"], rows, torch.bool),
            "done": done,
            "next_observation": self._entries(after),
            "info": {key: infos.as_column(after[key]) for key in reported},
        }
        return step | self._dropped(done) if self.reporters else step

    def _dropped(self, done: Tensor) -> dict[str, Any]:
        """A Gymnasium environment's ``info``, and its score beneath the wrappers."""
        info = infos.by_key([reporter.info for reporter in self.reporters])
        dropped: dict[str, Any] = {
            "info": infos.read_batched(info, self.info_keys, self.signals, done)
        }
        if self.reporters[0].keeper is not None:
            over = done & torch.tensor([own.is_game_over() for own in self.reporters])
            dropped["game_over"] = over
            dropped["raw_reward"] = over * torch.tensor([own.score for own in self.reporters])
        return dropped

    def _observe(self, current: TensorDictBase) -> None:
        self.current, self.observation = current, self._entries(current)
        masked = self.spaces.mask_source is not None
        self.mask = read_mask(self.spaces, current[MASK], self.num_envs) if masked else None

    def _entries(self, step: TensorDictBase) -> Tensors:
        return {entry.name: self._entry(step, entry) for entry in self.spaces.observation}

    def _entry(self, step: TensorDictBase, entry: Entry) -> Tensor:
        value = step[_key(entry)]
        value = value.long().argmax(-1) if self.one_hot[entry.name] else value
        return read_entry(entry, value.reshape(self.num_envs, *entry.shape), self.num_envs)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if not self.copies:
            return attributes.call(self.env, self.num_envs, name, args, kwargs)
        found = (getattr(attributes.torchrl_owner(env, name), name) for env in self.copies)
        return [value(*args, **kwargs) if callable(value) else value for value in found]

    def set_attr(self, name: str, values: Any) -> None:
        if not self.copies:
            return attributes.set_attr(
                attributes.torchrl_owner(self.env, name), self.num_envs, name, values
            )
        for env, value in zip(self.copies, one_each(values, self.num_envs), strict=True):
            setattr(attributes.torchrl_owner(env, name), name, value)

    def snapshot(self) -> dict[str, Any]:
        return self.saver.snapshot(self.current, self.current["done"].device)

    def restore(self, snapshot: Any) -> None:
        self._observe(self.saver.restore(snapshot, self.current["done"].device))

    @same_threads()
    def close(self) -> None:
        self.env.close(raise_if_closed=False)


def _key(entry: Entry) -> Any:
    return entry.path or entry.name


def _itself(env: Any) -> Any:
    return env
