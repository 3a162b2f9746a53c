"""Whether observations and actions have any bearing on what follows.

Each test looks for a correlation between any of many features of one and any of the other, at any
delay. If there is no dependence, each correlation's z-score is standard normal, so Bonferroni's
threshold is passed with chance ``ALPHA``. A finding is the lack of any such correlation. It comes
with the size from which one would have been missed with that same chance.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from scipy.stats import norm
from torch import Tensor

from ppo_lightning.checking.diagnosis import ALPHA, FEWEST_STEPS, Finding
from ppo_lightning.checking.features import expanded, standardized
from ppo_lightning.checking.replays import Replays
from ppo_lightning.checking.transitions import Transitions

#: How many steps later an observation may matter, as in a task that needs memory; and an action.
MEMORY, REACTION = 64, 8
WAVES, ACTION_WAVES = 64, 4
#: A replay that is shorter may have seen only a game's introduction.
FEWEST_REPLAYED = 200


class Pairing(NamedTuple):
    """Standardised ``[N, columns]``, of which the effects may come up to ``delay`` steps later."""

    causes: Tensor
    effects: Tensor
    delay: int = 0

    @property
    def size(self) -> int:
        return self.causes.shape[1] * self.effects.shape[1] * (self.delay + 1)

    def z_scores(self) -> Iterator[Tensor]:
        squares = self.causes.square(), self.effects.square()
        for delay in range(self.delay + 1):
            count = len(self.causes) - delay
            total = self.causes[:count].T @ self.effects[delay:]
            # Two rare events that never coincide would otherwise seem to repel each other.
            variance = (squares[0][:count].T @ squares[1][delay:]).clamp(min=count)
            yield total / variance.sqrt()


def correlation_bound(pairings: list[Pairing]) -> float | None:
    """None if some correlation is significant; otherwise a size that those over steps are below."""
    threshold = norm.isf(ALPHA / 2 / max(sum(each.size for each in pairings), 1))
    for pairing in pairings:
        if any((scores.abs() > threshold).any() for scores in pairing.z_scores()):
            return None
    return float(threshold + norm.isf(ALPHA)) / math.sqrt(len(pairings[0].causes))


def observation_unrelated(steps: Transitions) -> Finding | str | None:
    count = len(steps.reward)
    if count < FEWEST_STEPS:
        return f"{count:,} steps are too few to judge what the observation predicts."
    seen, following = expanded(steps.observation, WAVES), standardized(_following(steps))
    actions, outcomes = expanded(steps.action, ACTION_WAVES), _outcomes(steps)
    bound = correlation_bound(
        [
            Pairing(seen, following),
            Pairing(actions, following),
            Pairing(following, outcomes),
            Pairing(seen, standardized(_sums_to_the_end(steps, following))),
            Pairing(seen, outcomes, MEMORY),
            *_which_action_pays(steps, seen, actions, following),
        ]
    )
    if bound is None:
        return None
    evidence = f"The observation was the same in all {count:,} steps."
    if seen.numel():
        evidence = (
            f"In {count:,} steps the observation predicted neither the next observation, nor the "
            f"reward, nor which action pays, up to {MEMORY} steps ahead: every correlation is "
            f"under {bound:.2f}."
        )
    return Finding(
        "observation_unrelated",
        f"{evidence} Check that step returns the state that it has just computed, that no wrapper "
        "replaces it, and that the reward is for the observation which the agent acted on. A task "
        "in which only several observations together tell anything may look the same, and needs "
        "--model.agent.memory=gru.",
    )


def action_ignored(steps: Transitions, replays: Replays, masked: bool) -> Finding | str | None:
    if replays.with_other_actions is not None:
        return None
    count = len(steps.reward)
    replayed = replays.with_same_actions is None and replays.steps >= FEWEST_REPLAYED
    if count < (FEWEST_REPLAYED if replayed else FEWEST_STEPS):
        return f"{count:,} steps are too few to judge whether actions have an effect."
    change = torch.where(steps.done[:, None], 0, steps.next_observation - steps.observation)
    seen, following = expanded(steps.observation, WAVES), standardized(_following(steps))
    actions = expanded(steps.action, ACTION_WAVES)
    effects = torch.cat([_outcomes(steps), expanded(change, WAVES), following], 1)
    bound = correlation_bound(
        [Pairing(actions, effects, REACTION), *_which_action_pays(steps, seen, actions, following)]
    )
    # Masked actions follow the state, and so correlate with what they do not cause.
    if bound is None and not (replayed and masked):
        return None
    evidence = (
        f"From one seed, two different sequences of {replays.steps:,} actions gave exactly the "
        "same observations, rewards and endings."
    )
    if not replayed:
        evidence = (
            f"In {count:,} steps, random actions predicted neither the reward nor any change in "
            f"the observation: every correlation is under {bound:.2f}."
        )
    return Finding(
        "action_ignored",
        f"{evidence} Check that step uses its argument, that no wrapper replaces it, and that it "
        "is not rounded, clipped or scaled to nothing.",
    )


def _following(steps: Transitions) -> Tensor:
    """The next observations. A final one may be a stale copy, so the mean takes its place."""
    going_on = steps.next_observation[~steps.done]
    usual = going_on.double().mean(0).float().nan_to_num()
    return torch.where(steps.done[:, None], usual, steps.next_observation)


def _outcomes(steps: Transitions) -> Tensor:
    reward = expanded(steps.reward[:, None], waves=2)
    return torch.cat([reward, standardized(steps.terminated[:, None].float())], 1)


def _which_action_pays(
    steps: Transitions, seen: Tensor, actions: Tensor, following: Tensor
) -> list[Pairing]:
    """Reward times action, with a recent observation, the next one, and the episode's first."""
    reward = steps.reward.double()
    payoffs = standardized((reward - reward.mean())[:, None] * actions)
    starts = steps.remaining.roll(1) == 0
    in_episode = _sums_to_the_end(steps, payoffs)[starts]
    return [
        Pairing(seen, payoffs, MEMORY),
        Pairing(following, payoffs),
        Pairing(standardized(seen[starts]), standardized(in_episode)),
    ]


def _sums_to_the_end(steps: Transitions, values: Tensor) -> Tensor:
    """A faint trace on each later step of the episode adds up."""
    so_far = values.double().cumsum(0)
    return so_far[torch.arange(len(values)) + steps.remaining] - so_far + values
