"""Playing whole episodes, for evaluation."""

from ppo_lightning.errors import SimulatorError
from ppo_lightning.rollouts.collector import RolloutCollector

# A greedy policy can walk in circles for ever where the environment sets no time limit.
LONGEST_EVALUATION_EPISODE = 30_000


def play(collector: RolloutCollector, episodes: int) -> list[float]:
    """Each environment plays the same number of episodes, or short ones would be favoured."""
    returns: list[list[float]] = [[] for _ in range(collector.num_envs)]
    share = -(-episodes // collector.num_envs)
    for batch in collector:
        for played, row in zip(
            returns, batch.select("episode_return", "episode_length"), strict=True
        ):
            played += row["episode_return"][row["episode_length"] > 0].tolist()
        fewest = min(map(len, returns))
        if fewest >= share:
            break
        if collector.steps_taken > 4 * (fewest + 1) * LONGEST_EVALUATION_EPISODE:
            raise SimulatorError(
                "an evaluation episode does not end; give the environment a time limit"
            )
    return [played[turn] for turn in range(share) for played in returns][:episodes]
