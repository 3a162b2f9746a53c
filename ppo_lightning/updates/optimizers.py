"""Making the optimiser, with the actor's parameters in a group apart from the rest."""

import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer

from ppo_lightning.errors import SettingError, first_line

OptimizerMaker = Callable[[Iterable[Any]], Optimizer]
#: Keys that we add to a group, where checkpoints keep them. See ``set_learning_rate``.
STARTS_AT, ASSIGNED, LAST_SET = "starting_lr", "assigned_lr", "last_set_lr"


def make_optimizer(
    make: OptimizerMaker,
    actor: Iterable[nn.Parameter],
    everything: Iterable[nn.Parameter],
    fuse: bool,
    rate: float | None = None,
) -> Optimizer:
    acting = set(actor)
    try:
        optimizer = make(groups_by_role(acting, everything))
    except (TypeError, ValueError) as error:
        raise SettingError(
            f"cannot make the optimizer: {first_line(error)}; "
            "give a class, or a function that takes only the parameter groups"
        ) from error

    default = inspect.signature(type(optimizer)).parameters.get("lr")
    if default and default.default not in (default.empty, optimizer.defaults["lr"]):
        raise SettingError(
            f"the optimizer was given lr={optimizer.defaults['lr']}; set learning_rate instead, "
            "which schedules and warm-up work from"
        )
    for group in optimizer.param_groups:
        roles = {_role(parameter, acting) for parameter in group["params"]}
        group.setdefault("role", roles.pop() if len(roles) == 1 else "both")
        # A group that was given no rate holds the default itself; the user's may be equal to it.
        if group["lr"] is not optimizer.defaults["lr"]:
            group[STARTS_AT] = group["lr"]
        elif rate is not None:
            group["lr"] = rate
        group[LAST_SET] = group["lr"]
        fusable = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        if fuse and fusable and group["fused"] is None and not group["foreach"]:
            group["fused"] = True
    return optimizer


def groups_by_role(
    acting: Container[nn.Parameter], parameters: Iterable[nn.Parameter]
) -> list[dict[str, Any]]:
    roles: dict[str, list[nn.Parameter]] = {}
    for parameter in parameters:
        if parameter.requires_grad:
            roles.setdefault(_role(parameter, acting), []).append(parameter)
    return [{"params": group, "role": role} for role, group in roles.items()]


def _role(parameter: nn.Parameter, acting: Container[nn.Parameter]) -> str:
    return "actor" if parameter in acting else "other"


def set_learning_rate(
    optimizer: Optimizer,
    rate: float,
    freeze_actor: bool,
    scheduled: Callable[[float], float] = float,
) -> float:
    """Give each of our groups its rate for this rollout, and return the first group's.

    A rate that the ``optimizer`` function gave a group is ``scheduled`` from there. One that was
    assigned to a group since stays as it is, as do the rates of groups that the user made.
    """
    rates = []
    for group in optimizer.param_groups:
        if "role" not in group:
            rates.append(group["lr"])
            continue
        if group["lr"] != group.get(LAST_SET, group["lr"]):
            group[ASSIGNED] = group["lr"]
        if ASSIGNED in group:
            rates.append(group[ASSIGNED])
        else:
            rates.append(scheduled(group[STARTS_AT]) if STARTS_AT in group else rate)
        if freeze_actor and group["role"] == "both":
            raise SettingError(
                "critic warm-up needs the actor and the critic in groups apart; "
                "keep the groups that the optimizer function is given"
            )
        frozen = freeze_actor and group["role"] == "actor"
        group["lr"] = group[LAST_SET] = 0.0 if frozen else rates[-1]
    return float(rates[0])


def follows_learning_rate(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    return any("role" in group and not {STARTS_AT, ASSIGNED} & group.keys() for group in groups)


def all_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def match_layout(state: dict[str, Any], parameter: nn.Parameter) -> None:
    """A fused optimiser reads its state as it lies in memory, so it must lie as the weights do."""
    for key, value in state.items():
        alike = torch.is_tensor(value) and value.ndim > 1 and value.shape == parameter.shape
        if alike and value.stride() != parameter.stride():
            state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


@contextmanager
def frozen(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def require_usable_optimizer(trainer: Trainer, steered: bool) -> None:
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
