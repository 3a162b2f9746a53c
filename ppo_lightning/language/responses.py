"""Scored responses, and their form as a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.language.prompts import Prompt
from ppo_lightning.language.tokens import PADDING, fold, pad_left
from ppo_lightning.language.weighted_rewards import NamedScores


@dataclass
class Response:
    prompt: Prompt
    prompt_tokens: list[int]
    tokens: Tensor  #: ``[T]``, with padding
    log_probs: Tensor
    text: str
    length: int
    finished: bool  #: it ended by itself, and was not cut at the limit
    score: float | None  #: None if every reward declined it
    by_name: NamedScores

    def as_sample(self) -> dict[str, Any]:
        return {
            "prompt": self.prompt.text,
            "response": self.text,
            "reward": self.score,
            "length": self.length,
            "finished": self.finished,
            **{f"reward/{name}": score for name, score in self.by_name.items()},
        }


#: The responses to one prompt.
Group = list[Response]


def flattened(groups: Sequence[Group]) -> list[Response]:
    return [response for group in groups for response in group]


def is_equal(group: Group) -> bool:
    """Whether no response scored above another, so that comparing them teaches nothing."""
    return len({response.score for response in group} - {None}) < 2


def reward_metrics(responses: Sequence[Response]) -> dict[str, float]:
    """Each reward's mean over the responses that it scored, and the share that it declined."""
    metrics = {}
    for name in responses[0].by_name:
        scores = [score for each in responses if (score := each.by_name[name]) is not None]
        metrics[f"declined/{name}"] = 1 - len(scores) / len(responses)
        if scores:
            metrics[f"reward/{name}"] = fmean(scores)
    return metrics


def as_batch(responses: Sequence[Response], signals: Sequence[str] = ()) -> TensorDict:
    """A row for each, with every token valid. A declined response counts as no episode."""
    action = torch.stack([each.tokens for each in responses])
    log_prob = torch.stack([each.log_probs for each in responses])
    prompts = pad_left([each.prompt_tokens for each in responses]).to(action.device)
    valid = action != PADDING
    score = log_prob.new_tensor([[each.score or 0] for each in responses])
    scored = valid.new_tensor([[each.score is not None] for each in responses])
    finished = valid.new_tensor([[each.finished] for each in responses])

    step, length = torch.arange(action.shape[1], device=valid.device), valid.sum(1, keepdim=True)
    last, over = step == length - 1, step >= length - 1
    reward = torch.where(last, score, 0)
    rollout = {
        "observation": fold(prompts, action.shape[1]),
        "action": action,
        "old_log_prob": log_prob,
        "reward": reward,
        # A response cut at the limit is scored as it stands, so it has no future either.
        "terminated": over,
        "done": over.clone(),
        "is_init": (step == 0).expand_as(valid).clone(),
        "valid": valid,
        "episode_return": reward.clone(),
        "episode_length": torch.where(last & scored, length, 0),
        "info": {"finished": (last & finished).float()},
    }
    batch = TensorDict(rollout, batch_size=valid.shape)
    for name in signals:
        signal = log_prob.new_tensor([[each.by_name[name] or 0] for each in responses])
        batch["info", name] = torch.where(last, signal, 0)
        batch["episode_signals", name] = batch["info", name].clone()
    return batch
