"""Playing one seed again, with the same actions and with others. These tests are exact."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.batch import unpack
from ppo_lightning.checking.diagnosis import Finding
from ppo_lightning.checking.features import OBSERVATION_COLUMNS, encoded
from ppo_lightning.checking.player import Player
from ppo_lightning.checking.transitions import counted, ends_episode
from ppo_lightning.spaces import Spaces


class Difference(NamedTuple):
    step: int
    what: str


class Replays(NamedTuple):
    """Where a replay first left the original, if it did."""

    steps: int  #: in each row
    with_same_actions: Difference | None
    #: None also if the seed does not repeat, since the replay would then show nothing.
    with_other_actions: Difference | None

    @property
    def reward_is_prompt(self) -> bool:
        """Whether the very first reward changed with the first action."""
        return self.with_other_actions == (0, "reward")


def replay(player: Player, seed: int, steps: int, seconds: float) -> Replays:
    """The original lasts so many steps or seconds, and each of two replays at most as long."""
    original, lengths, deadline = [], [], time.monotonic() + seconds
    for batch in player.play(seed, seed):
        original.append(_outcomes(player.spaces, batch))
        lengths.append(batch.shape[1])
        if sum(lengths) >= steps or time.monotonic() > deadline:
            break
    same = _first_difference(player.spaces, original, player.play(seed, seed, lengths))
    if same is not None:
        return Replays(sum(lengths), same, None)
    other = _first_difference(player.spaces, original, player.play(seed, seed + 1, lengths))
    return Replays(sum(lengths), None, other)


def unseeded(replays: Replays) -> Finding | None:
    if replays.with_same_actions is None:
        return None
    step, what = replays.with_same_actions
    return Finding(
        "unseeded",
        f"Two plays with the same seed and the same actions differed in the {what} at step {step}, "
        "so no run can be repeated. Call super().reset(seed=seed), draw every random number from "
        "self.np_random (a TensorEnv draws from torch), and make reset clear all that earlier "
        "episodes have left.",
    )


def _outcomes(spaces: Spaces, batch: TensorDict) -> dict[str, Tensor]:
    """In the order in which they come within a step. Padding is 0."""
    seen = unpack(batch["observation"], "observation")
    outcomes = {
        "observation": encoded(spaces.observation, seen, OBSERVATION_COLUMNS),
        "reward": batch["reward"][..., None],
        "episode's end": ends_episode(batch)[..., None].float(),
    }
    valid = counted(batch)[..., None]
    return {what: torch.where(valid, values, 0) for what, values in outcomes.items()}


def _first_difference(
    spaces: Spaces, original: list[dict[str, Tensor]], rollouts: Iterator[TensorDict]
) -> Difference | None:
    start = 0
    for expected, batch in zip(original, rollouts, strict=True):
        outcomes = _outcomes(spaces, batch)
        differs = torch.stack([(outcomes[what] != expected[what]).any((0, 2)) for what in outcomes])
        for step, which in differs.T.nonzero()[:1].tolist():
            return Difference(start + step, list(outcomes)[which])
        start += batch.shape[1]
    return None
