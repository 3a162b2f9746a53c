from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from ppo_lightning.tracing import Mode
from ppo_lightning.updates.engines import Engine
from ppo_lightning.updates.losses import Losses
from ppo_lightning.updates.optimizers import all_parameters


class Plan(NamedTuple):
    """What a learner is to do, as things stand. Any of it may change between two updates."""

    engine: Engine
    losses: Losses
    optimizer: Optimizer
    max_grad_norm: float | None
    #: How many micro-batches a minibatch is cut into.
    accumulation: int
    #: How to run it as a graph, where that is possible, and whether it is an error if it is not.
    mode: Mode | None
    must_compile: bool
    #: How to run passes over a whole rollout, if the update is a graph.
    pass_mode: Mode | None = None

    def trained(self) -> list[nn.Parameter]:
        return [each for each in all_parameters(self.optimizer) if each.requires_grad]
