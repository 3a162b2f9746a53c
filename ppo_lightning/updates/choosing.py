"""Picking the fastest form of the update that bypasses nothing that the user has set up."""

from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden

from ppo_lightning.errors import SettingError
from ppo_lightning.updates.compiled import CompiledGradient, CompiledStep
from ppo_lightning.updates.eager import Update
from ppo_lightning.updates.losses import Losses

# Compiling takes tens of seconds, and saves about a millisecond on each optimiser step.
STEPS_THAT_REPAY_COMPILING = 20_000


def choose_update(
    module: LightningModule,
    losses: Losses,
    max_grad_norm: float | None,
    compile: bool | Literal["auto"],
    planned_steps: int,
    parts: int = 1,
) -> Update:
    """The choice rests on settings, never on the clock, so a resumed run chooses alike."""
    pays = planned_steps >= STEPS_THAT_REPAY_COMPILING and losses.agent.gains_from_compiling()
    if compile is False or (compile == "auto" and not pays):
        return Update(module, losses, max_grad_norm, parts)
    if reason := "gradients are accumulated" if parts > 1 else _needs_backward(module, losses):
        if compile is True:
            raise SettingError(f"compile=true, but {reason}. Use compile=auto or compile=false")
        rank_zero_info(f"The update runs eagerly, since {reason}.")
        return Update(module, losses, max_grad_norm, parts)
    form = CompiledStep if _only_plain_adam(module) else CompiledGradient
    rank_zero_info(
        f"Compiling the update ({form.description}); the first time takes about a minute."
    )
    return form(module, losses, max_grad_norm, required=compile is True)


def _needs_backward(module: LightningModule, losses: Losses) -> str | None:
    """Why the gradient has to come from a real ``backward`` call, if it has."""
    if getattr(module.trainer.precision_plugin, "scaler", None) is not None:
        return "16-mixed precision scales the loss"
    for hook in ("backward", "on_before_backward", "on_after_backward"):
        if _is_hooked(module, hook):
            return f"{hook} is overridden"
    known = set(losses.parameters())
    for parameter in (p for group in _optimizer(module).param_groups for p in group["params"]):
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return "a parameter has a gradient hook"
        if parameter not in known:
            return "a parameter belongs to neither the agent nor an objective"
    return None


def _only_plain_adam(module: LightningModule) -> bool:
    optimizer = _optimizer(module)
    first = optimizer.param_groups[0]
    return (
        type(optimizer) is torch.optim.Adam
        and not _is_hooked(module, "on_before_optimizer_step")
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and all(
            (group["betas"], group["eps"]) == (first["betas"], first["eps"])
            and not (group["weight_decay"] or group["amsgrad"] or group["maximize"])
            for group in optimizer.param_groups
        )
    )


def _optimizer(module: LightningModule) -> Any:
    return module.trainer.optimizers[0]


def _is_hooked(module: LightningModule, hook: str) -> bool:
    callbacks = module.trainer.callbacks if hasattr(Callback, hook) else []  # type: ignore[attr-defined]
    return is_overridden(hook, module, LightningModule) or any(
        is_overridden(hook, callback, Callback) for callback in callbacks
    )
