"""What all collectors share, and the one whose rows take their steps together."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from ppo_lightning.acting import Acting
from ppo_lightning.errors import PPOError
from ppo_lightning.rollouts import checks, migrations
from ppo_lightning.rollouts.actors import ArrayActor, DeviceActor, HostActor
from ppo_lightning.rollouts.buffers import ArrayBuffer, TensorBuffer, starts_after
from ppo_lightning.rollouts.environments import (
    Backend,
    BatchedEnvironments,
    Environments,
    PartlyRestored,
    Reachable,
    failure,
)
from ppo_lightning.rollouts.episodes import EpisodeTotals
from ppo_lightning.rollouts.precision import Autocast, AutocastAgent
from ppo_lightning.rollouts.snapshots.checkpoint import Snapshots
from ppo_lightning.spaces.tensors import each


class RolloutCollector(Reachable, BaseCollector):
    """Yields ``[B, T]`` batches without end, each from the agent's weights of that moment.

    ``load_state_dict`` raises ``CannotSnapshot`` if it had to restart the episodes.
    """

    total_frames = -1

    def __init__(self, agent: Acting, num_envs: int, steps: int, greedy: bool = False) -> None:
        super().__init__()
        self.agent = agent
        self.num_envs = num_envs
        self.steps = steps
        self.frames_per_batch = self.requested_frames_per_batch = num_envs * steps
        self.state = agent.initial_state(num_envs)
        self.generator = torch.Generator(self.state.device)
        self.greedy = greedy
        self.steps_taken = 0
        self.totals = EpisodeTotals()
        #: ``agent`` acts under it. A collector that runs a network in another way enters it itself.
        self.autocast = Autocast(self.state.device.type)

    @abstractmethod
    def rollout(self) -> TensorDict: ...

    @abstractmethod
    def restart(self, seed: int) -> None:
        """Start a new episode in every environment."""

    @property
    def sampling(self) -> torch.Generator | None:
        """What the agent draws its actions from. With None it takes the likeliest."""
        return None if self.greedy else self.generator

    def prepare_to_train(self, autocast: Autocast) -> None:
        """Acting in the update's precision keeps the first ratio at 1."""
        self.autocast = autocast
        if autocast.dtype is not None:
            self.agent = AutocastAgent(self.agent, autocast)

    def require_evaluable(self, make: Any) -> None:
        """Refuse if ``make`` can give no environment for evaluation while these run."""

    def iterator(self) -> Iterator[TensorDict]:
        # Inside an outer context, torch keeps its casts of the weights from step to step.
        full_precision = Autocast(self.autocast.device)
        while True:
            with torch.no_grad(), full_precision.entered(), self._announced(self.steps):
                batch = self.rollout()
            self.steps_taken += self.steps
            yield batch

    def _announced(self, steps: int) -> AbstractContextManager[None]:
        if not hasattr(self.agent, "in_rollout"):
            return nullcontext()
        return self.agent.in_rollout(self.num_envs, steps, self.sampling)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.generator.manual_seed(seed)
        self.restart(seed)
        return seed + self.num_envs - 1

    def state_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(generator=self.generator.get_state(), steps_taken=self.steps_taken)

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        self.generator.set_state(state_dict["generator"])
        self.steps_taken = state_dict["steps_taken"]


class ArrayCollector(RolloutCollector):
    """Steps any back end, in NumPy arrays or in tensors, and builds one ``TensorDict`` per rollout.

    Args:
        signals: Those of the back end's ``info_keys`` that count at each step.
    """

    def __init__(
        self,
        envs: Backend,
        agent: Acting,
        steps: int,
        greedy: bool = False,
        signals: Sequence[str] = (),
    ) -> None:
        super().__init__(agent, envs.num_envs, steps, greedy)
        self.envs = envs
        self.totals = EpisodeTotals(envs.info_keys, signals)
        self.snapshots = Snapshots(envs)
        self.is_init = torch.ones(self.num_envs, dtype=torch.bool)
        if isinstance(envs, BatchedEnvironments):
            envs.signals = signals

    def restart(self, seed: int) -> None:
        self.totals.restart()
        self.is_init = torch.ones(self.num_envs, dtype=torch.bool)
        try:
            self.envs.reset(seed)
        except PPOError:
            raise
        except Exception as error:
            raise failure("the simulator failed in reset", error) from error

    def rollout(self) -> TensorDict:
        steps = self.take_steps()
        # Copies, since a transform may write into the batch.
        last = {key: steps[key][:, -1].clone() for key in steps.keys() & {"done", "valid"}}
        self.is_init = starts_after(last)
        return self.finish(steps)

    def take_steps(self) -> dict[str, Any]:
        """``[B, T]`` tensors of what the agent saw and recorded, and what came of its actions."""
        envs, (buffer, actor) = self.envs, self._buffer_and_actor()
        # An empty mask on a device is found with the rollout's other faults.
        checks_masks = envs.mask is not None and not isinstance(actor, DeviceActor)
        try:
            with self.stepping() as take_step:
                for step in range(self.steps):
                    is_init = buffer.observe()
                    if checks_masks:
                        mask = np.asarray(envs.mask)
                        checks.require_choices(envs.spaces, mask, self.steps_taken + step)
                    actions = actor(envs.observation, envs.mask, is_init)
                    try:
                        outcome = take_step(actions)
                    except PPOError:
                        raise
                    except Exception as error:
                        raise failure("the simulator failed in step", error) from error
                    buffer.add(outcome)
        except Exception:
            self._check(buffer.so_far())  # an earlier NaN is the likelier cause
            raise
        records, self.state = actor.finish()
        return buffer.stacked() | dict(records.items())

    def stepping(self) -> AbstractContextManager[Callable[[Any], Any]]:
        """What steps the simulators through one rollout."""
        return self.snapshots.stepping(self.steps)

    def finish(self, steps: dict[str, Any]) -> TensorDict:
        """The batch: checked, with its episodes' totals, and on the agent's device."""
        self._check(steps)
        self.totals.add(steps)
        shape, device = [self.num_envs, self.steps], self.state.device
        return TensorDict(each(lambda v: v.to(device), steps), shape, device)

    def _check(self, steps: dict[str, Any]) -> None:
        checks.check_steps(self.envs.spaces, steps, self.totals.signals, self.steps_taken)

    def _buffer_and_actor(self) -> tuple[Any, Any]:
        envs = self.envs
        if isinstance(envs, Environments):
            actor = self.agent.actor(self.steps, self.state, self.sampling)
            arrays = ArrayBuffer(envs, self.steps, self.is_init, self.totals.signals)
            return arrays, ArrayActor(actor, envs.spaces)
        assert isinstance(envs, BatchedEnvironments)
        tensors = TensorBuffer(envs, self.is_init)
        if tensors.is_init.is_cpu:
            return tensors, HostActor(self.agent.actor(self.steps, self.state, self.sampling))
        return tensors, DeviceActor(self.agent, self.state, self.sampling)

    def prepare_to_train(self, autocast: Autocast) -> None:
        super().prepare_to_train(autocast)
        self.snapshots.needs_trial = True

    def require_evaluable(self, make: Any) -> None:
        self.envs.require_evaluable(make)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.envs.call(name, args, kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        self.envs.set_attr(name, values)

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict() | self.snapshots.state_dict()
        state["memory"], state["is_init"] = self.state.cpu(), self.is_init.to("cpu", copy=True)
        state["episodes"] = self.totals.state_dict()
        return state

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        state = migrations.upgraded(state_dict)
        super().load_state_dict(state)
        restored, flaw = self.snapshots.load_state_dict(state)
        self.state, self.is_init = state["memory"].to(self.state.device), state["is_init"]
        self.totals.load_state_dict(migrations.episodes(state, restored))
        if flaw:
            raise PartlyRestored(flaw)

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        self.envs.close()
