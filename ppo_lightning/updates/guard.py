"""The recompile guard: it keeps an update in step with a model that may change at any time."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.errors import SettingError
from ppo_lightning.runtime import private
from ppo_lightning.updates.choosing import Choice, choose_form
from ppo_lightning.updates.eager import Update
from ppo_lightning.updates.plan import Plan

TRAINED = "the trained parameters"


class Guard:
    """Holds an ``update``, and puts a new one in its place when that no longer fits the plan."""

    def __init__(self, plan: Plan) -> None:
        form, obstacle = choice = choose_form(plan)
        if obstacle and plan.must_compile:
            raise SettingError(f"compile=true, but {obstacle}. Use compile=auto or compile=false")
        if obstacle:
            rank_zero_info(f"The update runs eagerly, since {obstacle}.")
        if form is not Update:
            rank_zero_info(
                f"Compiling the update ({form.description}); the first time takes about a minute."
            )
        self.plan, self.update = plan, form(plan)
        self.built_for = _situation(plan, choice)

    def follow(self, plan: Plan) -> None:
        form, obstacle = choice = choose_form(plan)
        self.plan, now = plan, _situation(plan, choice)
        if changed := [name for name in now if now[name] != self.built_for[name]]:
            if obstacle:
                rank_zero_info(f"The update now runs eagerly, since {obstacle}.")
            elif form is not Update:
                rank_zero_info(
                    f"Compiling the update again ({form.description}), after a change of "
                    f"{changed[0]}."
                )
            before, self.update = self.update, form(plan._replace(must_compile=False))
            self.update.epochs, self.built_for = before.epochs, now
        self.update.max_grad_norm = plan.max_grad_norm
        self.update.refresh()

    def trains_the_same(self) -> bool:
        """A check that is cheap enough for every epoch."""
        return bool(_trained(self.plan) == self.built_for[TRAINED])


def _situation(plan: Plan, choice: Choice) -> dict[str, Any]:
    """What an update is made for, under the names that a message gives."""
    return {
        "the objectives": (plan.losses.names, plan.losses.components),
        "the optimiser": plan.optimizer,
        TRAINED: _trained(plan),
        "the layers' hooks": private.forward_hooks(plan.losses),
        "accumulation": plan.accumulation,
        "the optimiser's settings or hooks": choice,
    }


def _trained(plan: Plan) -> list[tuple[Any, ...]]:
    return [(id(each), each.shape, each.dtype, each.is_contiguous()) for each in plan.trained()]
