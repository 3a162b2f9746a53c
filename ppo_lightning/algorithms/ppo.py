"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347)."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict

from ppo_lightning.advantages import GAE, AdvantageEstimator
from ppo_lightning.agents import ActorCritic, Agent
from ppo_lightning.algorithms.on_policy import OnPolicy
from ppo_lightning.batch import minibatches
from ppo_lightning.errors import require_positive, require_range
from ppo_lightning.objectives import ClipLoss, EntropyBonus, Objective, ValueLoss
from ppo_lightning.runtime.recorded import own_copy
from ppo_lightning.schedules import Schedule
from ppo_lightning.streams import Stream
from ppo_lightning.tracing import Compile
from ppo_lightning.transforms import Transform
from ppo_lightning.updates.optimizers import OptimizerMaker


class PPO(OnPolicy):
    """Proximal policy optimisation, composed of swappable components.

    Args:
        agent: The networks.
        transforms: Changes to each rollout before advantages are estimated, such as ScaleRewards.
        estimator: How advantages are estimated. Gamma is set here.
        policy_loss: The actor's objective.
        value_loss: The critic's objective. With None, no critic is built.
        entropy: The entropy bonus, or None.
        extra_objectives: More objectives, each under the name that prefixes its metrics.
        streams: More rewards, such as a Constraint on a cost, each under its signal's name.
        optimizer: The optimiser's class, or a function from parameters to an optimiser.
        learning_rate: Usually 1e-4 to 1e-3.
        schedules: A schedule for ``learning_rate``, or for a coefficient named like
            ``policy_loss/epsilon``.
        update_epochs: Passes over each rollout. Usually 3 to 20.
        minibatch_size: Steps in each optimiser step, in each process.
        accumulation: Each minibatch is cut into this many micro-batches, to save memory.
        max_grad_norm: The gradient is shrunk to this norm. None leaves it as it is.
        max_kl: An update ends early after an epoch whose mean KL is above this.
        normalize_advantages: Give each rollout's advantages mean 0 and deviation 1.
        recompute_advantages: Estimate again before each epoch, with the critic as it is then.
        critic_warmup_steps: The actor stays as it is for this many environment steps.
        compile: Compile the update. ``traced`` runs its graph with no compiler, and ``auto`` does
            whichever pays. ``captured`` makes it a CUDA graph.
    """

    def training_step(self, rollout: TensorDict, batch_idx: int) -> None:
        """One iteration of the paper's Algorithm 1. The data module has run the policy."""
        warming_up = self.env_steps < self.critic_warmup_steps
        rate = self.set_learning_rate(freeze_actor=warming_up)
        batch = self.estimate(self.prepare(rollout))

        metrics: dict[str, float] = {}
        if self.has_valid_steps(batch):
            samples = self.samples(batch)
            for epoch in range(self.update_epochs):
                if epoch > 0 and self.recompute_advantages:
                    samples = self.samples(self.estimate(batch, fresh_values=True))
                indices = minibatches(samples, self.minibatch_size, self.shuffling)
                self.update.run_epoch(samples, indices)
                if self.max_kl is not None and self.update.epoch_kl() > self.max_kl:
                    break
            metrics = self.diagnose(batch) | self.update.finish() | {"update/learning_rate": rate}
        self.conclude(batch, metrics, adapt=bool(metrics) and not warming_up)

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
        streams: dict[str, Stream] | None = None,
        optimizer: OptimizerMaker = torch.optim.Adam,
        learning_rate: float = 1e-3,
        schedules: dict[str, Schedule] | None = None,
        update_epochs: int = 10,
        minibatch_size: int = 256,
        accumulation: int = 1,
        max_grad_norm: float | None = 0.5,
        max_kl: float | None = None,
        normalize_advantages: bool = True,
        recompute_advantages: bool = False,
        critic_warmup_steps: int = 0,
        compile: Compile = "auto",
    ) -> None:
        require_range("critic_warmup_steps", critic_warmup_steps, 0)
        require_range("accumulation", accumulation, 1)
        if max_kl is not None:
            require_positive("max_kl", max_kl)
        super().__init__(
            own_copy(PPO, agent),
            transforms,
            own_copy(PPO, estimator),
            {
                "policy_loss": own_copy(PPO, policy_loss),
                "value_loss": own_copy(PPO, value_loss),
                "entropy": own_copy(PPO, entropy),
            },
            schedules,
            normalize_advantages,
            extra_objectives=extra_objectives,
            streams=streams,
        )
        self.set_optimization(
            optimizer, learning_rate, update_epochs, minibatch_size, max_grad_norm, compile
        )
        self.accumulation = accumulation
        self.max_kl = max_kl
        self.recompute_advantages = recompute_advantages
        self.critic_warmup_steps = critic_warmup_steps

    @classmethod
    def stock_class(cls) -> type[OnPolicy]:
        return PPO
