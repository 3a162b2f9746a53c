"""The opponents of one run, and who sits at each game."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.acting import Decision
from ppo_lightning.agents.heads import WIDEST
from ppo_lightning.errors import ContractError, SettingError
from ppo_lightning.games.scores import Outcome
from ppo_lightning.games.self_play import Opponent, SelfPlay
from ppo_lightning.spaces import Spaces
from ppo_lightning.spaces.teams import seats
from ppo_lightning.workflows.policy import load_policy

#: Fewer games than this say too little to log, or to pick a checkpoint by.
FEWEST_GAMES = 20


class RandomPlayer:
    """Any allowed choice alike, and any number within bounds."""

    def __init__(self, spaces: Spaces) -> None:
        self.entries = spaces.action

    def initial_state(self, num_envs: int) -> Tensor:
        return torch.zeros(num_envs, 0)

    def act(self, observation: Any, mask: Tensor | None, state: Tensor, generator: Any) -> Decision:
        def uniform(*shape: int) -> Tensor:
            return torch.rand(len(state), *shape, generator=generator, device=state.device)

        action, start = {}, 0
        for entry in self.entries:
            if entry.categorical:
                luck = 1 + uniform(sum(entry.choices))
                if mask is not None:
                    luck *= mask[:, start : start + luck.shape[1]]
                start += luck.shape[1]
                picks = torch.stack([part.argmax(1) for part in luck.split(entry.choices, 1)], 1)
                value = picks.reshape(-1, *entry.shape) + picks.new_tensor(entry.low.tolist())
            else:
                bounded = (entry.low > -WIDEST) & (entry.high < WIDEST)
                low, high = (
                    state.new_tensor(np.where(bounded, bound, np.clip(unit, entry.low, entry.high)))
                    for bound, unit in ((entry.low, -1), (entry.high, 1))
                )
                value = low + (high - low) * uniform(*entry.shape)
            action[entry.name] = value if entry.dtype.kind == "f" else value.round()
        return Decision(action, {}, state)


class League:
    """Opponent 0 is the learner. Then come the fixed ones, and then the pool."""

    def __init__(self, rules: SelfPlay, agent: Any, spaces: Spaces) -> None:
        self.rules, self.rollouts = rules, 0
        self.players: list[Any] = [agent]
        self.opponents = [Opponent("current", "current")]
        device = agent.initial_state(1).device
        for source in rules.fixed:
            self.players.append(_fixed(source, spaces, device))
            self.opponents.append(Opponent(_short(source, rules.fixed), "fixed"))
        places = [place for place, _ in seats(spaces).values()]
        #: For each of a game's agents, its side.
        self.sides = np.array(
            [p.number for p in places] if len(spaces.teams) > 1 else range(len(places))
        )
        if len(places) < 2:
            raise SettingError("opponents need a game of at least two agents")

    def pick(self, generator: torch.Generator) -> int:
        chances = torch.tensor(self.rules.chances(self.opponents), dtype=torch.float64)
        if chances.shape != (len(self.opponents),) or not (
            chances.min() >= 0 and 0 < chances.sum() < torch.inf
        ):
            raise ContractError(
                f"{type(self.rules).__name__}.chances must give each of {len(self.opponents)} "
                f"opponents a number from 0 up, not all 0, and gave {chances.tolist()}"
            )
        return int(torch.multinomial(chances, 1, generator=generator))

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
        return {"rollouts": self.rollouts, "pool": pool, "results": results}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rollouts = state["rollouts"]
        for name, weights in state["pool"][: self.rules.pool_size]:
            self.players.append(self._copy())
            self.players[-1].load_state_dict(weights)
            self.opponents.append(Opponent(name, "earlier"))
        for opponent in self.opponents:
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


def _fixed(source: str, spaces: Spaces, device: torch.device) -> Any:
    if source == "random":
        return RandomPlayer(spaces)
    policy = load_policy(source)
    # Its actor does without what only a critic reads, so that may differ.
    theirs, ours = (
        [(team.agents, _for_acting(team.spaces)) for team in each.teams]
        for each in (policy.spaces, spaces)
    )
    if theirs != ours:
        raise SettingError(
            f"'{source}' was trained on another game.\n  it: {theirs}\n  this: {ours}"
        )
    names = [[team.name for team in each.teams] for each in (policy.spaces, spaces)]
    if len(spaces.teams) > 1 and names[0] != names[1]:
        raise SettingError(f"'{source}' names its teams {names[0]}, and this run {names[1]}")
    return policy.agent.to(device)


def _for_acting(spaces: Spaces) -> list[str]:
    read = (entry for entry in spaces.observation if not entry.within(spaces.critic_only))
    return [str(entry) for entry in (*read, *spaces.action)]


def _short(source: str, sources: Sequence[str]) -> str:
    """Its name in metrics: the path's last part, unless that would not tell it apart."""
    name, others = Path(source).stem, [Path(other).stem for other in sources if other != source]
    return f"{name}_{sources.index(source)}" if name in (*others, "fixed", "earlier") else name
