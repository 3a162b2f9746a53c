"""Arithmetic on a whole rollout, around the estimator and the update."""

from collections.abc import Iterable
from statistics import fmean

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.advantages import AdvantageEstimator
from ppo_lightning.agents.base import Agent
from ppo_lightning.agents.passes import Passes
from ppo_lightning.batch import (
    by_team,
    require_keys,
    unpack,
    valid_rows,
    valid_steps,
    without_reused,
)
from ppo_lightning.runtime import processes
from ppo_lightning.runtime.moments import pooled_moments
from ppo_lightning.spaces import Spaces
from ppo_lightning.transforms import Transform
from ppo_lightning.transforms.base import shape_after
from ppo_lightning.transforms.standardizing import standardized


def add_next_images(spaces: Spaces, batch: TensorDict) -> None:
    """Collectors keep a next image only where it is not also the next step's observation."""
    now, following = (
        unpack(batch[key], "observation") for key in ("observation", "next_observation")
    )
    for entry in spaces.observation:
        if entry.is_image:
            goes_on = ~batch["done"][:, :-1].reshape(len(batch), -1, *[1] * len(entry.shape))
            earlier = following[entry.name][:, :-1]
            earlier.copy_(torch.where(goes_on, now[entry.name][:, 1:], earlier))


def annotated(agent: Agent, rollout: TensorDict, has_critic: bool) -> TensorDict:
    batch = agent.annotate(rollout)
    keys = ["old_log_prob", "old_value", "next_value"] if has_critic else ["old_log_prob"]
    require_keys(f"{type(agent).__name__}.annotate", batch, keys, rollout.batch_size)
    return batch


def transformed(transforms: Iterable[Transform], gamma: float, batch: TensorDict) -> TensorDict:
    shape = batch.batch_size
    for transform in transforms:
        batch, shape = transform(batch, gamma), shape_after(transform, shape)
        require_keys(f"{type(transform).__name__}.forward", batch, ["reward"], shape)
    return batch


def estimated(estimator: AdvantageEstimator, batch: TensorDict) -> TensorDict:
    result, keys = estimator(batch.copy()), ["advantage", "value_target"]
    require_keys(f"{type(estimator).__name__}.forward", result, keys, batch.batch_size)
    if "valid" in batch.keys():
        result["valid"] = valid_steps(result) & batch["valid"]
    return result


def with_earlier_values(fresh: TensorDict, first: TensorDict, streams: Iterable[str]) -> TensorDict:
    """A value is clipped around the one that it had before the update, as a ratio is."""
    values = ["old_value", "next_value"]
    kept = [*values, *((name, key) for name in streams for key in values)]
    return fresh.update(first.select(*kept, strict=False))


def hand_back(rollout: TensorDict, estimated: TensorDict) -> None:
    """So that Lightning's later hooks find the estimates in the batch that they get."""
    own = without_reused(estimated)
    if own.shape == rollout.shape:
        rollout.update(own)


def log_ratios(agent: Agent, spaces: Spaces, samples: TensorDict, passes: Passes) -> Tensor:
    return passes.run(_log_ratio, agent, samples, agent.steps_per_pass(spaces, samples))


def finish_advantages(batch: TensorDict, normalize: bool) -> TensorDict:
    """Normalise over each team's valid steps in all processes, and zero what invalid steps hold."""
    advantage, target = batch["advantage"].float(), batch["value_target"].float()
    if normalize:
        advantage = standardized(advantage, batch, floor=1e-8)
    valid = batch.get("valid", None)
    if valid is not None:
        advantage, target = torch.where(valid, advantage, 0), torch.where(valid, target, 0)
    batch["advantage"], batch["value_target"] = advantage, target
    return batch


def diagnostics(
    agent: Agent, spaces: Spaces, samples: TensorDict, passes: Passes
) -> dict[str, float]:
    """How far the update moved the policy, and how well the critic had predicted."""
    steps = agent.steps_per_pass(spaces, samples)
    if passes.takes_at_once(samples.numel(), steps) and _has_fixed_shapes(samples):
        figures = passes.call(_diagnostics, agent, samples)
    else:
        both = passes.run(_kl_and_entropy, agent, samples, steps)
        figures = passes.call(_statistics, both, samples)
    if figures is None:
        return {}
    kl, entropy, *variances = figures.tolist()
    explained = {f"value/{key}": value for key, value in _explained(variances).items()}
    return {"policy/kl": kl, "policy/entropy": entropy} | explained


def explained_variance(batch: TensorDict) -> dict[str, float]:
    """The mean of each team's. Empty where there is no critic, or nothing to explain."""
    return _explained([each for pair in _variances(batch) for each in pair.tolist()])


def normalizers(agent: Agent, batch: TensorDict) -> None:
    agent.after_update(batch)


def _has_fixed_shapes(samples: TensorDict) -> bool:
    """Whether its statistics fit a graph: they select no steps, and ask no other process."""
    return {"valid", "teams"}.isdisjoint(samples.keys()) and processes.count() == 1


def _diagnostics(agent: Agent, samples: TensorDict) -> Tensor | None:
    return _statistics(_kl_and_entropy(agent, samples), samples)


def _statistics(both: Tensor, samples: TensorDict) -> Tensor | None:
    steps, means, _ = pooled_moments(valid_rows(both, samples))
    return torch.cat([means, *_variances(samples)]) if steps else None


def _variances(batch: TensorDict) -> list[Tensor]:
    """For each team, that of the targets and that of the critic's errors."""
    if "old_value" not in batch.keys():
        return []
    both = torch.stack([batch["value_target"], batch["value_target"] - batch["old_value"]], -1)
    return [pooled_moments(own).variance for own in by_team(both, batch)]


def _explained(variances: list[float]) -> dict[str, float]:
    pairs = zip(variances[::2], variances[1::2], strict=True)
    shares = [1 - left / whole for whole, left in pairs if whole > 0]
    return {"explained_variance": fmean(shares)} if shares else {}


def _log_ratio(agent: Agent, samples: TensorDict) -> Tensor:
    return agent(samples.exclude("old_value"))["log_ratio"]


def _kl_and_entropy(agent: Agent, samples: TensorDict) -> Tensor:
    scored = agent.score_policy(samples.copy())
    return torch.stack([scored["kl"], scored["entropy"]], -1)
