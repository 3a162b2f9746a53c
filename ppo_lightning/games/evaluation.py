"""Playing whole games, apart from those that train."""

from collections.abc import Callable

import torch
from tensordict import TensorDict

from ppo_lightning.errors import SimulatorError
from ppo_lightning.games.collector import MultiAgentCollector
from ppo_lightning.games.league import summary
from ppo_lightning.games.scores import Outcome
from ppo_lightning.rollouts.evaluation import RECORDED, Results, episodes_by_row, play


def evaluate(
    collector: MultiAgentCollector,
    games: int,
    watch: Callable[[TensorDict], None] = lambda batch: None,
) -> Results[float]:
    """Each game's mean return over the learner's seats; with opponents, the shares won and lost."""

    def finished(batch: TensorDict) -> list[list[Outcome]]:
        watch(batch)
        by_game: list[list[Outcome]] = [[] for _ in range(collector.games)]
        for outcome in collector.outcomes:
            by_game[outcome.game].append(outcome)
        return by_game

    results = [outcome.means for outcome in play(collector, games, finished)]
    returns, shares = [own for own, _ in results], summary(results)
    if collector.matchmaking.league is None:
        return Results(returns)
    return Results(returns, won=shares["won"], lost=shares["lost"])


def record(collector: MultiAgentCollector, games: int) -> tuple[Results[float], list[TensorDict]]:
    """What ``evaluate`` gives, and the steps of the learner's episodes in just those games."""
    kept: list[TensorDict] = []
    # Games are numbered as ``play`` lists them: each copy's first, and then each one's second.
    in_play = torch.arange(collector.games).repeat_interleave(collector.size)

    def keep(batch: TensorDict) -> None:
        numbers, ended_at = in_play[:, None].repeat(1, batch.shape[1]), collector.ended_at.cpu()
        for outcome in collector.outcomes:
            rows = slice(outcome.game * collector.size, (outcome.game + 1) * collector.size)
            numbers[rows] += collector.games * (ended_at[rows] > outcome.move)
            in_play[rows] += collector.games
        kept.append(batch.select(*RECORDED, strict=False).cpu().set("game", numbers))

    returns = evaluate(collector, games, keep)
    numbered = [(int(each["game"][-1]), each) for row in episodes_by_row(kept) for each in row]
    episodes = [each for game, each in sorted(numbered, key=lambda pair: pair[0]) if game < games]
    if not episodes:
        raise SimulatorError(
            f"the policy made no move in {games} games, so there is nothing to record; play more"
        )
    return returns, episodes
