from typing import TYPE_CHECKING

from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.optim import Optimizer

from ppo_lightning.errors import warn
from ppo_lightning.storage import digests
from ppo_lightning.storage.state.owners import own_attributes

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

#: A transform that trains itself may wait some rollouts before it makes its optimiser.
ROLLOUTS_TO_WAIT = 10


class IdleWeights(Callback):
    """Warns of a transform whose weights no loss, learner or code of its own trains."""

    def __init__(self) -> None:
        self.rollouts = 0
        #: For each transform, the weights that the run does not train, and their first digest.
        self.watched: dict[nn.Module, tuple[list[nn.Parameter], str]] = {}

    def on_train_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        self.rollouts, self.watched = 0, {}

    def on_train_batch_start(self, trainer: Trainer, pl_module: "OnPolicy", *_: object) -> None:
        if self.rollouts == 0 and trainer.is_global_zero:
            self._watch(pl_module)
        elif self.rollouts == ROLLOUTS_TO_WAIT:
            self._report()
        self.rollouts += 1

    def on_train_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        self._report()

    def _watch(self, module: "OnPolicy") -> None:
        owners = [module.optimized()[0], *module.components.learners.values()]
        trained = {each for owner in owners for each in owner.parameters()}
        for transform in module.transforms:
            if left := [p for p in transform.parameters() if p.requires_grad and p not in trained]:
                self.watched[transform] = left, digests.of_tensors(left)

    def _report(self) -> None:
        watched, self.watched = self.watched, {}
        for transform, (weights, first) in watched.items():
            if digests.of_tensors(weights) == first and not _has_optimizer(transform):
                warn(
                    f"{type(transform).__name__} has weights and no loss, and nothing has trained "
                    "them. Write loss(minibatch), give them to a Learner, or freeze them."
                )


def _has_optimizer(transform: nn.Module) -> bool:
    """It may step that only now and then."""
    held = (value for layer in transform.modules() for value in own_attributes(layer).values())
    return any(isinstance(value, Optimizer) for value in held)
