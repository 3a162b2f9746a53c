"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347)."""

import copy
import inspect
from collections.abc import Sequence
from typing import Literal, TypeVar

import torch
from tensordict import TensorDict

from ppo_lightning.advantages import GAE, AdvantageEstimator
from ppo_lightning.agents import ActorCritic, Agent
from ppo_lightning.batch import minibatches, require_whole_sequences
from ppo_lightning.errors import SettingError, require_positive, require_range
from ppo_lightning.objectives import ClipLoss, EntropyBonus, Objective, ValueLoss
from ppo_lightning.on_policy import LEARNING_RATE, OnPolicy
from ppo_lightning.optimizers import (
    OptimizerMaker,
    make_optimizer,
    require_steerable,
    set_learning_rate,
)
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.schedules import Schedule
from ppo_lightning.transforms import Transform
from ppo_lightning.updates import Losses, choose_update

Part = TypeVar("Part")
RESERVED_NAMES = {
    "policy_loss",
    "value_loss",
    "entropy",
    "policy",
    "value",
    "update",
    "episode",
    "time",
}


class PPO(OnPolicy):
    """Proximal policy optimisation, composed of swappable parts.

    Args:
        agent: The networks.
        transforms: Changes to each rollout before advantages are estimated, such as ScaleRewards.
        estimator: How advantages are estimated. Gamma is set here.
        policy_loss: The actor's objective.
        value_loss: The critic's objective. With None, no critic is built.
        entropy: The entropy bonus, or None.
        extra_objectives: More objectives, each under the name that prefixes its metrics.
        optimizer: The optimiser's class, or a function from parameters to an optimiser.
        learning_rate: Usually 1e-4 to 1e-3.
        schedules: A schedule for ``learning_rate``, or for a coefficient named like
            ``policy_loss/epsilon``.
        update_epochs: Passes over each rollout. Usually 3 to 20.
        minibatch_size: Steps in each optimiser step, in each process.
        max_grad_norm: The gradient is shrunk to this norm. None leaves it as it is.
        max_kl: An update ends early after an epoch whose mean KL is above this.
        normalize_advantages: Give each rollout's advantages mean 0 and deviation 1.
        recompute_advantages: Estimate again before each epoch, with the critic as it is then.
        critic_warmup_steps: The actor stays as it is for this many environment steps.
        compile: Compile the update. ``auto`` does so where it pays, and falls back if it fails.
    """

    def training_step(self, rollout: TensorDict, batch_idx: int) -> None:
        """One iteration of the paper's Algorithm 1. The data module has run the policy."""
        warming_up = self.env_steps < self.critic_warmup_steps
        rate = self.scheduled(LEARNING_RATE, self.learning_rate)
        rate = set_learning_rate(self.trainer.optimizers[0], rate, freeze_actor=warming_up)

        batch = self.estimate(self.prepare(rollout))
        if not self.has_valid_steps(batch):
            return self.conclude(batch, {}, adapt=False)

        samples = self.samples(batch)
        for epoch in range(self.update_epochs):
            if epoch > 0 and self.recompute_advantages:
                samples = self.samples(self.estimate(batch, fresh_values=True))
            self.update.run_epoch(
                samples, minibatches(samples, self.minibatch_size, self.shuffling)
            )
            if self.max_kl is not None and self.update.epoch_kl() > self.max_kl:
                break

        metrics = self.diagnose(batch) | self.update.finish() | {"update/learning_rate": rate}
        return self.conclude(batch, metrics, adapt=not warming_up)

    def __init__(
        self,
        *,
        agent: Agent = ActorCritic(),
        transforms: Sequence[Transform] = (),
        estimator: AdvantageEstimator = GAE(),
        policy_loss: Objective = ClipLoss(),
        value_loss: Objective | None = ValueLoss(),
        entropy: Objective | None = EntropyBonus(),
        extra_objectives: dict[str, Objective] | None = None,
        optimizer: OptimizerMaker = torch.optim.Adam,
        learning_rate: float = 1e-3,
        schedules: dict[str, Schedule] | None = None,
        update_epochs: int = 10,
        minibatch_size: int = 256,
        max_grad_norm: float | None = 0.5,
        max_kl: float | None = None,
        normalize_advantages: bool = True,
        recompute_advantages: bool = False,
        critic_warmup_steps: int = 0,
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        require_range("learning_rate", learning_rate, 0)
        require_range("update_epochs", update_epochs, 1)
        require_range("minibatch_size", minibatch_size, 1)
        require_range("critic_warmup_steps", critic_warmup_steps, 0)
        for name, limit in (("max_grad_norm", max_grad_norm), ("max_kl", max_kl)):
            if limit is not None:
                require_positive(name, limit)
        if compile not in (True, False, "auto"):
            raise SettingError(f"compile={compile!r} is not one of True, False and 'auto'")
        extras = dict(extra_objectives or {})
        for name in extras:
            if name in RESERVED_NAMES or "." in name or hasattr(torch.nn.ModuleDict(), name):
                raise SettingError(f"extra_objectives cannot use the name '{name}'; choose another")

        slots = {
            "policy_loss": _own(policy_loss),
            "value_loss": _own(value_loss),
            "entropy": _own(entropy),
        }
        objectives = {name: part for name, part in slots.items() if part is not None} | extras
        super().__init__(
            _own(agent),
            transforms,
            _own(estimator),
            objectives,
            schedules or {},
            normalize_advantages,
        )
        self.policy_loss, self.value_loss, self.entropy = slots.values()
        self.extra_objectives = torch.nn.ModuleDict(extras)
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.update_epochs = update_epochs
        self.minibatch_size = minibatch_size
        self.max_grad_norm = max_grad_norm
        self.max_kl = max_kl
        self.recompute_advantages = recompute_advantages
        self.critic_warmup_steps = critic_warmup_steps
        self.compile_update = compile

    def build(self, data: Rollouts) -> None:
        super().build(data)
        if self.minibatch_size < data.num_envs * data.rollout_steps:
            length = self.agent.sequence_length or data.rollout_steps
            require_whole_sequences("minibatch_size", self.minibatch_size, length)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # With a GradScaler, a fused optimiser would show hooks gradients that are still scaled.
        fuse = getattr(self.trainer.precision_plugin, "scaler", None) is None
        return make_optimizer(
            self.optimizer, self.agent.actor_parameters(), self.parameters(), fuse
        )

    def on_train_start(self) -> None:
        steered = LEARNING_RATE in self.schedules or self.critic_warmup_steps > 0
        require_steerable(self.trainer, steered)
        super().on_train_start()
        steps = self.data.num_envs * self.data.rollout_steps
        rollouts = self.data.total_steps // (steps * self.trainer.world_size)
        planned = rollouts * self.update_epochs * -(-steps // self.minibatch_size)
        losses = Losses(self.agent, self.objectives)
        self.update = choose_update(self, losses, self.max_grad_norm, self.compile_update, planned)


def _own(part: Part) -> Part:
    """The defaults stand in the signature for the command line to read; each PPO gets a copy."""
    defaults = inspect.signature(PPO.__init__).parameters.values()
    return copy.deepcopy(part) if any(part is default.default for default in defaults) else part
