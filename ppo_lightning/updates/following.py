"""The update, kept in step with a model and an optimiser that may change at any time."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.runtime import private
from ppo_lightning.updates import choosing
from ppo_lightning.updates.compiled import CompiledGradient
from ppo_lightning.updates.eager import Update
from ppo_lightning.updates.optimizers import all_parameters


class Following:
    """Stands for an ``Update``, and puts a new one in its place when that no longer fits.

    It looks before each update, and before each step if a hook of the user's runs between them.
    """

    def __init__(self, module: Any, planned_steps: int) -> None:
        self.module = module
        self.planned_steps = planned_steps
        losses, _ = module.optimized()
        self.form = choosing.choose_update(
            module,
            losses,
            module.max_grad_norm,
            module.compile_update,
            planned_steps,
            module.accumulation,
        )
        self.built_for = self._situation(losses)
        self.hooked = False

    def __getattr__(self, name: str) -> Any:
        if name == "form":  # a copy that is still being filled
            raise AttributeError(name)
        return getattr(self.form, name)

    def run_epoch(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> None:
        if not self.form.epochs or self._trained() != self.built_for["the trained parameters"]:
            self.follow()
            self.hooked = choosing.is_hooked_between_steps(self.module)
        if not self.hooked:
            self.form.max_grad_norm = self.module.max_grad_norm
            self.form.run_epoch(samples, minibatches)
            return
        self.form.epochs.append([])
        for indices in minibatches:
            self.follow()
            self.form.run_steps(samples, [indices])

    def follow(self) -> None:
        losses, _ = self.module.optimized()
        now = self._situation(losses)
        if changed := [name for name in now if now[name] != self.built_for[name]]:
            before, self.built_for = self.form, now
            self.form = self._remake(losses, now["the optimiser's settings or hooks"], changed[0])
            self.form.epochs = before.epochs
        self.form.max_grad_norm = self.module.max_grad_norm
        self.form.refresh()

    def _situation(self, losses: Any) -> dict[str, Any]:
        """What an update is made for, under the names that a message gives."""
        module = self.module
        choice = choosing.choose_form(
            module, losses, module.compile_update, self.planned_steps, module.accumulation
        )
        return {
            "the objectives": (losses.names, list(losses.objectives)),
            "the optimiser": module.trainer.optimizers[0],
            "the trained parameters": self._trained(),
            "the layers' hooks": private.forward_hooks(losses),
            "accumulation": module.accumulation,
            "the optimiser's settings or hooks": choice,
        }

    def _trained(self) -> list[tuple[Any, ...]]:
        parameters = all_parameters(self.module.trainer.optimizers[0])
        trained = (each for each in parameters if each.requires_grad)
        return [(id(each), each.shape, each.dtype, each.is_contiguous()) for each in trained]

    def _remake(self, losses: Any, choice: choosing.Choice, changed: str) -> Update:
        module, (form, obstacle) = self.module, choice
        if issubclass(form, CompiledGradient):
            rank_zero_info(
                f"Compiling the update again ({form.description}), after a change of {changed}."
            )
            return form(module, losses, module.max_grad_norm, required=False)
        if obstacle:
            rank_zero_info(f"The update now runs eagerly, since {obstacle}.")
        return Update(module, losses, module.max_grad_norm, module.accumulation)
