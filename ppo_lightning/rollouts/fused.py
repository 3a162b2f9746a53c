"""A ``TensorEnv``'s collector, which can trace acting, stepping and storing as one graph."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from ppo_lightning.acting import Acting
from ppo_lightning.rollouts.actors import DeviceActor
from ppo_lightning.rollouts.backends.tensor import Carry, Functional
from ppo_lightning.rollouts.buffers import TensorBuffer
from ppo_lightning.rollouts.collector import ArrayCollector
from ppo_lightning.rollouts.environments import failure
from ppo_lightning.rollouts.precision import Autocast
from ppo_lightning.runtime import randomness
from ppo_lightning.spaces import MASK
from ppo_lightning.spaces.tensors import bare, choose, each
from ppo_lightning.tracing import Mode, Program

# Compiling takes tens of seconds, and saves a quarter of a millisecond on each step.
STEPS_THAT_REPAY_COMPILING = 30_000
# More make a call cheaper for each step, and take longer to compile.
STEPS_PER_CALL = 4


class Stepper(NamedTuple):
    """Works in place, on the next step's inputs and on ``[T, B, ...]`` tensors.

    With time first, each step is stored as one run of numbers.
    """

    agent: Acting
    envs: Functional
    sampling: torch.Generator | None
    now: Carry
    stored: dict[str, Any]
    #: Where the next call's steps go in the rollout.
    places: Tensor

    def advance(self) -> None:
        now, steps = self.now, []
        for _ in range(len(self.places)):
            now, step = self.transition(now)
            steps.append(step)
        each(self.store, self.stored, *steps)
        each(Tensor.copy_, self.now, now)
        self.places.add_(len(self.places))

    def store(self, stored: Tensor, *steps: Tensor) -> None:
        stored.index_copy_(0, self.places, torch.stack(steps).to(stored.dtype))

    def transition(self, now: Carry) -> tuple[Carry, dict[str, Any]]:
        seen, is_init = now["simulator"]["seen"], now["simulator"]["elapsed"] == 0
        memory = now["memory"]
        if memory.numel():
            memory = choose(is_init, self.agent.initial_state(len(memory)), memory)
        with randomness.GlobalInstead():
            decision = self.agent.act(seen["entries"], seen.get(MASK), memory, self.sampling)
        after, step = self.envs.transition(now["simulator"], each(torch.clone, decision.action))
        step["observation"], step["is_init"] = bare(seen["entries"]), is_init
        step["next_observation"] = bare(step["next_observation"])
        if MASK in seen:
            step[MASK] = seen[MASK]
        return {"simulator": after, "memory": decision.state}, step | decision.record


class FusedCollector(ArrayCollector):
    """The agent and the simulator draw from one generator, so every form gives the same rollout."""

    envs: Functional

    def __init__(
        self,
        envs: Functional,
        agent: Acting,
        steps: int,
        greedy: bool = False,
        signals: Sequence[str] = (),
        mode: Mode | None = None,
    ) -> None:
        super().__init__(envs, agent, steps, greedy, signals)
        envs.run_on(self.generator)
        self.program = mode and Program(Stepper.advance, mode, "rollout", _announce)
        self.stepper: Stepper | None = None

    def prepare_to_train(self, autocast: Autocast) -> None:
        super().prepare_to_train(autocast)
        self.snapshots.needs_trial = False  # a replay would lack the agent's draws

    def _buffer_and_actor(self) -> tuple[Any, Any]:
        actor = DeviceActor(self.agent, self.state, self.sampling)
        return TensorBuffer(self.envs, self.is_init), actor

    @torch.no_grad()
    def restart(self, seed: int) -> None:
        super().restart(seed)
        self.stepper = None
        try:
            self._step = self._rehearse()
        except Exception as error:
            raise failure(f"{self.envs.name} failed at its start", error) from error

    def take_steps(self) -> dict[str, Any]:
        if self.program is None or self.program.obstacle:
            return super().take_steps()
        stepper = self.stepper = self._stepper()
        stepper.now["memory"].copy_(self.state)
        stepper.places.remainder_(len(stepper.places))
        try:
            with randomness.drawing_from(self.generator):
                list(self.program.each([stepper], [()] * (self.steps // len(stepper.places))))
        except Exception as error:
            raise failure(f"{self.envs.name} failed in step", error) from error
        self.state = stepper.now["memory"].clone()
        return dict(each(_by_rows, stepper.stored))

    def _stepper(self) -> Stepper:
        """The same one while it can be, since a graph is traced for its very tensors."""
        made = self.stepper
        if made and made.now["simulator"] is self.envs.now and made.agent is self.agent:
            return made
        now = self._carry()
        self.envs.go_to(now["simulator"])
        stored = each(lambda v: v.new_empty(self.steps, *v.shape), self._step)
        places = torch.arange(math.gcd(self.steps, STEPS_PER_CALL), device=self.state.device)
        return Stepper(self.agent, self.envs, self.sampling, now, stored, places)

    def _carry(self) -> Carry:
        now = {"simulator": self.envs.now, "memory": self.state}
        return each(lambda value: value.clone(memory_format=torch.contiguous_format), now)

    def _rehearse(self) -> dict[str, Any]:
        """A step that is thrown away shows the batch's shapes."""
        stepper = Stepper(self.agent, self.envs, self.sampling, self._carry(), {}, torch.empty(0))
        with randomness.undisturbed(), randomness.drawing_from(torch.Generator(self.state.device)):
            return stepper.transition(stepper.now)[1]


def _by_rows(stored: Tensor) -> Tensor:
    return stored.transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _announce(obstacle: str, is_certain: bool) -> None:
    rank_zero_info(f"The rollout runs eagerly, since {obstacle}.")
