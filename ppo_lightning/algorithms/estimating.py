"""Arithmetic on a whole rollout, around the estimator and the update."""

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents.base import NUMBERS_PER_PIECE, Agent, in_pieces
from ppo_lightning.batch import valid_mean, valid_steps
from ppo_lightning.runtime.moments import pooled_moments
from ppo_lightning.spaces import Spaces


def finish_advantages(batch: TensorDict, normalize: bool) -> TensorDict:
    """Normalise over all processes' valid steps, and zero what invalid steps hold."""
    valid = valid_steps(batch)
    advantage = batch["advantage"].float()
    if normalize:
        samples, mean, variance = pooled_moments(advantage[valid])
        if samples > 1:
            advantage = (advantage - float(mean)) / (float(variance.sqrt()) + 1e-8)
    batch["advantage"] = torch.where(valid, advantage, 0)
    batch["value_target"] = torch.where(valid, batch["value_target"].float(), 0)
    return batch


def diagnostics(agent: Agent, spaces: Spaces, samples: TensorDict) -> dict[str, float]:
    """How far the update moved the policy, and how well the critic had predicted."""

    def score(piece: TensorDict) -> Tensor:
        scored = agent.score_policy(piece.copy())
        return torch.stack([scored["kl"], scored["entropy"]], -1)

    steps = max(1, NUMBERS_PER_PIECE // sum(entry.size for entry in spaces.observation))
    kl, entropy = in_pieces(score, samples, steps).unbind(-1)
    valid = valid_steps(samples)
    if not valid.any():
        return {}
    metrics = {"policy/kl": valid_mean(kl, valid), "policy/entropy": valid_mean(entropy, valid)}
    if "old_value" in samples.keys():
        target, value = samples["value_target"][valid], samples["old_value"][valid]
        variance = target.var(correction=0)
        if variance > 0:
            metrics["value/explained_variance"] = 1 - (target - value).var(correction=0) / variance
    return {key: float(value) for key, value in metrics.items()}
