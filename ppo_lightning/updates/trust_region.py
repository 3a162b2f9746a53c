"""TRPO's policy step (Schulman et al., arXiv 1502.05477)."""

from collections.abc import Callable, Iterable, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ppo_lightning.errors import require_positive, require_range
from ppo_lightning.runtime import processes, randomness
from ppo_lightning.updates.eager import GRADIENT_NORM
from ppo_lightning.updates.losses import KL, RATIO_ERROR, Losses
from ppo_lightning.updates.micro_batches import is_uneven, share_of_steps

SHRINK = 0.8


class TrustRegion:
    """Lowers the loss subject to ``mean KL(old, new) <= max_kl``, on a whole rollout at once."""

    def __init__(self, max_kl: float, iterations: int, damping: float, backtracks: int) -> None:
        require_positive("max_kl", max_kl)
        require_range("cg_iterations", iterations, 1)
        require_range("damping", damping, 0)
        require_range("backtracks", backtracks, 0)
        self.max_kl = max_kl
        self.iterations = iterations
        self.damping = damping
        self.backtracks = backtracks

    def step(
        self, losses: Losses, parameters: Sequence[nn.Parameter], samples: TensorDict
    ) -> dict[str, float]:
        def gradient_of(value: Tensor, again: bool = False) -> Tensor:
            return _flat(
                torch.autograd.grad(
                    value, parameters, retain_graph=True, create_graph=again, materialize_grads=True
                )
            )

        # Fused attention and cuDNN's recurrent layers have no second derivative.
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            terms = _weighed_terms(losses, samples)
        gradient = processes.average_(gradient_of(losses.total(terms)))
        slope = gradient_of(terms[KL], again=True)

        def fisher_times(vector: Tensor) -> Tensor:
            return processes.average_(gradient_of((slope * vector).sum())) + self.damping * vector

        direction = conjugate_gradient(fisher_times, -gradient, self.iterations)
        # The step at which the quadratic model of KL reaches its limit.
        step = direction * (2 * self.max_kl / (direction * fisher_times(direction)).sum()).sqrt()
        share = self._search(losses, parameters, samples, step, losses.total(terms).detach())
        metrics = {key: float(value.detach()) for key, value in terms.items() if key != KL}
        return metrics | {GRADIENT_NORM: float(gradient.norm()), "trust_region/step_share": share}

    @torch.no_grad()
    def _search(
        self,
        losses: Losses,
        parameters: Sequence[nn.Parameter],
        samples: TensorDict,
        step: Tensor,
        before: Tensor,
    ) -> float:
        """Shrink the step until it lowers the loss within the limit; if none does, stay put."""
        start = _flat(parameters)
        for share in (SHRINK**tries for tries in range(self.backtracks + 1)):
            _assign(parameters, start + share * step)
            terms = _weighed_terms(losses, samples)
            change, kl = processes.average_(torch.stack([losses.total(terms) - before, terms[KL]]))
            if change < 0 and kl <= self.max_kl:
                return share
        _assign(parameters, start)
        return 0.0


def _weighed_terms(losses: Losses, samples: TensorDict) -> dict[str, Tensor]:
    """Such that their means over the processes are means over all the valid steps."""
    undo_draws = randomness.marked()
    terms = losses.terms(samples)
    undo_draws()  # the line search compares losses, so each gets the same random numbers
    if not is_uneven(samples):
        return terms
    share = share_of_steps(samples["valid"])
    return {key: term if key == RATIO_ERROR else term * share for key, term in terms.items()}


def conjugate_gradient(times: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """An approximate ``x`` with ``times(x) = target``, for a positive definite ``times``."""
    solution, residual, direction = torch.zeros_like(target), target, target
    size = first = residual.square().sum()
    for _ in range(steps):
        if size <= 1e-12 * first:
            break
        product = times(direction)
        length = size / (direction * product).sum()
        solution, residual = solution + length * direction, residual - length * product
        size, previous = residual.square().sum(), size
        direction = residual + size / previous * direction
    return solution


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _assign(parameters: Sequence[nn.Parameter], vector: Tensor) -> None:
    for parameter, chunk in zip(
        parameters, vector.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.copy_(chunk.view_as(parameter))
