from abc import ABC, abstractmethod
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.component import Component
from ppo_lightning.errors import ContractError
from ppo_lightning.objectives.means import Mean, average, require_mean


class Objective(Component, ABC):
    """One term of the loss. Its parameters train; its buffers are saved and can be scheduled.

    It is compiled with the rest of the update. The update runs eagerly instead if ``forward``
    branches on a tensor's value, calls ``item`` or changes state.

    A scalar loss gets the scores of the whole minibatch at once, however that is split. Under
    ``accumulation`` this costs one more forward pass.
    """

    #: How its per-step terms are averaged: over ``tokens`` (valid steps), ``responses``, or by a
    #: ``constant``.
    average_over: Mean = "tokens"

    @abstractmethod
    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        """Return ``loss`` and any metrics, each per step or a scalar.

        Per-step terms are averaged over valid steps by the caller. A scalar is taken as it is, so
        a loss over the whole minibatch reads ``valid`` itself.
        """


def reduce_terms(component: Any, batch: TensorDict) -> dict[str, Tensor]:
    """Run an objective, or a transform's ``loss``, and average each term over the valid steps."""
    over = mean_of(component)
    return {key: average(term, batch, over) for key, term in terms_of(component, batch).items()}


def mean_of(component: Component) -> Mean:
    over = component.average_over if isinstance(component, Objective) else "tokens"
    require_mean(over)
    return over


def terms_of(component: Any, batch: TensorDict) -> dict[str, Tensor]:
    """Run an objective, or a transform's ``loss``, and hold it to its contract."""
    name, method = type(component).__name__, "forward"
    if isinstance(component, Objective):
        terms = component(batch)
    else:
        terms, method = component.loss(batch), "loss"
    if not isinstance(terms, dict) or "loss" not in terms:
        found = f"the keys {list(terms)}" if isinstance(terms, dict) else type(terms).__name__
        raise ContractError(f"{name}.{method} must return a dict with 'loss', but returned {found}")
    for key, term in terms.items():
        if not isinstance(term, Tensor):
            raise ContractError(f"{name} returned '{key}' as {type(term).__name__}; use a tensor")
        if term.ndim and term.shape != batch.batch_size:
            raise ContractError(
                f"{name} returned '{key}' with shape {list(term.shape)}; it must be a scalar or "
                f"have the batch's shape, {list(batch.batch_size)}"
            )
    return terms
