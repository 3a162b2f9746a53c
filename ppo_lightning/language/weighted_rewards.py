"""Several rewards as one."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ppo_lightning.errors import SettingError
from ppo_lightning.language.prompts import Prompt
from ppo_lightning.language.reward_checks import checked_scores
from ppo_lightning.language.rewards import FunctionReward, Reward, Scores, as_reward
from ppo_lightning.storage import digests

#: One response's score from each reward, by name; None where that reward declined it.
NamedScores = dict[str, float | None]


class WeightedRewards(Reward):
    """The weighted sum of several rewards. Each is logged as ``reward/NAME``, before its weight.

    A reward that declines a response adds nothing. If all do, the response is declined.

    Args:
        rewards: By name, each a ``Reward``, a function, or a function's path.
        weights: By name. One that is left out is 1; with 0, a reward is only logged.
        side_by_side: Run each reward in a thread of its own.
    """

    def __init__(
        self,
        rewards: dict[str, Reward | str | Callable[..., Any]],
        weights: dict[str, float] | None = None,
        side_by_side: bool = False,
    ) -> None:
        if not (isinstance(rewards, dict) and rewards):
            raise SettingError("rewards must be a dict of at least one reward, by name")
        self.rewards = {name: as_reward(reward) for name, reward in rewards.items()}
        self.weights = dict.fromkeys(rewards, 1.0) | (weights or {})
        self.side_by_side = side_by_side
        for name, weight in self.weights.items():
            if name not in rewards:
                raise SettingError(
                    f"weights names '{name}'; use one of the rewards, {list(rewards)}"
                )
            if not math.isfinite(weight):
                raise SettingError(f"the weight of '{name}' is {weight}; it must be finite")

    @classmethod
    def of(cls, reward: Reward) -> "WeightedRewards":
        """A single reward goes by its function's name, or its class's."""
        if isinstance(reward, cls) and type(reward).__call__ is cls.__call__:
            return reward
        name = reward.name if isinstance(reward, FunctionReward) else type(reward).__name__
        return cls({name: reward})

    def prepare(self, prompts: Sequence[Prompt], device: torch.device) -> None:
        for reward in self.rewards.values():
            reward.prepare(prompts, device)

    def source_digests(self) -> dict[str, str]:
        found = {
            f"{source} of '{name}'": digest
            for name, reward in self.rewards.items()
            for source, digest in reward.source_digests().items()
        }
        weights = {str(name): float(weight) for name, weight in self.weights.items()}
        return found | {"the rewards' names and weights": digests.of_records([weights])}

    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> Scores:
        return [self.total(by_name) for by_name in self.scores_by_name(prompts, responses)]

    def scores_by_name(
        self, prompts: Sequence[Prompt], responses: Sequence[str]
    ) -> list[NamedScores]:
        @torch.no_grad()  # which a new thread does not inherit
        def score(name: str) -> Scores:
            return checked_scores(name, self.rewards[name], prompts, responses)

        if self.side_by_side:
            with ThreadPoolExecutor(len(self.rewards)) as threads:
                columns = list(threads.map(score, self.rewards))
        else:
            columns = list(map(score, self.rewards))
        return [dict(zip(self.rewards, row, strict=True)) for row in zip(*columns, strict=True)]

    def total(self, by_name: NamedScores) -> float | None:
        weighed = [
            self.weights[name] * score for name, score in by_name.items() if score is not None
        ]
        return sum(weighed) if weighed else None
