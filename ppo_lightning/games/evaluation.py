"""Playing whole games, apart from those that train."""

from statistics import fmean
from typing import Any

from ppo_lightning.acting import Acting
from ppo_lightning.errors import SimulatorError
from ppo_lightning.games.batched import BatchedGames
from ppo_lightning.games.collector import GameCollector
from ppo_lightning.games.league import League, summary
from ppo_lightning.games.tables import Tables
from ppo_lightning.rollouts.collector import ArrayCollector
from ppo_lightning.rollouts.evaluation import LONGEST_EVALUATION_EPISODE, play, returns_by_row

STEPS = 16


def play_games(
    envs: Tables, agent: Acting, league: League | None, games: int, seed: int, sample: bool
) -> dict[str, Any]:
    """Each game's mean return over the agent's seats; with a league, the shares won and lost."""
    collector, results = GameCollector(envs, agent, STEPS, league, not sample), []
    try:
        collector.set_seed(seed)
        for _ in collector:
            results += [outcome.means for outcome in collector.outcomes]
            if len(results) >= games:
                break
            if collector.steps_taken > (len(results) + 1) * LONGEST_EVALUATION_EPISODE:
                raise SimulatorError("an evaluation game does not end; give it a time limit")
    finally:
        collector.shutdown()
    shares = summary(results[:games])
    outcome = {key: shares[key] for key in ("won", "lost")} if league else {}
    return {"returns": [own for own, _ in results[:games]]} | outcome


def play_batched(
    envs: BatchedGames, agent: Acting, games: int, seed: int, sample: bool
) -> dict[str, Any]:
    collector, size = ArrayCollector(envs, agent, STEPS, not sample), len(envs.seats)
    try:
        collector.set_seed(seed)
        returns = play(collector, games * size, returns_by_row)
    finally:
        collector.shutdown()
    return {"returns": [fmean(returns[at : at + size]) for at in range(0, len(returns), size)]}
