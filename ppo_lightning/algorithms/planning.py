"""From an algorithm's settings to what its learners do, and whether they are compiled."""

from functools import partial
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from ppo_lightning.algorithms.coefficients import LEARNING_RATE
from ppo_lightning.callbacks.stock import steps_per_update
from ppo_lightning.tracing import MODES, Mode, mode_for
from ppo_lightning.updates import Learner, optimizers
from ppo_lightning.updates.engines import TrainerEngine
from ppo_lightning.updates.learner import PlannedLearner
from ppo_lightning.updates.plan import Plan

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

# Compiling takes tens of seconds, and saves under a millisecond on each optimiser step.
STEPS_THAT_REPAY_COMPILING = 20_000
# Compiling the passes takes as long again, and saves two milliseconds on each rollout.
ROLLOUTS_THAT_REPAY_COMPILING = 20_000


def own_optimizer(module: "OnPolicy") -> Optimizer:
    """The one that the Trainer holds."""
    # With a GradScaler, a fused optimiser would show hooks gradients that are still scaled.
    fuse = getattr(module.trainer.precision_plugin, "scaler", None) is None
    groups = optimizers.groups_by_role(set(module.agent.actor_parameters()), module.optimized()[1])
    named = dict(module.named_parameters())
    return optimizers.make_optimizer(module.optimizer, groups, named, fuse, module.learning_rate)


def own_learner(module: "OnPolicy") -> Learner:
    """The one that steps the Trainer's optimiser."""
    steered = LEARNING_RATE in module.schedules or module.critic_warmup_steps > 0
    optimizers.require_usable_optimizer(module.trainer, steered)
    return PlannedLearner(engine_of(module), partial(_plan, module))


def engine_of(module: "OnPolicy") -> TrainerEngine:
    return TrainerEngine(module, module.shuffling, _mode(module))


def _plan(module: "OnPolicy") -> Plan:
    module.find_components()  # a hook between two steps may have replaced a component
    return Plan(
        module.update.engine,
        module.optimized()[0],
        module.trainer.optimizers[0],
        module.max_grad_norm,
        module.accumulation,
        _mode(module),
        module.compile_update is True,
        mode_for(module.compile_update, _rollouts(module) >= ROLLOUTS_THAT_REPAY_COMPILING),
    )


def _mode(module: "OnPolicy") -> Mode | None:
    wish = getattr(module, "compile_update", False)
    if wish != "auto":
        return MODES[wish]
    if not module.agent.gains_from_compiling():
        return None
    planned = _rollouts(module) * steps_per_update(module)
    return mode_for(wish, planned >= STEPS_THAT_REPAY_COMPILING)


def _rollouts(module: "OnPolicy") -> int:
    steps = module.data.rows * module.data.rollout_steps * module.trainer.world_size
    return module.data.total_steps // steps
