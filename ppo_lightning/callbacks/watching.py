"""Completes a call of ``logger.watch(model)``, which may come before the networks exist."""

from typing import TYPE_CHECKING

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.callbacks.stock import steps_per_update
from ppo_lightning.errors import warn
from ppo_lightning.runtime import private

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy


def watch_new_networks(trainer: Trainer, module: "OnPolicy") -> None:
    """W&B keeps no record of the call's options, so histograms come once for each update."""
    hooks = private.wandb_hooks(module)
    if hooks is None or private.wandb_hooks(module.agent) is not None:
        return
    missed = []
    if not any(hook.startswith("gradients/") and "agent." in hook for hook in hooks):
        missed.append("gradients")
    if any(hook.startswith("parameters/") for hook in hooks):  # logged when its forward runs
        missed.append("parameters")
    if not missed:
        return
    logger = next((each for each in trainer.loggers if isinstance(each, WandbLogger)), None)
    if logger is None:
        warn("wandb.watch came before the networks existed; call model.build(data) before it.")
        return
    log = "all" if len(missed) == 2 else missed[0]
    logger.experiment.watch(module.agent, log=log, log_freq=steps_per_update(module), idx=0)
    rank_zero_info(
        f"W&B watches the agent's {' and '.join(missed)} once for each update. For other options, "
        "call model.build(data) and then watch model.agent."
    )
