"""Decoupled PPO (Hilton et al., arXiv 2110.00641), for rollouts that another policy has played.

``old_log_prob`` has two jobs: it says who drew the action, and it centres the clip. Here the first
goes to ``behaviour_log_prob``, and the second to the learner as the update begins::

    importance_weight = min(exp(old_log_prob - behaviour_log_prob), cap)

A surrogate scales with its advantage, so weighing the advantage weighs any of them.
"""

from functools import partial

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents.base import Agent
from ppo_lightning.agents.passes import in_micro_batches
from ppo_lightning.batch import valid_rows, valid_steps
from ppo_lightning.runtime.moments import pooled_moments
from ppo_lightning.spaces import Spaces
from ppo_lightning.spaces.ragged import Ragged, unpadded

#: The most that a step weighs, unless the data module says otherwise.
CAP = 2.0
#: What an agent noted as it acted, and the key under which scoring gives the same.
RESCORED = {"old_log_prob": "log_prob", "old_distribution": "distribution"}


def decouple(
    agent: Agent, spaces: Spaces, batch: TensorDict, samples: TensorDict, cap: float
) -> dict[str, float]:
    """Write the three keys into an annotated batch, and describe the weights."""
    steps = agent.steps_per_pass(spaces, samples)
    rescored = in_micro_batches(partial(_rescored, agent), samples, steps)
    batch.setdefault("behaviour_log_prob", batch["old_log_prob"])
    batch.update(rescored.reshape(batch.batch_size))

    log_weight = batch["old_log_prob"] - batch["behaviour_log_prob"]
    weight = torch.where(valid_steps(batch), log_weight, 0).exp()
    batch["importance_weight"] = weight.clamp(max=cap)
    figures = torch.stack([batch["importance_weight"], weight > cap], -1)
    mean, capped = pooled_moments(valid_rows(figures, batch)).mean.tolist()
    return {"importance/weight": mean, "importance/capped": capped}


def weighted(batch: TensorDict) -> TensorDict:
    """After normalising, whose shift would otherwise go unweighted."""
    if "importance_weight" in batch.keys():
        batch["advantage"] = batch["advantage"] * batch["importance_weight"]
    return batch


def _rescored(agent: Agent, samples: TensorDict) -> TensorDict:
    """At any depth, since each team has its own."""
    scored, rescored = agent.score_policy(samples.copy()), samples.empty()
    for key, old in samples.items(include_nested=True):
        *team, name = (key,) if isinstance(key, str) else key
        new: Tensor | None = scored.get((*team, RESCORED[name]), None) if name in RESCORED else None
        if new is not None:
            rescored[key] = unpadded(new, like=old) if isinstance(old, Ragged) else new
    return rescored
