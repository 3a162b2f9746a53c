"""Picking the fastest form of the update that bypasses nothing that the user has set up."""

from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.errors import SettingError
from ppo_lightning.runtime import private, processes
from ppo_lightning.updates.compiled import CompiledGradient, CompiledStep
from ppo_lightning.updates.eager import Update
from ppo_lightning.updates.losses import Losses
from ppo_lightning.updates.optimizers import all_parameters

# Compiling takes tens of seconds, and saves about a millisecond on each optimiser step.
STEPS_THAT_REPAY_COMPILING = 20_000
BACKWARD_HOOKS = ("backward", "on_before_backward", "on_after_backward")


class Choice(NamedTuple):
    form: type[Update]
    #: Why the update is not compiled, although the settings ask for that.
    obstacle: str | None = None


def choose_update(
    module: LightningModule,
    losses: Losses,
    max_grad_norm: float | None,
    compile: bool | Literal["auto"],
    planned_steps: int,
    parts: int = 1,
) -> Update:
    form, obstacle = choose_form(module, losses, compile, planned_steps, parts)
    if obstacle and compile is True:
        raise SettingError(f"compile=true, but {obstacle}. Use compile=auto or compile=false")
    if obstacle:
        rank_zero_info(f"The update runs eagerly, since {obstacle}.")
    if not issubclass(form, CompiledGradient):
        return Update(module, losses, max_grad_norm, parts)
    rank_zero_info(
        f"Compiling the update ({form.description}); the first time takes about a minute."
    )
    return form(module, losses, max_grad_norm, required=compile is True)


def choose_form(
    module: LightningModule,
    losses: Losses,
    compile: bool | Literal["auto"],
    planned_steps: int,
    parts: int,
) -> Choice:
    """The choice rests on settings, never on the clock, so a resumed run chooses alike."""
    if compile is False:
        return Choice(Update)
    if compile == "auto":
        long_run = planned_steps >= STEPS_THAT_REPAY_COMPILING
        if not (long_run and losses.agent.gains_from_compiling()):
            return Choice(Update)
    obstacle = _needs_pieces(losses, parts) or _needs_backward(module, losses)
    if obstacle:
        return Choice(Update, obstacle)
    return Choice(CompiledStep if _only_plain_adam(module) else CompiledGradient)


def is_hooked_between_steps(module: LightningModule) -> bool:
    """Whether the user's code runs inside an update, where it may change anything."""
    hooks = (*BACKWARD_HOOKS, "on_before_optimizer_step")
    return private.has_step_hooks(_optimizer(module)) or any(_is_hooked(module, h) for h in hooks)


def _needs_pieces(losses: Losses, parts: int) -> str | None:
    if parts > 1:
        return "gradients are accumulated"
    if processes.count() > 1 and set(losses.means()) - {"tokens"}:
        return "a mean over responses, or by a constant, spans several processes"
    return None


def _needs_backward(module: LightningModule, losses: Losses) -> str | None:
    """Why the gradient has to come from a real ``backward`` call, if it has."""
    if getattr(module.trainer.precision_plugin, "scaler", None) is not None:
        return "16-mixed precision scales the loss"
    for hook in BACKWARD_HOOKS:
        if _is_hooked(module, hook):
            return f"{hook} is overridden"
    if private.has_backward_hooks(losses):
        return "a layer has a backward hook"
    known, trained = set(map(id, private.parameters_in(losses))), _trained(module)
    if not trained:
        return "every parameter is frozen"
    if len({parameter.dtype for parameter in trained}) > 1:
        return "the parameters are of several types"
    if any(map(private.has_gradient_hooks, trained)):
        return "a parameter has a gradient hook"
    if not known.issuperset(map(id, trained)):
        return "a parameter belongs to neither the agent nor an objective"
    return None


def _only_plain_adam(module: LightningModule) -> bool:
    """Whether one Adam, over one vector, would do just what the optimiser does."""
    optimizer = _optimizer(module)
    if type(optimizer) is not torch.optim.Adam or is_hooked_between_steps(module):
        return False
    first = optimizer.param_groups[0]
    alike = all(
        (tuple(group["betas"]), group["eps"]) == (tuple(first["betas"]), first["eps"])
        and not (group["weight_decay"] or group["amsgrad"] or group["maximize"])
        for group in optimizer.param_groups
    )
    states = (optimizer.state.get(parameter, {}) for parameter in _trained(module))
    return alike and len({int(state.get("step", 0)) for state in states}) == 1


def _trained(module: LightningModule) -> list[torch.nn.Parameter]:
    return [each for each in all_parameters(_optimizer(module)) if each.requires_grad]


def _optimizer(module: LightningModule) -> Any:
    return module.trainer.optimizers[0]


def _is_hooked(module: LightningModule, hook: str) -> bool:
    """As Lightning's ``is_overridden``, at a cost that suits a check before every update."""
    owners: list[tuple[Any, type]] = [(module, LightningModule)]
    if hasattr(Callback, hook):
        owners += [(each, Callback) for each in module.trainer.callbacks]  # type: ignore[attr-defined]
    return any(
        getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook)
        for owner, base in owners
    )
