"""Making the optimiser, with the actor's parameters in a group apart from the rest."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ppo_lightning.errors import SettingError, first_line

OptimizerMaker = Callable[[Iterable[Any]], Optimizer]


def make_optimizer(
    make: OptimizerMaker,
    actor: Iterable[nn.Parameter],
    everything: Iterable[nn.Parameter],
    fuse: bool,
) -> Optimizer:
    acting = set(actor)
    roles: dict[str, list[nn.Parameter]] = {}
    for parameter in everything:
        if parameter.requires_grad:
            roles.setdefault("actor" if parameter in acting else "other", []).append(parameter)
    try:
        optimizer = make([{"params": group, "role": role} for role, group in roles.items()])
    except (TypeError, ValueError) as error:
        raise SettingError(f"cannot make the optimizer: {first_line(error)}") from error

    default = inspect.signature(type(optimizer)).parameters.get("lr")
    if default and default.default not in (default.empty, optimizer.defaults["lr"]):
        raise SettingError(
            f"the optimizer was given lr={optimizer.defaults['lr']}; set learning_rate instead, "
            "which schedules and warm-up work from"
        )
    if fuse and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in optimizer.param_groups:
            if group["fused"] is None and not group["foreach"]:
                group["fused"] = True
    return optimizer


def set_learning_rate(optimizer: Optimizer, rate: float, freeze_actor: bool) -> None:
    """Groups from an overridden ``configure_optimizers`` have no role, and keep their own rate."""
    for group in optimizer.param_groups:
        if "role" in group:
            group["lr"] = 0.0 if freeze_actor and group["role"] == "actor" else rate
