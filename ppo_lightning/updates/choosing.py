"""Picking the fastest form of the update that bypasses nothing that the user has set up."""

from typing import NamedTuple

import torch

from ppo_lightning.runtime import private, processes
from ppo_lightning.updates.eager import Update
from ppo_lightning.updates.engines import BACKWARD_HOOKS
from ppo_lightning.updates.plan import Plan
from ppo_lightning.updates.traced import TracedGradient, TracedStep


class Choice(NamedTuple):
    form: type[Update]
    #: Why the update is not traced, although the settings ask for that.
    obstacle: str | None = None


def choose_form(plan: Plan, hooks: list[str]) -> Choice:
    """The choice rests on settings, never on the clock, so a resumed run chooses alike."""
    if plan.mode is None:
        return Choice(Update)
    if obstacle := _obstacle(plan, hooks):
        return Choice(Update, obstacle)
    in_one_graph = plan.accumulation == 1 and not hooks and _is_plain_adam(plan)
    return Choice(TracedStep if in_one_graph else TracedGradient)


def _obstacle(plan: Plan, hooks: list[str]) -> str | None:
    """Why the gradient has to come from a real ``backward`` call, if it has."""
    if plan.losses.agent is not None and plan.losses.agent.compile_obstacle:
        return plan.losses.agent.compile_obstacle
    is_split = plan.accumulation > 1 or processes.count() > 1
    if is_split and set(plan.losses.means()) - {"tokens"}:
        return "a mean over responses, or by a constant, spans micro-batches or processes"
    if plan.engine.scaler is not None:
        return "16-mixed precision scales the loss"
    for hook in filter(hooks.__contains__, BACKWARD_HOOKS):
        return f"{hook} is overridden"
    if private.has_backward_hooks(plan.losses):
        return "a layer has a backward hook"
    trained = plan.trained()
    if not trained:
        return "every parameter is frozen"
    if len({parameter.dtype for parameter in trained}) > 1:
        return "the parameters are of several types"
    if any(map(private.has_gradient_hooks, trained)):
        return "a parameter has a gradient hook"
    return None


def _is_plain_adam(plan: Plan) -> bool:
    """Whether one Adam, over one vector, would do just what the optimiser does."""
    optimizer = plan.optimizer
    if type(optimizer) is not torch.optim.Adam:
        return False
    first = optimizer.param_groups[0]
    alike = all(
        (tuple(group["betas"]), group["eps"]) == (tuple(first["betas"]), first["eps"])
        and not (group["weight_decay"] or group["amsgrad"] or group["maximize"])
        for group in optimizer.param_groups
    )
    states = (optimizer.state.get(parameter, {}) for parameter in plan.trained())
    return alike and len({int(state.get("step", 0)) for state in states}) == 1
