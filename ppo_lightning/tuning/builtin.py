"""The built-in search space. Each range holds the starting config's own value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ppo_lightning.tuning.ranges import Choices, Interval, Range, is_number

#: No rollout is made so long that a run would have fewer updates than this.
FEWEST_UPDATES = 16


@dataclass(frozen=True)
class Task:
    has_continuous_actions: bool
    is_language: bool
    rows: int  #: of a rollout, over all processes
    sequence_length: int | None  #: that the agent trains on; None for whole rows


def builtin_space(start: Mapping[str, Any], task: Task) -> dict[str, Range]:
    """Over those of the usual settings that ``start`` has."""
    space: dict[str, Range] = {}
    if is_number(rate := start.get("model.learning_rate")) and rate:
        low, high = (float(f"{end:.3g}") for end in (rate / 5, rate * 5))
        space["model.learning_rate"] = Interval(low, high, log=True)
    usual = _of_objective(start)
    if not task.is_language:  # whose episodes are short, and whose sizes are set by memory
        usual |= _of_estimator() | _of_exploration(start, task) | _of_sizes(start, task)
    for name, values in usual.items():
        if is_number(own := start.get(name)) and len(choices := {own, *values}) > 1:
            space[name] = Choices(sorted(choices))
    return space


def _of_objective(start: Mapping[str, Any]) -> dict[str, Sequence[float]]:
    kl = [0.003, 0.01, 0.03]
    usual: dict[str, Sequence[float]] = {"model.max_kl": kl, "model.policy_loss.target_kl": kl}
    if start.get("model.policy_loss") == "ClipLoss":
        usual["model.policy_loss.epsilon"] = [0.1, 0.2, 0.3, 0.4]
    if start.get("model.policy_loss") == "FixedKLLoss":
        usual["model.policy_loss.beta"] = [0.3, 1.0, 3.0, 10.0]
    return usual


def _of_estimator() -> dict[str, Sequence[float]]:
    return {
        "model.estimator.gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.9999],
        "model.estimator.gae_lambda": [0.8, 0.9, 0.95, 0.98, 1.0],
    }


def _of_exploration(start: Mapping[str, Any], task: Task) -> dict[str, Sequence[float]]:
    """A Gaussian's entropy has no bound, so a bonus that suits choices would blow up its noise."""
    usual: dict[str, Sequence[float]] = {"model.entropy.weight": [0.0, 0.001, 0.003, 0.01]}
    if not task.has_continuous_actions:
        return {"model.entropy.weight": [0.0, 0.001, 0.003, 0.01, 0.03, 0.1]}
    keeps_its_noise = start.get("init_from") and not start.get("reset_noise")
    if start.get("model.agent.continuous_head") != "beta" and not keeps_its_noise:
        usual["model.agent.initial_log_std"] = [-1.5, -1.0, -0.5, 0.0, 0.5]
    return usual


def _of_sizes(start: Mapping[str, Any], task: Task) -> dict[str, Sequence[float]]:
    steps, size = start.get("data.rollout_steps"), start.get("model.minibatch_size")
    epochs = start.get("model.update_epochs", 1)
    # One epoch is what makes A2C and REINFORCE what they are.
    if not (steps and size and task.sequence_length) or epochs == 1:
        return {}
    longest = start.get("data.total_steps", 0) / FEWEST_UPDATES / task.rows
    unit = task.sequence_length
    return {
        "model.update_epochs": [epochs // 2, epochs * 2],
        "model.minibatch_size": _multiples(size, [0.5, 2], unit, steps * task.rows),
        "data.rollout_steps": _multiples(steps, [0.25, 0.5, 2, 4], unit, max(longest, steps)),
    }


def _multiples(own: int, factors: Sequence[float], unit: int, most: float) -> list[int]:
    sizes = [own * factor for factor in factors]
    return [int(size) for size in sizes if size % unit == 0 and size <= most]
