"""The part of an algorithm that descends on minibatches: its settings, optimiser and update."""

import copy
import inspect
from typing import Literal, TypeVar

import torch
from torch import nn

from ppo_lightning import optimizers
from ppo_lightning.batch import require_whole_sequences
from ppo_lightning.errors import SettingError, require_positive, require_range
from ppo_lightning.on_policy import LEARNING_RATE, OnPolicy
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.updates import Losses, choose_update

Part = TypeVar("Part")


class Optimizing(OnPolicy):
    critic_warmup_steps = 0
    accumulation = 1

    def set_descent(
        self,
        optimizer: optimizers.OptimizerMaker,
        learning_rate: float,
        update_epochs: int,
        minibatch_size: int,
        max_grad_norm: float | None,
        compile: bool | Literal["auto"],
    ) -> None:
        require_range("learning_rate", learning_rate, 0)
        require_range("update_epochs", update_epochs, 1)
        require_range("minibatch_size", minibatch_size, 1)
        if max_grad_norm is not None:
            require_positive("max_grad_norm", max_grad_norm)
        if compile not in (True, False, "auto"):
            raise SettingError(f"compile={compile!r} is not one of True, False and 'auto'")
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.update_epochs = update_epochs
        self.minibatch_size = minibatch_size
        self.max_grad_norm = max_grad_norm
        self.compile_update = compile

    def descended(self) -> tuple[Losses, list[nn.Parameter]]:
        """The loss that the optimiser lowers, and the parameters that it moves."""
        return Losses(self.agent, self.objectives), list(self.parameters())

    def build(self, data: Rollouts) -> None:
        super().build(data)
        if self.minibatch_size < data.num_envs * data.rollout_steps:
            length = self.agent.sequence_length or data.rollout_steps
            require_whole_sequences("minibatch_size", self.minibatch_size, length)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # With a GradScaler, a fused optimiser would show hooks gradients that are still scaled.
        fuse = getattr(self.trainer.precision_plugin, "scaler", None) is None
        _, parameters = self.descended()
        actor = self.agent.actor_parameters()
        return optimizers.make_optimizer(self.optimizer, actor, parameters, fuse)

    def on_train_start(self) -> None:
        steered = LEARNING_RATE in self.schedules or self.critic_warmup_steps > 0
        optimizers.require_steerable(self.trainer, steered)
        super().on_train_start()
        steps = self.data.num_envs * self.data.rollout_steps
        rollouts = self.data.total_steps // (steps * self.trainer.world_size)
        planned = rollouts * self.update_epochs * -(-steps // self.minibatch_size)
        losses, _ = self.descended()
        self.update = choose_update(
            self, losses, self.max_grad_norm, self.compile_update, planned, self.accumulation
        )

    def set_learning_rate(self, freeze_actor: bool = False) -> float:
        rate = self.scheduled(LEARNING_RATE, self.learning_rate)
        return optimizers.set_learning_rate(self.trainer.optimizers[0], rate, freeze_actor)


def own_copy(module: type[OnPolicy], part: Part) -> Part:
    """Defaults stand in the signature for the command line to read; each module gets a copy."""
    defaults = inspect.signature(module.__init__).parameters.values()
    return copy.deepcopy(part) if any(part is default.default for default in defaults) else part
