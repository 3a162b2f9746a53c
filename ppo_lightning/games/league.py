"""The opponents of one run, and the learner's results against each."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.errors import ContractError, SettingError
from ppo_lightning.games.fixed import RANDOM, RandomPlayer, SavedPlayer
from ppo_lightning.games.scores import Outcome
from ppo_lightning.games.self_play import Opponent, SelfPlay
from ppo_lightning.spaces import Spaces
from ppo_lightning.spaces.teams import seats

#: Fewer games than this say too little to log, or to pick a checkpoint by.
FEWEST_GAMES = 20


class League:
    """Opponent 0 is the learner. Then come the fixed ones, and then the pool."""

    def __init__(
        self, rules: SelfPlay, agent: Any, spaces: Spaces, saved: Mapping[str, SavedPlayer]
    ) -> None:
        """``saved`` has the policy behind each of the fixed opponents' paths."""
        self.rules, self.rollouts = rules, 0
        self.players: list[Any] = [agent]
        self.opponents = [Opponent("current", "current")]
        device = agent.initial_state(1).device
        #: Of each saved policy's weights, by the opponent's name.
        self.digests: dict[str, str] = {}
        for source in rules.fixed:
            name = _short(source, rules.fixed)
            self.opponents.append(Opponent(name, "fixed"))
            if source == RANDOM:
                self.players.append(RandomPlayer(spaces, getattr(agent, "mask_axes", dict)()))
            else:
                self.players.append(saved[source].join(spaces, device))
                self.digests[name] = saved[source].digest
        places = [place for place, _ in seats(spaces).values()]
        #: For each of a game's agents, its side.
        self.sides = [p.number if len(spaces.teams) > 1 else at for at, p in enumerate(places)]
        if len(places) < 2:
            raise SettingError("opponents need a game of two agents or more; leave out opponents")

    def pick(self, count: int, generator: torch.Generator) -> Tensor:
        chances = torch.tensor(self.rules.chances(self.opponents), dtype=torch.float64)
        listed = chances.tolist()
        if chances.shape != (len(self.opponents),) or not (
            min(listed) >= 0 and 0 < sum(listed) < torch.inf
        ):
            raise ContractError(
                f"{type(self.rules).__name__}.chances must give each of {len(self.opponents)} "
                f"opponents a number from 0 up, not all 0, and gave {listed}"
            )
        return torch.multinomial(chances, count, replacement=True, generator=generator)

    def before_rollout(self) -> None:
        """Put a copy of the learner in the pool if one is due. It takes over any games in play."""
        copies, waiting = divmod(self.rollouts, self.rules.copy_every)
        self.rollouts += 1
        if waiting or not self.rules.pool_size:
            return
        number = 1 + len(self.rules.fixed) + copies % self.rules.pool_size
        self.players[number : number + 1] = [self._copy()]
        self.opponents[number : number + 1] = [Opponent(f"rollout {self.rollouts - 1}", "earlier")]

    def add_results(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.opponent:
                self.opponents[outcome.opponent].results.append(outcome.means)

    def metrics(self) -> dict[str, float]:
        groups: dict[str, list[tuple[float, float]]] = {}
        for opponent in self.opponents[1:]:
            names = [opponent.kind, *([opponent.name] if opponent.kind == "fixed" else [])]
            for name in names:
                groups.setdefault(name, []).extend(opponent.results)
        return {
            f"versus/{name}/{key}": value
            for name, results in groups.items()
            if len(results) >= FEWEST_GAMES
            for key, value in summary(results).items()
        }

    def state_dict(self) -> dict[str, Any]:
        pool = [
            (opponent.name, {key: value.cpu() for key, value in player.state_dict().items()})
            for opponent, player in zip(self.opponents, self.players, strict=True)
            if opponent.kind == "earlier"
        ]
        results = {opponent.name: list(opponent.results) for opponent in self.opponents}
        return {
            "rollouts": self.rollouts,
            "pool": pool,
            "results": results,
            "digests": self.digests,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rollouts = state["rollouts"]
        for name, weights in state["pool"][: self.rules.pool_size]:
            self.players.append(self._copy())
            self.players[-1].load_state_dict(weights)
            self.opponents.append(Opponent(name, "earlier"))
        for opponent in self.opponents:
            # Results against a policy that has changed say nothing about the new one.
            if state.get("digests", {}).get(opponent.name) == self.digests.get(opponent.name):
                opponent.results.extend(state.get("results", {}).get(opponent.name, ()))

    def _copy(self) -> Any:
        made = copy.deepcopy(self.players[0]).requires_grad_(False)
        made.zero_grad()
        return made


def summary(results: Sequence[tuple[float, float]]) -> dict[str, float]:
    """A game is won by the side whose agents have the higher mean return."""
    return {
        "return": fmean(own for own, _ in results),
        "won": fmean(own > other for own, other in results),
        "lost": fmean(own < other for own, other in results),
    }


def _short(source: str, sources: Sequence[str]) -> str:
    """Its name in metrics: the path's last part, unless that would not tell it apart."""
    name, others = Path(source).stem, [Path(other).stem for other in sources if other != source]
    return f"{name}_{sources.index(source)}" if name in (*others, "fixed", "earlier") else name
