"""The one definition of the loss, which the eager and the compiled update both run."""

from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.agents import Agent
from ppo_lightning.batch import valid_mean
from ppo_lightning.objectives.base import Objective, reduce_terms

KL = "update/kl"
RATIO_ERROR = "policy/first_ratio_error"


class Losses(nn.Module):
    """Scores a minibatch, and returns the summed loss and each objective's averaged terms."""

    def __init__(self, agent: Agent, objectives: Mapping[str, Objective]) -> None:
        super().__init__()
        self.agent = agent
        self.names = list(objectives)
        self.objectives = nn.ModuleList(objectives.values())

    def forward(self, minibatch: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        terms = self.terms(minibatch)
        return self.total(terms), {key: value.detach() for key, value in terms.items()}

    def total(self, terms: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([terms[f"{name}/loss"] for name in self.names]).sum()

    def terms(self, minibatch: TensorDict) -> dict[str, Tensor]:
        scored = self.agent(minibatch)
        terms = {
            KL: valid_mean(scored["kl"], scored.get("valid", None)),
            RATIO_ERROR: scored["log_ratio"].detach().exp().sub(1).abs().max(),
        }
        for name, objective in zip(self.names, self.objectives, strict=True):
            for key, value in reduce_terms(objective, scored).items():  # type: ignore[arg-type]
                terms[f"{name}/{key}"] = value
        return terms


class LatestLosses:
    """Makes ``Losses`` anew only for other parts: it is asked for before every update."""

    def __init__(self) -> None:
        self.parts: list[object] = []

    def of(self, agent: Agent, objectives: Mapping[str, Objective]) -> Losses:
        parts = [agent, *objectives.items()]
        if parts != self.parts:
            self.parts, self.losses = parts, Losses(agent, objectives)
        return self.losses
