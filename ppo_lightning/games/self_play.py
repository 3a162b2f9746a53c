"""Whom the learner plays."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.runtime.recorded import Recorded

#: How many of an opponent's latest games count in its results.
GAMES = 200


@dataclass
class Opponent:
    """One that may be picked.

    Attributes:
        kind: The learner itself, an earlier copy of it, or one that never changes.
        results: For the latest games before this rollout, the learner's return and its own.
    """

    name: str
    kind: Literal["current", "earlier", "fixed"]
    results: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=GAMES))


class SelfPlay(metaclass=Recorded):
    """Picks an opponent for each game. Subclass it, and write ``chances``, to pick otherwise.

    Against another, the learner takes each side in turn, and only its own steps train. A side is
    a team, or an agent where there are no teams.

    Args:
        fixed: Opponents that never change: ``random``, a run folder or a checkpoint. Results
            against them pick ``best.ckpt``, and are what evaluation reports.
        fixed_share: The share of games against those.
        earlier_share: The share against earlier copies. In the rest, it plays every side.
        pool_size: How many earlier copies are kept. A new one replaces the oldest.
        copy_every: Rollouts between copies.
    """

    def __init__(
        self,
        fixed: Sequence[str] = ("random",),
        fixed_share: float = 0.1,
        earlier_share: float = 0.3,
        pool_size: int = 8,
        copy_every: int = 10,
    ) -> None:
        self.fixed = [fixed] if isinstance(fixed, str) else list(dict.fromkeys(map(str, fixed)))
        if not self.fixed:
            raise SettingError("fixed needs an opponent to measure progress by, such as random")
        require_range("fixed_share", fixed_share, 0, 1)
        require_range("earlier_share", earlier_share, 0, 1 - fixed_share + 1e-9)
        require_range("pool_size", pool_size, 0)
        require_range("copy_every", copy_every, 1)
        self.fixed_share = fixed_share
        self.earlier_share = earlier_share
        self.pool_size = pool_size
        self.copy_every = copy_every

    def chances(self, opponents: Sequence[Opponent]) -> list[float]:
        """How likely each is to be picked. They need not add up to 1."""
        kinds = [opponent.kind for opponent in opponents]
        shares = {"fixed": self.fixed_share, "earlier": self.earlier_share * ("earlier" in kinds)}
        shares["current"] = max(0, 1 - sum(shares.values()))
        return [shares[kind] / kinds.count(kind) for kind in kinds]
