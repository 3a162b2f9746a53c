"""The same losses, compiled: the gradient alone, or the whole step with clipping and Adam."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning import processes
from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.updates.eager import GRADIENT_NORM, Update, clip_
from ppo_lightning.updates.graph import Graph
from ppo_lightning.updates.losses import Losses

log = logging.getLogger(__name__)


class CompiledGradient(Update):
    """Compiles forward and backward as one graph. Any optimiser and any number of processes."""

    description = "compiled gradient"

    def __init__(
        self, module: LightningModule, losses: Losses, max_grad_norm: float | None, required: bool
    ) -> None:
        super().__init__(module, losses, max_grad_norm)
        self.required = required
        self.weights = nn.utils.parameters_to_vector(self.parameters).detach()
        for parameter, view in zip(self.parameters, self.views(self.weights), strict=True):
            parameter.data = view
        names = {parameter: name for name, parameter in losses.named_parameters()}
        self.layout = [(names[parameter], tuple(parameter.shape)) for parameter in self.parameters]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.graph: Graph | None = Graph(self.traced, self.weights.device)
        #: What the numbers in the graph's last output are.
        self.names: list[str] = []
        self.samples: TensorDict | None = None

    def gradient_of(self, indices: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        minibatch = TensorDict(batch_size=[len(indices), *self.sample_shape])
        for key, column in zip(self.keys, self.columns, strict=True):
            minibatch.set(key, column[indices])

        def loss(weights: Tensor) -> Any:
            parts = zip(self.layout, weights.split(self.sizes), strict=True)
            parameters = {name: part.view(shape) for (name, shape), part in parts}
            return torch.func.functional_call(self.losses, parameters, (minibatch,))

        return torch.func.grad(loss, has_aux=True)(self.weights)

    def traced(self, indices: Tensor, *extra: Tensor) -> tuple[Tensor, ...]:
        gradient, terms = self.gradient_of(indices)
        self.gradient.copy_(gradient)
        self.names = list(terms)
        return (torch.stack(list(terms.values())),)

    def run_epoch(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> None:
        if samples is not self.samples and self.graph is not None:
            items = list(samples.items(include_nested=True, leaves_only=True))
            self.samples, self.keys = samples, [key for key, _ in items]
            self.columns = [column.contiguous() for _, column in items]
            self.sample_shape = list(samples.batch_size[1:])
            self.graph.recheck()
        super().run_epoch(samples, minibatches)

    def finish(self) -> dict[str, float]:
        self.samples, self.columns = None, []
        if self.graph is not None:
            self.graph.recheck()
        return super().finish()

    def compute_gradient(self, samples: TensorDict, indices: Tensor) -> dict[str, Tensor]:
        result = self.run_graph(indices)
        if result is None:
            return super().compute_gradient(samples, indices)
        # The optimiser's hooks run between these calls, and may change anything.
        cast(Graph, self.graph).recheck()
        return dict(zip(self.names, result, strict=True))

    def run_graph(self, *arguments: Tensor) -> Tensor | None:
        """The terms of the loss; None if it cannot be compiled, and then nothing has changed."""
        if self.graph is None:
            return None
        try:
            return self.graph(self, *arguments)[0]
        except Exception as error:
            log.debug("compiling failed", exc_info=True)
            self.graph, self.description = None, Update.description
            if self.required:
                raise SettingError(
                    f"compile=true, but the update cannot be compiled ({first_line(error)}). "
                    "Use compile=auto or compile=false"
                ) from error
            rank_zero_info(
                f"The update runs eagerly, since compiling failed ({first_line(error)})."
            )
            return None


class CompiledStep(CompiledGradient):
    """Clips and applies Adam on the one vector too. Adam's state stays the optimiser's own.

    With one process that is part of the graph. With more, a second graph follows the averaging.
    """

    description = "compiled step"

    def __init__(
        self, module: LightningModule, losses: Losses, max_grad_norm: float | None, required: bool
    ) -> None:
        super().__init__(module, losses, max_grad_norm, required)
        self.alone = processes.count() == 1
        self.descent = Graph(self.traced_descent, self.weights.device)
        group = self.optimizer.param_groups[0]
        self.betas, self.eps = tuple(group["betas"]), group["eps"]
        self.rates = torch.zeros_like(self.weights)
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.steps = self.weights.new_zeros(len(self.parameters))
        views = zip(self.steps, self.views(self.mean), self.views(self.square), strict=True)
        for parameter, parts in zip(self.parameters, views, strict=True):
            state = self.optimizer.state[parameter]
            for key, view in zip(("step", "exp_avg", "exp_avg_sq"), parts, strict=True):
                state[key] = view.copy_(state[key]) if key in state else view
        self.rate_views = dict(zip(self.parameters, self.views(self.rates), strict=True))

    def traced(self, indices: Tensor, *extra: Tensor) -> tuple[Tensor, ...]:
        if not self.alone:
            return CompiledGradient.traced(self, indices)
        gradient, terms = self.gradient_of(indices)
        terms[GRADIENT_NORM] = self.descend(gradient, *extra)
        self.names = list(terms)
        return (torch.stack(list(terms.values())),)

    def traced_descent(self, terms: Tensor, corrections: Tensor) -> tuple[Tensor]:
        return (torch.cat([terms, self.descend(self.gradient, corrections)[None]]),)

    def descend(self, gradient: Tensor, corrections: Tensor) -> Tensor:
        """Clip, take Adam's step, and return the norm from before clipping."""
        norm = clip_(gradient, self.max_grad_norm)
        self.mean.lerp_(gradient, 1 - self.betas[0])
        self.square.lerp_(gradient.square(), 1 - self.betas[1])
        scale = (self.square / corrections[1]).sqrt() + self.eps
        self.weights.sub_(self.rates / corrections[0] * self.mean / scale)
        return norm

    def compute_gradient(self, samples: TensorDict, indices: Tensor) -> dict[str, Tensor]:
        return Update.compute_gradient(self, samples, indices)

    def run_steps(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> None:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in self.rate_views:
                    self.rate_views[parameter].fill_(group["lr"])
        numbers = torch.arange(1, len(minibatches) + 1)[:, None] + int(self.steps[0])
        corrections = (1 - torch.tensor(self.betas, dtype=torch.float64) ** numbers).to(
            self.weights
        )

        rows = []
        for indices, correction in zip(minibatches, corrections, strict=True):
            result = self.run_graph(indices, correction)
            if result is None:
                break
            if not self.alone:
                processes.average_(self.gradient)
                (result,) = self.descent(self, result, correction)
            rows.append(result)
        if rows:
            names = self.names if self.alone else [*self.names, GRADIENT_NORM]
            self.epochs[-1].append((names, torch.stack(rows)))
            self._count_steps(len(rows))
        super().run_steps(samples, minibatches[len(rows) :])

    def _count_steps(self, steps: int) -> None:
        self.steps += steps
        # This is Lightning's global_step; ModelCheckpoint saves nothing while it stands still.
        progress = self.module.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        for tracker in (progress.total, progress.current):
            tracker.ready += steps
            tracker.completed += steps
