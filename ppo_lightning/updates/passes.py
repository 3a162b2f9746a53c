"""Forward passes over a whole rollout, which are compiled where the update is."""

import logging

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.agents.passes import Pass, Passes
from ppo_lightning.runtime import private
from ppo_lightning.runtime.products import NetworkGraph
from ppo_lightning.updates.padding import ragged_columns

log = logging.getLogger(__name__)
# On fewer steps, a pass saves too little to repay the seconds that it takes to compile.
FEWEST_STEPS = 1024
# So that a small network's activations stay in the CPU's cache.
MICRO_BATCH_SIZE = 2048


class CompiledPasses(Passes):
    """Compiles each function that it is given, or else runs it as it is."""

    def __init__(self) -> None:
        self.graphs: dict[Pass, NetworkGraph] = {}
        self.failed: set[Pass] = set()

    def run(self, function: Pass, agent: nn.Module, batch: TensorDict, steps: int) -> Tensor:
        # Dynamo would not notice a hook that is added after it has traced.
        suits = batch.numel() >= FEWEST_STEPS and not private.has_forward_hooks(agent)
        if suits and function not in self.failed and not ragged_columns(batch):
            try:
                return self.run_compiled(function, agent, batch, steps)
            except Exception:
                log.debug("compiling failed", exc_info=True)
                self.failed.add(function)
        return super().run(function, agent, batch, steps)

    def run_compiled(
        self, function: Pass, agent: nn.Module, batch: TensorDict, steps: int
    ) -> Tensor:
        self.keys, columns = zip(*batch.items(include_nested=True, leaves_only=True), strict=True)
        self.function, self.agent, self.batch_dims = function, agent, batch.ndim
        if function not in self.graphs:
            self.graphs[function] = NetworkGraph(self.traced, columns[0].device)
        graph = self.graphs[function]
        if columns[0].is_cpu:
            steps = min(steps, MICRO_BATCH_SIZE)
        rows = max(1, steps * len(batch) // batch.numel())
        try:
            if rows >= len(batch):
                return graph(self, *columns)[0]
            micro_batches = zip(*(column.split(rows) for column in columns), strict=True)
            return torch.cat([graph(self, *each)[0] for each in micro_batches])
        finally:
            graph.recheck()

    def traced(self, *columns: Tensor) -> tuple[Tensor]:
        batch = TensorDict(batch_size=columns[0].shape[: self.batch_dims])
        for key, column in zip(self.keys, columns, strict=True):
            batch.set(key, column)
        return (self.function(self.agent, batch),)
