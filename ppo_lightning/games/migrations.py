"""Games in play, as the second release stored them."""

from collections import OrderedDict
from typing import Any

import numpy as np

from ppo_lightning.rollouts.migrations import Counted


def upgraded(state: OrderedDict[str, Any]) -> OrderedDict[str, Any]:
    return state | {"matchmaking": state["seating"]} if "seating" in state else state


def taken_out(playing: list[dict[int, Any]], size: int) -> Counted | None:
    """Each game counted its agents' returns and moves, where it now keeps early rewards."""
    if not any(isinstance(kept, list) for game in playing for kept in game.values()):
        return None
    counts = [game.get(seat, (0, 0)) for game in playing for seat in range(size)]
    playing[:] = [dict.fromkeys(game, 0.0) for game in playing]
    return Counted([total for total, _ in counts], [moves for _, moves in counts])


def of_the_learner(totals: dict[str, Any], learner: np.ndarray, waiting: Any) -> dict[str, Any]:
    """Those counts took in opponents' rows, and moves that are still open."""
    moves = np.array(totals["length"]) - (0 if waiting is None else waiting["valid"].numpy())
    return totals | {"return": totals["return"] * learner, "length": moves * learner}
