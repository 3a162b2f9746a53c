"""Self-play on batched games, as a wrapper."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ppo_lightning.games.matchmaking import Matchmaking
from ppo_lightning.rollouts import infos
from ppo_lightning.rollouts.buffers import starts_after
from ppo_lightning.rollouts.environments import BatchedEnvironments
from ppo_lightning.spaces.tensors import Tensors, choose, each

COUNTED = ("reward", "raw_reward", "done", "terminated")


class Opposed(BatchedEnvironments):
    """Opponents act in their rows of ``games``, and those rows become padding.

    Args:
        device: The one that the opponents' networks are on.
    """

    def __init__(
        self, games: BatchedEnvironments, matchmaking: Matchmaking, device: torch.device
    ) -> None:
        super().__init__(games.spaces, games.num_envs, games.info_keys)
        self.games, self.matchmaking, self.device = games, matchmaking, device
        self.signals = games.signals

    def __getattr__(self, name: str) -> Any:
        return getattr(self.games, name)  # such as the observation and the mask

    def reset(self, seed: int) -> None:
        self.games.reset(seed)
        #: The rows in which an agent starts an episode, whoever plays it.
        self.is_init = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)

    def before_rollout(self, steps: int, step_games: Callable[[Tensors], dict[str, Any]]) -> None:
        """Picks an opponent for each game at each step, since a step may not ask which ended.

        ``step_games`` steps the wrapped games, and may keep their actions for a snapshot's trial.
        """
        where = next(iter(self.observation.values())).device
        self.matchmaking.to(where)
        picked = self.matchmaking.pick(steps * self.matchmaking.games)
        self.upcoming, self.step_games = iter(picked.view(steps, -1).to(where)), step_games

    def step(self, actions: Tensors) -> dict[str, Any]:
        players = self.matchmaking.players
        step = self.step_games(self._with_opponents(actions))
        self.is_init = starts_after(step).to(self.device)
        self.matchmaking.deal(step["seats"]["done"][:: self.matchmaking.size], next(self.upcoming))
        learner = players == 0
        counted = {key: step[key] for key in COUNTED if key in step}
        counted = choose(learner, counted, each(torch.zeros_like, counted))
        counted["info"] = choose(learner, step["info"], infos.blank(step["info"], self.signals))
        seats = step["seats"] | {"player": players}
        return step | counted | {"valid": seats["valid"] & learner, "seats": seats}

    def _with_opponents(self, actions: Tensors) -> Tensors:
        observation, actions = each(lambda v: v.to(self.device), (self.observation, actions))
        mask = None if self.mask is None else self.mask.to(self.device)
        actions = self.matchmaking.act(True, self.is_init, observation, mask, actions)
        return {
            name: values.to(self.matchmaking.players.device) for name, values in actions.items()
        }

    def check(self, steps: dict[str, Any]) -> None:
        self.games.check(steps)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.games.call(name, args, kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        self.games.set_attr(name, values)

    def close(self) -> None:
        self.games.close()
