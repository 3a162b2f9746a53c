"""Rewards as the estimator sees them. Logged returns stay in the environment's own reward."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.advantages.sums import sum_so_far
from ppo_lightning.batch import team_steps, valid_steps
from ppo_lightning.errors import require_positive
from ppo_lightning.runtime.moments import RunningMoments
from ppo_lightning.spaces import Spaces
from ppo_lightning.transforms.base import Transform


class ScaleRewards(Transform):
    """Divides rewards by the running deviation of the discounted return, so values stay near 1.

    In a game with teams, each team's rewards are divided by its own.

    Args:
        limit: Scaled rewards are clipped to plus or minus this.
    """

    #: It can run unbuilt, as if there were no teams.
    needs_spaces = False

    def __init__(self, limit: float = 10.0) -> None:
        super().__init__()
        require_positive("limit", limit)
        self.limit = limit
        self.returns = RunningMoments()
        self.teams: list[str] = []
        self.team_returns: Any = nn.ModuleList()
        self.register_load_state_dict_pre_hook(_start_teams_from_all)

    def build(self, spaces: Spaces) -> None:
        self.teams = [team.name for team in spaces.teams] if len(spaces.teams) > 1 else []
        self.team_returns = nn.ModuleList(RunningMoments() for _ in self.teams)

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        so_far, valid = self._returns_so_far(batch, gamma), valid_steps(batch)
        self.returns.update(so_far[valid])
        std = self.returns.std
        for own, returns in zip(team_steps(batch), self.team_returns, strict=False):
            returns.update(so_far[valid & own])
            std = torch.where(own, returns.std, std)
        batch["reward"] = (batch["reward"] / std).clamp(-self.limit, self.limit)
        return batch

    def _returns_so_far(self, batch: TensorDict, gamma: float) -> Tensor:
        """Each episode's discounted return up to each step, carried from rollout to rollout."""
        valid = valid_steps(batch)
        terms = torch.where(valid, batch["reward"], 0)
        before = self.local_state.get("return", torch.zeros_like(terms[:, 0])).to(terms.device)
        terms[:, 0] += gamma * before
        so_far = sum_so_far(terms, gamma, batch["done"])
        after = torch.where(batch["done"][:, -1], 0, so_far[:, -1])
        if "cut" in batch.keys():  # such a row stops early, or has no step at all
            after = after + torch.where(batch["cut"], so_far, 0).sum(1)
            after = torch.where(valid.any(1), after, before)
        self.local_state["return"] = after
        return so_far

    def metrics(self) -> dict[str, float]:
        teams = zip(self.teams, self.team_returns, strict=True)
        own = {f"{name}/return_std": float(returns.std) for name, returns in teams}
        return {"return_std": float(self.returns.std)} | own


def _start_teams_from_all(scale: ScaleRewards, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Earlier releases kept one deviation for all teams."""
    for key in ("samples", "mean", "variance"):
        if (joint := state.get(f"{prefix}returns.{key}")) is not None:
            for number in range(len(scale.teams)):
                state.setdefault(f"{prefix}team_returns.{number}.{key}", joint)


class ClipRewards(Transform):
    """Clips each reward, as is usual for Atari.

    Args:
        limit: Rewards are clipped to plus or minus this.
    """

    def __init__(self, limit: float = 1.0) -> None:
        super().__init__()
        require_positive("limit", limit)
        self.limit = limit

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        batch["reward"] = batch["reward"].clamp(-self.limit, self.limit)
        return batch
