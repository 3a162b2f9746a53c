"""The collector for batched simulators that keep their own state, and are called once a step."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.acting import Acting
from ppo_lightning.errors import PPOError, SettingError, SimulatorError
from ppo_lightning.rollouts.batched.collector import BatchedCollector
from ppo_lightning.rollouts.batched.values import (
    Tensors,
    along_time,
    bare,
    choose,
    each,
    per_row,
    read_numbers,
)
from ppo_lightning.rollouts.environments import CannotSnapshot, Reachable, failure
from ppo_lightning.spaces import MASK, Spaces


class Batched(Reachable, ABC):
    """As ``Environments``, in tensors on the simulator's device. None is ever overwritten."""

    #: What a message calls them.
    kind: str
    spaces: Spaces
    num_envs: int
    info_keys: Sequence[str]
    observation: Tensors
    mask: Tensor | None
    is_init: Tensor
    #: Those of ``info_keys`` that are 0 where not reported.
    signals: Container[str] = ()

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Start new episodes."""

    @abstractmethod
    def step(self, actions: Tensors) -> dict[str, Any]:
        """``reward``, ``terminated``, ``done`` and ``next_observation``, from before any reset.

        It may add ``valid``; ``info``, which is ``blank`` where not reported; and ``raw_reward``
        and ``game_over``, where the score is not kept by ``reward`` and ``done``.
        """

    @abstractmethod
    def close(self) -> None:
        """Let go of the simulator."""

    def blank(self, info: Tensors) -> Tensors:
        """What stands for each of these where it was not reported."""
        return {
            key: torch.full_like(values, 0 if key in self.signals else torch.nan)
            for key, values in info.items()
        }

    def reported(self, info: Mapping[str, Any]) -> Tensors:
        """Those of ``info_keys`` that a batched ``info`` of Gymnasium's has."""
        reported, device = {}, self.is_init.device
        for key in (key for key in self.info_keys if key in info):
            value = read_numbers(key, info[key]).to(device)
            value = value if value.ndim else value.expand(self.num_envs)
            if f"_{key}" in info:
                given = per_row(f"info['_{key}']", info[f"_{key}"], self.num_envs, torch.bool)
                value = choose(given.to(device), value, self.blank({key: value})[key])
            reported[key] = value
        return reported

    def after_rollout(self) -> None:
        """The place for what has to read a value back."""

    def check(self, steps: dict[str, Any]) -> None:
        """Look over a rollout's ``[B, T]`` steps, on the simulator's device."""


class SteppingCollector(BatchedCollector):
    def __init__(self, envs: Batched, agent: Acting, steps: int, greedy: bool = False) -> None:
        super().__init__(agent, envs.num_envs, steps, greedy)
        self.envs, self.spaces = envs, envs.spaces

    def restart(self, seed: int) -> None:
        super().restart(seed)
        #: For each ``info`` key, its latest value in each episode; NaN before the first.
        self.info: Tensors = {}
        self.envs.signals = self.signals
        try:
            self.envs.reset(seed)
        except SettingError:
            raise
        except Exception as error:
            raise failure("the simulator failed in reset", error) from error

    def rollout(self) -> TensorDict:
        envs, device, steps, infos = self.envs, self.state.device, [], []
        generator = None if self.greedy else self.generator
        # On the CPU, arrays share the tensors' memory, and the agent may act faster on them.
        on_cpu = envs.is_init.device.type == "cpu"
        actor = self.agent.actor(self.steps, self.state, generator) if on_cpu else None
        for number in range(self.steps):
            step = {"observation": bare(envs.observation), "is_init": envs.is_init}
            if envs.mask is not None:
                step[MASK] = envs.mask
            actions = self._act(step, generator) if actor is None else self._ask(actor, number)
            try:
                step |= envs.step(actions)
            except PPOError:
                raise
            except Exception as error:
                raise failure("the simulator failed in step", error) from error
            step["next_observation"] = bare(step["next_observation"])
            infos.append(self._latest(step.pop("info", {}), step.get("game_over", step["done"])))
            steps.append(step)
        envs.after_rollout()
        stacked = along_time(steps)
        envs.check(stacked)
        if envs.info_keys:
            blank = envs.blank(dict.fromkeys(envs.info_keys, steps[0]["reward"]) | self.info)
            stacked["info"] = along_time([blank | info for info in infos])
        stacked = each(lambda values: values.to(device), stacked)
        if actor is not None:
            records, self.state = actor.finish()
            stacked.update(records.items())
        return self.finish(stacked)

    def _ask(self, actor: Any, number: int) -> Tensors:
        envs = self.envs
        mask = None if envs.mask is None else envs.mask.numpy()
        if mask is not None:
            self.require_choices(self.spaces, mask, number)
        observation = {name: values.numpy() for name, values in envs.observation.items()}
        actions = actor(observation, mask, envs.is_init.numpy())
        return {name: torch.from_numpy(values) for name, values in actions.items()}

    def _act(self, step: dict[str, Any], generator: torch.Generator | None) -> Tensors:
        envs, device = self.envs, self.state.device
        observation = each(lambda values: values.to(device), envs.observation)
        mask = None if envs.mask is None else envs.mask.to(device)
        state = choose(envs.is_init.to(device), self.agent.initial_state(self.num_envs), self.state)
        actions, record, self.state = self.agent.act(observation, mask, state, generator)
        step.update(record)
        # A copy, since a simulator may scale its actions in place.
        return {name: value.to(envs.is_init.device, copy=True) for name, value in actions.items()}

    def _latest(self, reported: Tensors, done: Tensor) -> Tensors:
        latest, signals = dict(self.info), {}
        for key, values in reported.items():
            if key in self.signals:
                signals[key] = self.signals.read_rows(key, values)
                continue
            if key in latest and values.shape != latest[key].shape:
                raise SimulatorError(
                    f"info['{key}'] must be numbers of one shape; pad it, or do not name it"
                )
            latest[key] = torch.where(values.isnan(), latest.get(key, values), values)
        self.info = {k: choose(done, torch.full_like(v, torch.nan), v) for k, v in latest.items()}
        return latest | signals

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.envs.call(name, args, kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        self.envs.set_attr(name, values)

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        raise CannotSnapshot(f"{self.envs.kind} have no snapshot")

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        self.envs.close()
