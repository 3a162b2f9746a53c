"""Playing whole episodes, for evaluation."""

from itertools import chain, pairwise

import torch
from tensordict import TensorDict

from ppo_lightning.batch import valid_steps
from ppo_lightning.errors import SimulatorError, warn
from ppo_lightning.rollouts.collector import RolloutCollector
from ppo_lightning.rollouts.recording import SENT

# A greedy policy can walk in circles for ever where the environment sets no time limit.
LONGEST_EVALUATION_EPISODE = 30_000
KEPT = (
    "observation",
    "action_mask",
    SENT,
    "reward",
    "terminated",
    "done",
    "valid",
    "episode_length",
)


def play(
    collector: RolloutCollector, episodes: int, kept: list[TensorDict] | None = None
) -> list[float]:
    """Each environment plays the same number of episodes, or short ones would be favoured."""
    returns: list[list[float]] = [[] for _ in range(collector.num_envs)]
    share = -(-episodes // collector.num_envs)
    for batch in collector:
        if kept is not None:
            kept.append(batch.select(*KEPT, strict=False))
        for played, row in zip(
            returns, batch.select("episode_return", "episode_length"), strict=True
        ):
            played += row["episode_return"][row["episode_length"] > 0].tolist()
        if (batch["episode_length"] == LONGEST_EVALUATION_EPISODE).any():
            warn(
                f"An evaluation episode was ended after {LONGEST_EVALUATION_EPISODE:,} steps, and "
                "counts with its return so far. For another limit, add a TimeLimit wrapper, or set "
                "max_episode_steps."
            )
        fewest = min(map(len, returns))
        if fewest >= share:
            break
        if collector.steps_taken > 4 * (fewest + 1) * LONGEST_EVALUATION_EPISODE:
            raise SimulatorError(
                "an evaluation episode does not end; give the environment a time limit"
            )
    return [played[turn] for turn in range(share) for played in returns][:episodes]


def record(collector: RolloutCollector, episodes: int) -> tuple[list[float], list[TensorDict]]:
    """The returns that ``play`` gives, and the steps of each episode of a ``Recording`` agent."""
    kept: list[TensorDict] = []
    returns, by_row = play(collector, episodes, kept), []
    for row in torch.cat(kept, 1):
        steps = row[valid_steps(row)]
        ends = (steps["episode_length"].nonzero()[:, 0] + 1).tolist()
        by_row.append([steps[start:end] for start, end in pairwise([0, *ends])])
    return returns, list(chain.from_iterable(zip(*by_row, strict=False)))[:episodes]
