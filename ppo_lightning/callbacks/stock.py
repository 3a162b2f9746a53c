"""What of Lightning's own cannot work with on-policy training, and what to use in its place."""

import math
import os
from typing import TYPE_CHECKING

from lightning.pytorch import Trainer, callbacks, strategies
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.model_helpers import is_overridden

from ppo_lightning.errors import SettingError, warn
from ppo_lightning.runtime import private, slurm
from ppo_lightning.updates.fsdp2 import FSDP2Strategy

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
REFUSED_STRATEGIES = (
    strategies.FSDPStrategy,
    strategies.DeepSpeedStrategy,
    strategies.ModelParallelStrategy,
    strategies.XLAStrategy,
    strategies.SingleDeviceXLAStrategy,
)
REFUSED_CALLBACKS = {
    callbacks.BatchSizeFinder: "a batch is a rollout; set num_envs and minibatch_size",
    callbacks.LearningRateFinder: "PPO's loss does not show a good rate; compare rates in a study",
    callbacks.GradientAccumulationScheduler: "use the model's accumulation",
    callbacks.StochasticWeightAveraging: "it needs a scheduler and a fixed data set; use "
    "WeightAveraging or EMAWeightAveraging",
    callbacks.ModelPruning: "it renames weights, and checkpoints could then not rebuild the agent; "
    "prune the agent that load_policy gives",
    callbacks.SpikeDetection: "a rollout has many losses; the health checks watch KL, and a loss "
    "that is not finite stops the run; leave it out",
}
#: Others say so themselves, by a ``sharding_obstacle``.
UNSHARDABLE: dict[type, str] = {
    callbacks.WeightAveraging: "it copies the whole model",
    callbacks.OnExceptionCheckpoint: "saving needs every process, and only one may have failed",
}


def require_supported_trainer(trainer: Trainer, module: "OnPolicy") -> None:
    if isinstance(trainer.strategy, FSDP2Strategy):
        require_shardable(trainer, module, trainer.datamodule)  # type: ignore[attr-defined]
    elif isinstance(trainer.strategy, REFUSED_STRATEGIES):
        raise SettingError(
            f"{type(trainer.strategy).__name__} is not supported: the update averages its own "
            "gradients. Use strategy='ddp'; or for a language model strategy='fsdp2', which is a "
            "ModelParallelStrategy that keeps the processes in step and writes whole checkpoints"
        )
    asked = trainer.num_devices * trainer.num_nodes
    by_slurm = isinstance(private.cluster_environment(trainer), SLURMEnvironment)
    if by_slurm and asked not in (1, slurm.tasks()):
        raise SettingError(
            f"the Trainer asks for {asked} processes, and the SLURM job has {slurm.tasks()} "
            "tasks. Make --ntasks-per-node equal devices and start with srun, or pass "
            "plugins=LightningEnvironment() to have Lightning start them"
        )
    # Lightning takes a lone run's task number for its rank, and then logs nothing.
    if asked == 1 and "SLURM_PROCID" in os.environ:
        rank_zero_only.rank = 0  # type: ignore[attr-defined]
    if trainer.precision not in PRECISIONS:
        raise SettingError(
            f"precision={trainer.precision} is not supported; use one of {', '.join(PRECISIONS)}"
        )
    if trainer.predicting and not is_overridden("predict_step", module):
        raise SettingError(
            "trainer.predict has no data set to run over; use trainer.test for returns, or "
            "load_policy(path).predict for actions"
        )
    if trainer.training and (trainer.gradient_clip_val or trainer.accumulate_grad_batches != 1):
        raise SettingError(
            "the Trainer neither clips nor accumulates gradients here; use the model's "
            "max_grad_norm and accumulation"
        )
    if private.is_compiled(module):
        warn("torch.compile(model) traces the whole iteration, slowly; use PPO(compile=True).")
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        warn("overfit_batches has no effect: each rollout is collected anew.")


def require_shardable(trainer: Trainer, module: "OnPolicy", data: object) -> None:
    for owner in (*module.modules(), data, *trainer.callbacks):  # type: ignore[attr-defined]
        known = next((why for kind, why in UNSHARDABLE.items() if isinstance(owner, kind)), None)
        if obstacle := getattr(owner, "sharding_obstacle", known):
            raise SettingError(
                f"{type(owner).__name__} cannot run with strategy=fsdp2: {obstacle}. Leave it "
                "out, or use strategy=ddp"
            )
    if trainer.precision == "16-mixed":
        raise SettingError("precision=16-mixed cannot run with strategy=fsdp2; use bf16-mixed")


def require_supported_callbacks(trainer: Trainer, module: "OnPolicy") -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, reason in REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise SettingError(f"{type(callback).__name__} is not supported: {reason}")
        if isinstance(callback, callbacks.ThroughputMonitor):
            warn(
                "ThroughputMonitor logs against its own count of batches, and not env_steps. "
                "time/steps_per_second is logged without it."
            )
        if isinstance(callback, callbacks.ModelCheckpoint):
            _check_intervals(callback, module)


def steps_per_update(module: "OnPolicy") -> int:
    """The optimiser's steps on a whole rollout, unless ``max_kl`` ends the update early."""
    rows = module.data.rows * math.prod(each.rows_factor for each in module.transforms)
    steps = rows * module.data.rollout_steps
    minibatches = math.ceil(steps / getattr(module, "minibatch_size", steps))
    return int(getattr(module, "update_epochs", 1) * minibatches)


def _check_intervals(callback: callbacks.ModelCheckpoint, module: "OnPolicy") -> None:
    every, interval = private.checkpoint_intervals(callback)
    if interval is not None:
        warn(
            "ModelCheckpoint never saves by train_time_interval under manual optimisation; use "
            "every_n_epochs, which counts rollouts, or run_folder's checkpoint_seconds."
        )
    steps = steps_per_update(module)
    if every % steps and steps % every:
        warn(
            f"ModelCheckpoint looks at every_n_train_steps={every} only between updates of {steps} "
            f"steps, so it saves every {math.lcm(every, steps)}; use every_n_epochs, which counts "
            "rollouts."
        )
