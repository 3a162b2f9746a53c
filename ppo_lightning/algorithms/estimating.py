"""Arithmetic on a whole rollout, around the estimator and the update."""

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents.base import NUMBERS_PER_PIECE, Agent, run_pass
from ppo_lightning.batch import valid_mean, valid_rows
from ppo_lightning.runtime.moments import pooled_moments
from ppo_lightning.spaces import Spaces


def finish_advantages(batch: TensorDict, normalize: bool) -> TensorDict:
    """Normalise over all processes' valid steps, and zero what invalid steps hold."""
    advantage, target = batch["advantage"].float(), batch["value_target"].float()
    if normalize:
        samples, mean, variance = pooled_moments(valid_rows(advantage, batch))
        if samples > 1:
            advantage = (advantage - float(mean)) / (float(variance.sqrt()) + 1e-8)
    valid = batch.get("valid", None)
    if valid is not None:
        advantage, target = torch.where(valid, advantage, 0), torch.where(valid, target, 0)
    batch["advantage"], batch["value_target"] = advantage, target
    return batch


def diagnostics(agent: Agent, spaces: Spaces, samples: TensorDict) -> dict[str, float]:
    """How far the update moved the policy, and how well the critic had predicted."""
    valid = samples.get("valid", None)
    steps = max(1, NUMBERS_PER_PIECE // sum(entry.size for entry in spaces.observation))
    kl, entropy = run_pass(_kl_and_entropy, agent, samples, steps).movedim(-1, 0).contiguous()
    if valid is not None and not valid.any():
        return {}
    metrics = {"policy/kl": valid_mean(kl, valid), "policy/entropy": valid_mean(entropy, valid)}
    if "old_value" in samples.keys():
        target = valid_rows(samples["value_target"], samples)
        value = valid_rows(samples["old_value"], samples)
        variance = target.var(correction=0)
        if variance > 0:
            metrics["value/explained_variance"] = 1 - (target - value).var(correction=0) / variance
    return {key: float(value) for key, value in metrics.items()}


def _kl_and_entropy(agent: Agent, samples: TensorDict) -> Tensor:
    scored = agent.score_policy(samples.copy())
    return torch.stack([scored["kl"], scored["entropy"]], -1)
