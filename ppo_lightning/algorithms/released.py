"""Methods of the first release that ``training_step`` no longer calls.

A subclass may still call them. If it overrides one, the override runs in place of the steps that
the method stands for, so that it is not passed over in silence.
"""

from typing import TYPE_CHECKING, Any

from tensordict import TensorDict

from ppo_lightning.errors import ContractError

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy


def prepare(self: "OnPolicy", rollout: TensorDict) -> TensorDict:
    """``apply_schedules``, ``annotate_rollout`` and ``apply_transforms``."""
    _step(self, "apply_schedules")()
    return _step(self, "apply_transforms")(_step(self, "annotate_rollout")(rollout))


def conclude(
    self: "OnPolicy", batch: TensorDict, update_metrics: dict[str, float], adapt: bool
) -> None:
    """``record_update``, ``adapt_parts``, ``move_normalizers`` and ``finish_rollout``."""
    _step(self, "record_update")(update_metrics)
    if adapt:
        _step(self, "adapt_parts")()
    _step(self, "move_normalizers")(batch)
    _step(self, "finish_rollout")()


def descended(self: "OnPolicy") -> Any:
    """``optimized``."""
    return _step(self, "optimized")()


def _through_prepare() -> dict[str, Any]:
    return {
        "apply_schedules": lambda self: None,
        "annotate_rollout": lambda self, rollout: self.prepare(rollout),
        "apply_transforms": lambda self, batch: batch,
    }


def _through_conclude() -> dict[str, Any]:
    """Each step only notes its argument, until the last has them all."""

    def record_update(self: Any, metrics: dict[str, float]) -> None:
        self._noted = {"metrics": metrics, "adapt": False}

    def adapt_parts(self: Any) -> None:
        self._noted["adapt"] = True

    def move_normalizers(self: Any, batch: TensorDict) -> None:
        self._noted["batch"] = batch

    def finish_rollout(self: Any) -> None:
        noted, self._noted = self._noted, {}
        self.conclude(noted["batch"], noted["metrics"], noted["adapt"])

    steps = (record_update, adapt_parts, move_normalizers, finish_rollout)
    return {step.__name__: step for step in steps}


def _through_descended() -> dict[str, Any]:
    return {"optimized": lambda self: self.descended()}


DETOURS = {prepare: _through_prepare, conclude: _through_conclude, descended: _through_descended}


def honour_overrides(cls: Any) -> None:
    for method, detour in DETOURS.items():
        if getattr(cls, method.__name__) is method:
            continue
        for name, step in detour().items():
            usual = getattr(cls, name)
            if hasattr(usual, "in_place_of"):
                continue
            if not usual.__module__.startswith("ppo_lightning."):
                raise ContractError(
                    f"{cls.__name__} overrides both {method.__name__} and {name}, which is one of "
                    f"its steps; move the change out of {method.__name__}"
                )
            step.in_place_of = usual
            setattr(cls, name, step)


def _step(module: Any, name: str) -> Any:
    """The step itself, and not a detour that would lead back here."""
    function = getattr(type(module), name)
    return getattr(function, "in_place_of", function).__get__(module)
