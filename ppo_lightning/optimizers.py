"""Making the optimiser, with the actor's parameters in a group apart from the rest."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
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


def set_learning_rate(optimizer: Optimizer, rate: float, freeze_actor: bool) -> float:
    """Returns the rate in force. Groups from an overridden ``configure_optimizers`` keep theirs."""
    if "role" not in optimizer.param_groups[0]:
        return float(optimizer.param_groups[0]["lr"])
    for group in optimizer.param_groups:
        if "role" in group:
            group["lr"] = 0.0 if freeze_actor and group["role"] == "actor" else rate
    return rate


@contextmanager
def frozen(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def require_steerable(trainer: Trainer, steered: bool) -> None:
    """Refuse an overridden ``configure_optimizers`` that would be partly ignored."""
    if len(trainer.optimizers) != 1 or trainer.lr_scheduler_configs:
        raise SettingError(
            "configure_optimizers must return one optimizer and no scheduler; use schedules"
        )
    if steered and "role" not in trainer.optimizers[0].param_groups[0]:
        raise SettingError(
            "a learning-rate schedule and critic warm-up need PPO's own parameter groups; pass "
            "optimizer instead of overriding configure_optimizers"
        )
