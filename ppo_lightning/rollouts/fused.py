"""A ``TensorEnv``'s collector, which can compile acting, stepping and storing as one function."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from ppo_lightning.acting import Acting
from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.actors import DeviceActor
from ppo_lightning.rollouts.backends.tensor import Carry, Functional
from ppo_lightning.rollouts.buffers import TensorBuffer
from ppo_lightning.rollouts.collector import ArrayCollector
from ppo_lightning.rollouts.environments import failure
from ppo_lightning.rollouts.precision import Autocast
from ppo_lightning.runtime import private, randomness
from ppo_lightning.runtime.graph import Graph
from ppo_lightning.runtime.products import FusedGraph, NetworkGraph
from ppo_lightning.runtime.recorded import SCALARS
from ppo_lightning.spaces import MASK
from ppo_lightning.spaces.tensors import along_time, bare, choose, each

log = logging.getLogger(__name__)
# Compiling takes tens of seconds, and saves most of a millisecond on each step.
STEPS_THAT_REPAY_COMPILING = 30_000
# More make a call cheaper for each step, and take longer to compile.
STEPS_PER_CALL = 4
# Up to this many, a step costs more in calls than in arithmetic.
FEW_ENVS = 16


class FusedCollector(ArrayCollector):
    """The agent and the simulator draw from one generator, so both forms give the same rollout."""

    envs: Functional

    def __init__(
        self,
        envs: Functional,
        agent: Acting,
        steps: int,
        greedy: bool = False,
        signals: Sequence[str] = (),
        compile: bool = False,
    ) -> None:
        super().__init__(envs, agent, steps, greedy, signals)
        envs.run_on(self.generator)
        self.steps_per_call = math.gcd(steps, STEPS_PER_CALL)
        self.graph: Graph | None = None
        if compile:
            rank_zero_info("Compiling the rollout; the first time takes about half a minute.")
            kind = FusedGraph if self.state.is_cpu and self.num_envs <= FEW_ENVS else NetworkGraph
            self.graph = kind(self.advance, self.state.device, name="rollout")
            # Torch's own generator, so that compiled and eager code draw the same numbers.
            self.graph.options["fallback_random"] = True
        #: The graph works in place, on the next step's inputs and on ``[B, T, ...]`` tensors.
        self.now: Carry = {}
        self.stored: dict[str, Any] = {}

    def prepare_to_train(self, autocast: Autocast) -> None:
        super().prepare_to_train(autocast)
        self.snapshots.needs_trial = False  # a replay would lack the agent's draws

    def _buffer_and_actor(self) -> tuple[Any, Any]:
        actor = DeviceActor(self.agent, self.state, self.sampling)
        return TensorBuffer(self.envs, self.is_init), actor

    @torch.no_grad()
    def restart(self, seed: int) -> None:
        super().restart(seed)
        try:
            self._rehearse()
        except Exception as error:
            raise failure(f"{self.envs.name} failed at its start", error) from error

    def take_steps(self) -> dict[str, Any]:
        if self.graph is not None:
            self.graph.recheck()
            parts: list[Any] = [self.agent, self.envs.env]
            if any(map(private.has_forward_hooks, parts)):
                self._stop_compiling("a layer has a forward hook")
        if self.graph is not None:
            before = self.generator.get_state()
            try:
                return self._take_compiled_steps(self.graph)
            except Exception as error:
                self._note_failure(error)
                self.generator.set_state(before)
        return super().take_steps()

    def _take_compiled_steps(self, graph: Graph) -> dict[str, Any]:
        self.now, self.stored = self._carry(), each(torch.empty_like, self.stored)
        places = torch.arange(self.steps_per_call, device=self.state.device)
        with randomness.drawing_from(self.generator):
            (places,) = graph(self, places)
            for _ in range(1, self.steps // self.steps_per_call):
                (places,) = self._advance_further(places)
        graph.settled = True
        self.state = self.now["memory"]
        self.envs.go_to(self.now["simulator"])
        return dict(self.stored)

    def _advance_further(self, places: Tensor) -> Sequence[Tensor]:
        """The simulator's buffers and the agent's noise have moved on, so there is no way back."""
        if self.graph is not None:
            try:
                return self.graph(self, places)
            except Exception as error:
                self._note_failure(error)
        return self.advance(places)

    def advance(self, places: Tensor) -> tuple[Tensor]:
        """Take a step for each of these places in the rollout, and return the next places."""
        now, steps = self.now, []
        for _ in range(self.steps_per_call):
            now, step = self._transition(now)
            steps.append(step)
        each(
            lambda stored, new: stored.index_copy_(1, places, new.to(stored.dtype)),
            self.stored,
            along_time(steps),
        )
        each(lambda held, new: held.copy_(new), self.now, now)
        return (places + self.steps_per_call,)

    def _transition(self, now: Carry) -> tuple[Carry, dict[str, Any]]:
        seen, is_init = now["simulator"]["seen"], now["simulator"]["elapsed"] == 0
        memory = choose(is_init, self.agent.initial_state(self.num_envs), now["memory"])
        with randomness.GlobalInstead():
            decision = self.agent.act(seen["entries"], seen.get(MASK), memory, self.sampling)
        after, step = self.envs.transition(now["simulator"], each(torch.clone, decision.action))
        step["observation"], step["is_init"] = bare(seen["entries"]), is_init
        step["next_observation"] = bare(step["next_observation"])
        if MASK in seen:
            step[MASK] = seen[MASK]
        return {"simulator": after, "memory": decision.state}, step | decision.record

    def _carry(self) -> Carry:
        now = {"simulator": self.envs.now, "memory": self.state}
        return each(lambda value: value.clone(memory_format=torch.contiguous_format), now)

    def _rehearse(self) -> None:
        """A step that is thrown away shows the batch's shapes, and whether the methods are pure."""
        with randomness.undisturbed(), randomness.drawing_from(torch.Generator(self.state.device)):
            before = self._outside_state()
            step = self._transition(self._carry())[1]
            if self._outside_state() != before:
                self._stop_compiling("a step changes an attribute, or draws from outside torch")
        self.stored = each(lambda v: v.new_empty(len(v), self.steps, *v.shape[1:]), step)

    def _outside_state(self) -> tuple[Any, ...]:
        generators, held = randomness.global_state(torch.device("cpu")), vars(self.envs.env)
        numbers = {name: value for name, value in held.items() if type(value) in SCALARS}
        return generators["python"], generators["numpy"], numbers

    def _note_failure(self, error: Exception) -> None:
        log.debug("compiling failed", exc_info=error)
        self._stop_compiling(f"compiling failed ({first_line(error)})")

    def _stop_compiling(self, reason: str) -> None:
        if self.graph is not None:
            self.graph = None
            rank_zero_info(f"The rollout runs eagerly, since {reason}.")
