from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.errors import ContractError, require_range
from ppo_lightning.objectives.means import Mean, average, require_mean
from ppo_lightning.runtime.recorded import Recorded


class Objective(nn.Module, ABC, metaclass=Recorded):
    """One term of the loss. Its parameters train; its buffers are saved and can be scheduled."""

    #: How its per-step terms are averaged: over ``tokens`` (valid steps), ``responses``, or by a
    #: ``constant``.
    average_over: Mean = "tokens"

    @abstractmethod
    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        """Return ``loss`` and any metrics, each per step or a scalar.

        Per-step terms are averaged over valid steps by the caller. A scalar is taken as it is, so
        a loss over the whole minibatch reads ``valid`` itself.
        """

    def adapt(self, metrics: Mapping[str, float]) -> None:
        """Called once after each update, with that rollout's metrics averaged over processes."""

    def register_coefficient(self, name: str, value: float) -> None:
        """Keep a non-negative number as a buffer, so that it can change without a recompile."""
        require_range(name, value, 0)
        self.register_buffer(name, torch.tensor(float(value)))


def reduce_terms(objective: Objective, batch: TensorDict) -> dict[str, Tensor]:
    """Run an objective, and average each term over the valid steps."""
    over = mean_of(objective)
    return {key: average(term, batch, over) for key, term in terms_of(objective, batch).items()}


def mean_of(objective: Objective) -> Mean:
    over: Mean = getattr(objective, "average_over", "tokens")  # it need not be a subclass
    require_mean(over)
    return over


def terms_of(objective: Objective, batch: TensorDict) -> dict[str, Tensor]:
    """Run an objective, and hold it to its contract."""
    terms, name = objective(batch), type(objective).__name__
    if not isinstance(terms, dict) or "loss" not in terms:
        found = f"the keys {list(terms)}" if isinstance(terms, dict) else type(terms).__name__
        raise ContractError(f"{name}.forward must return a dict with 'loss', but returned {found}")
    for key, term in terms.items():
        if not isinstance(term, Tensor):
            raise ContractError(f"{name} returned '{key}' as {type(term).__name__}; use a tensor")
        if term.ndim and term.shape != batch.batch_size:
            raise ContractError(
                f"{name} returned '{key}' with shape {list(term.shape)}; it must be a scalar or "
                f"have the batch's shape, {list(batch.batch_size)}"
            )
    return terms
