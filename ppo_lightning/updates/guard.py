"""The guard that keeps an update in step with a model that may change at any time."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.errors import SettingError
from ppo_lightning.updates.choosing import Choice, choose_form
from ppo_lightning.updates.plan import Plan


class Guard:
    """Holds an ``update``, and puts a new one in its place when that no longer fits the plan."""

    def __init__(self, plan: Plan) -> None:
        self.hooks = plan.engine.hooks(plan.optimizer)
        form, obstacle = choice = choose_form(plan, self.hooks)
        if obstacle and plan.must_compile:
            raise SettingError(f"compile=true, but {obstacle}. Use compile=auto or compile=false")
        if obstacle:
            rank_zero_info(f"The update runs eagerly, since {obstacle}.")
        self.plan, self.update = plan, form(plan)
        self.built_for = _situation(plan, choice)

    def follow(self, plan: Plan) -> None:
        self.hooks = plan.engine.hooks(plan.optimizer)
        form, obstacle = choice = choose_form(plan, self.hooks)
        self.plan, now = plan, _situation(plan, choice)
        if now != self.built_for:
            if obstacle:
                rank_zero_info(f"The update now runs eagerly, since {obstacle}.")
            before, self.update = self.update, form(plan._replace(must_compile=False))
            self.update.epochs, self.built_for = before.epochs, now
        self.update.max_grad_norm = plan.max_grad_norm
        self.update.refresh()

    def trains_the_same(self) -> bool:
        """A check that is cheap enough for every epoch."""
        return bool(_trained(self.plan) == self.built_for[0])


def _situation(plan: Plan, choice: Choice) -> tuple[Any, ...]:
    """What an update is made for. A graph watches by itself whatever else it reads."""
    losses = plan.losses.agent, plan.losses.names, plan.losses.components
    modes = plan.mode, plan.pass_mode
    return _trained(plan), losses, plan.optimizer, plan.accumulation, modes, choice


def _trained(plan: Plan) -> list[tuple[Any, ...]]:
    return [(id(each), each.shape, each.dtype, each.is_contiguous()) for each in plan.trained()]
