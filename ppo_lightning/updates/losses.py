"""The one definition of the loss, which the eager and the compiled update both run."""

from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.agents import Agent
from ppo_lightning.batch import valid_mean
from ppo_lightning.objectives.base import Objective, mean_of, terms_of
from ppo_lightning.objectives.means import MEANS, Mean, average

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
        return self.averaged(scored, self.unaveraged(scored))

    def unaveraged(self, scored: TensorDict) -> list[dict[str, Tensor]]:
        """What each objective returns."""
        return [terms_of(objective, scored) for objective in self.objectives]  # type: ignore[arg-type]

    def averaged(
        self, scored: TensorDict, unaveraged: list[dict[str, Tensor]], shares: Tensor | None = None
    ) -> dict[str, Tensor]:
        """For a piece of a minibatch, ``shares`` holds its weight in each kind of mean."""

        def weighed(mean: Tensor, over: Mean) -> Tensor:
            return mean if shares is None else mean * shares[MEANS.index(over)]

        log_ratio = scored["log_ratio"].detach()
        if "carried" in scored.keys():  # earlier weights chose those steps
            log_ratio = torch.where(scored["carried"], 0, log_ratio)
        terms = {
            KL: weighed(valid_mean(scored["kl"], scored.get("valid", None)), "tokens"),
            RATIO_ERROR: log_ratio.exp().sub(1).abs().max(),
        }
        for name, over, returned in zip(self.names, self.means(), unaveraged, strict=True):
            for key, values in returned.items():
                terms[f"{name}/{key}"] = weighed(average(values, scored, over), over)
        return terms

    def means(self) -> list[Mean]:
        return [mean_of(objective) for objective in self.objectives]  # type: ignore[arg-type]


class LatestLosses:
    """Makes ``Losses`` anew only for other parts: it is asked for before every update."""

    def __init__(self) -> None:
        self.parts: list[object] = []

    def of(self, agent: Agent, objectives: Mapping[str, Objective]) -> Losses:
        parts = [agent, *objectives.items()]
        if parts != self.parts:
            self.parts, self.losses = parts, Losses(agent, objectives)
        return self.losses
