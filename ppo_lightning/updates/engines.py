"""What runs a backward pass and an optimiser's step: plain torch, or Lightning's Trainer."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from ppo_lightning.runtime import private
from ppo_lightning.tracing import Mode

BACKWARD_HOOKS = ("backward", "on_before_backward", "on_after_backward")


class Engine:
    """Plain torch, in full precision.

    Args:
        shuffling: Draws the order of minibatches. By default, torch's global generator.
        mode: How the graphs of learners that leave it to the run are run. With None they have none.
    """

    def __init__(self, shuffling: torch.Generator | None = None, mode: Mode | None = None) -> None:
        self.shuffling = shuffling
        self.mode = mode

    @property
    def scaler(self) -> Any:
        """The ``GradScaler`` of 16-mixed precision, or None."""
        return None

    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else float(self.scaler.get_scale())

    def precision(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, optimizer: Optimizer) -> None:
        optimizer.step()

    def count(self, optimizer: Optimizer, steps: int) -> None:
        """Note steps that a graph took in the optimiser's place."""

    def hooks(self, optimizer: Optimizer) -> list[str]:
        """Those by which the user's code runs inside an update, where it may change anything."""
        return ["the optimiser's own"] if private.has_step_hooks(optimizer) else []


class TrainerEngine(Engine):
    """With the Trainer's precision and hooks. Its own optimiser's steps make ``global_step``."""

    def __init__(
        self, module: LightningModule, shuffling: torch.Generator, mode: Mode | None
    ) -> None:
        super().__init__(shuffling, mode)
        self.module, self.trainer = module, module.trainer

    @property
    def scaler(self) -> Any:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def precision(self) -> AbstractContextManager[Any]:
        return self.trainer.precision_plugin.forward_context()

    def backward(self, loss: Tensor) -> None:
        # DDP's own averaging is switched off: it fails when a parameter goes unused.
        strategy = self.trainer.strategy
        parallel = isinstance(strategy, ParallelStrategy)
        with strategy.block_backward_sync() if parallel else nullcontext():  # type: ignore[attr-defined]
            self.module.manual_backward(loss)

    def step(self, optimizer: Optimizer) -> None:
        if optimizer in self.trainer.optimizers:
            self.module.optimizers().step()  # type: ignore[union-attr]
        else:
            self.trainer.strategy.optimizer_step(optimizer, closure=lambda: None)

    def count(self, optimizer: Optimizer, steps: int) -> None:
        if optimizer in self.trainer.optimizers:
            private.count_optimizer_steps(self.trainer, steps)

    def hooks(self, optimizer: Optimizer) -> list[str]:
        names = (*BACKWARD_HOOKS, "on_before_optimizer_step")
        return [*filter(self._is_overridden, names), *super().hooks(optimizer)]

    def _is_overridden(self, hook: str) -> bool:
        """As Lightning's ``is_overridden``, at a cost that suits a check before every update."""
        owners: list[tuple[Any, type]] = [(self.module, LightningModule)]
        if hasattr(Callback, hook):
            owners += [(each, Callback) for each in self.trainer.callbacks]  # type: ignore[attr-defined]
        return any(
            getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook)
            for owner, base in owners
        )
