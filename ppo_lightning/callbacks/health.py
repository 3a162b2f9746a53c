import math
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch import Callback, Trainer

from ppo_lightning.agents.continuous_heads import WIDEST, Gaussian
from ppo_lightning.errors import warn

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

RATIO_ERROR = {"32-true": 0.01, "16-mixed": 0.1, "bf16-mixed": 0.5}
ROUNDING = (
    " Mixed precision can also do this to a deep network's rare actions, such as a language "
    "model's tokens. If so, the error vanishes with precision=32-true."
)
EXPLODED_KL = 1.0
HUGE_VALUE_LOSS = 1e6
#: A bound beyond this is a way to write infinity.
NO_BOUND = 1e15
STEPS_WITHOUT_AN_EPISODE = 30_000


class HealthChecks(Callback):
    """Warns once about each sign that a run is going wrong, with the likely cause."""

    def __init__(self) -> None:
        self.warned: set[str] = set()

    def on_train_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        for head in pl_module.agent.modules():
            if trainer.is_global_zero and isinstance(head, Gaussian) and _out_of_reach(head):
                self._warn(
                    "actions",
                    f"The action '{head.entry.name}' lies from {head.entry.low.min():g} to "
                    f"{head.entry.high.max():g}. Bounds beyond {WIDEST:g} count as none, so the "
                    "policy explores only around 0. Wrap it in RescaleAction, with finite bounds.",
                )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        if not trainer.is_global_zero:
            return
        metrics, data = pl_module.metrics, pl_module.data
        error = metrics.get("policy/first_ratio_error", 0)
        if error > RATIO_ERROR[str(trainer.precision)]:
            rounding = "" if trainer.precision == "32-true" else ROUNDING
            self._warn(
                "ratio",
                f"The first minibatch's probability ratio is {error:.2g} away from 1 before any "
                "weight has changed. The agent probably acts and scores differently: a mask, "
                f"recurrent state or normalisation that only one of them uses.{rounding}",
            )
        if (kl := metrics.get("policy/kl", 0)) > EXPLODED_KL:
            self._warn(
                "kl",
                f"KL has exploded: one update moved the policy by {kl:.2g}, where 0.01 to 0.1 is "
                "usual. Lower learning_rate or update_epochs, or set max_kl.",
            )
        loss = metrics.get("value_loss/loss", 0)
        if loss > HUGE_VALUE_LOSS and metrics.get("value/explained_variance", 1) < 0.1:
            self._warn(
                "values",
                f"The value loss is {loss:.2g}: returns are too large for the critic to reach, and "
                "it explains almost none of them. Give an ActorCritic its default value_head, or "
                "add ScaleRewards to the model's transforms.",
            )
        # Late in a run, a policy that has stopped exploring has more likely converged.
        early = pl_module.env_steps <= data.total_steps / 2
        entropy = metrics.get("policy/entropy", math.inf)
        if early and entropy < _collapsed_entropy(data.spaces.action):
            self._warn(
                "entropy",
                f"Entropy has collapsed to {entropy:.2g}, so exploring "
                "has stopped. Unless the task is solved, lower learning_rate or raise "
                "entropy.weight.",
            )
        steps_each = pl_module.env_steps // (data.rows * trainer.world_size)
        finished = pl_module.env_steps >= data.total_steps
        if "episode/return" not in metrics and (finished or steps_each >= STEPS_WITHOUT_AN_EPISODE):
            self._warn(
                "episodes",
                f"No episode has finished in {steps_each:,} steps of each environment, so there is "
                "no return to report. Train for longer, or give the environment a time limit: "
                "--data.env_kwargs.max_episode_steps=1000, or a game's own, such as max_cycles.",
            )
        if data.collector is not None and (finished or len(pl_module.episodes.latest) >= 20):
            for name in sorted(data.collector.totals.unreported):
                self._warn(name, f"signals names '{name}', but no step's info has had it so far.")
        if finished and "episode/return" in metrics:
            for key in getattr(data, "info_keys", ()):
                values = [episode.get(f"info/{key}", 0) for episode in pl_module.episodes.latest]
                if all(map(math.isnan, values)):
                    self._warn(key, f"info_keys names '{key}', but no recent episode reported it.")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            warn(message)


def _out_of_reach(head: Gaussian) -> bool:
    low, high = (bound.astype(float) for bound in (head.entry.low, head.entry.high))
    unscaled = (low <= -WIDEST) | (high >= WIDEST)
    wide = np.maximum(-low, high) < NO_BOUND
    explores_widely = bool(head.log_std.max() > math.log(WIDEST / 100))
    return bool((unscaled & (wide | (low > 3) | (high < -3))).any()) and not explores_widely


def _collapsed_entropy(action: Any) -> float:
    """Near certainty for a choice, and a deviation of 0.005 for a continuous number."""
    return float(sum(0.005 if entry.categorical else -3.9 * entry.size for entry in action))
