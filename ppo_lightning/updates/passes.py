"""Passes over a whole rollout, which are traced where the update is."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.agents.passes import Pass, Passes, in_micro_batches
from ppo_lightning.tracing import Mode, Program

# So that a small network's activations stay in the CPU's cache.
MICRO_BATCH_SIZE = 2048


class TracedPasses(Passes):
    """Runs each function as a graph, or as it is if it does not trace."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.programs: dict[Callable[..., Any], Program] = {}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if function not in self.programs:
            name = function.__name__.strip("_").replace("_", " ")
            self.programs[function] = Program(function, self.mode, f"pass for {name}")
        return self.programs[function](*arguments)

    def takes_at_once(self, steps: int, most: int) -> bool:
        return steps <= min(most, 2 * MICRO_BATCH_SIZE)

    def run(self, function: Pass, agent: nn.Module, batch: TensorDict, steps: int) -> Tensor:
        if next(agent.parameters()).is_cpu:
            steps = min(steps, MICRO_BATCH_SIZE)
        return in_micro_batches(partial(self.call, function, agent), batch, steps)
