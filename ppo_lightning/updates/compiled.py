"""The same losses, compiled: the gradient alone, or the whole step with clipping and Adam."""

import logging
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.batch import valid_steps
from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.runtime import processes, randomness
from ppo_lightning.runtime.graph import Graph, HeldParameter
from ppo_lightning.runtime.products import NetworkGraph
from ppo_lightning.updates.eager import GRADIENT_NORM, Update
from ppo_lightning.updates.losses import RATIO_ERROR
from ppo_lightning.updates.micro_batches import (
    has_scalar_loss,
    is_uneven,
    mean_steps,
    share_of_steps,
)
from ppo_lightning.updates.padding import Padding, ragged_columns
from ppo_lightning.updates.passes import CompiledPasses
from ppo_lightning.updates.plan import Plan

log = logging.getLogger(__name__)
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def _places(parameters: Sequence[Tensor], model: nn.Module) -> list[tuple[str, int]]:
    """Each name under which a layer holds one of ``parameters``, and which one that is.

    A tied weight has several. Left to ``functional_call``, finding them is a fifth of the tracing.
    """
    numbers = {parameter: at for at, parameter in enumerate(parameters)}
    return [
        (name, numbers[parameter])
        for path, layer in model.named_modules()
        for name, parameter in layer.named_parameters(path, recurse=False, remove_duplicate=False)
        if parameter in numbers
    ]


class CompiledGradient(Update):
    """Compiles forward and backward as one graph. Any optimiser and any number of processes."""

    description = "compiled gradient"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.required, losses = plan.must_compile, plan.losses
        self.gather_weights()
        self.gather_gradients()  # again, since the weights may have lain otherwise
        (self.gradient,) = self.vectors
        self.is_checked = processes.count() == 1 and self.accumulation == 1
        self.places = _places(self.parameters, losses)
        self.shapes = [tuple(parameter.shape) for parameter in self.parameters]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.graph: Graph | None = NetworkGraph(self.traced, self.weights.device, self.parameters)
        #: What the numbers in the graph's last output are.
        self.names: list[str] = []
        self.samples: TensorDict | None = None
        self.padding: Padding | None = None
        #: The minibatch's sets and graphs, or None if they are not worth padding.
        self.padded: dict[tuple[str, ...], Tensor] | None = {}
        if losses.agent is not None and losses.agent.gains_from_compiling():
            self.passes = CompiledPasses()

    def gather_weights(self) -> None:
        """Make each parameter a view of one vector: a new one, as the user may hold the old."""
        self.weights = torch.cat([each.detach().flatten() for each in self.parameters])
        for parameter, view in zip(self.parameters, self.views(self.weights), strict=True):
            parameter.data = view
        self.addresses = [parameter.data_ptr() for parameter in self.parameters]

    def views(self, vector: Tensor) -> list[Tensor]:
        chunks = vector.split([parameter.numel() for parameter in self.parameters])
        return [chunk.view(p.shape) for chunk, p in zip(chunks, self.parameters, strict=True)]

    def refresh(self) -> None:
        self.find_weights()

    def find_weights(self) -> None:
        if self.addresses != [parameter.data_ptr() for parameter in self.parameters]:
            self.gather_weights()
            if self.graph is not None:
                self.graph.recheck()

    def gradient_of(self, indices: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        if self.padded is None:
            return self.eager_gradient_of(indices)
        minibatch = TensorDict(batch_size=[len(indices), *self.sample_shape])
        for key, values in self.padded.items():
            minibatch.set(key, values)
        for key, column in zip(self.keys, self.columns, strict=True):
            minibatch.set(key, column[indices])

        def loss(weights: Tensor) -> Any:
            chunks = zip(self.shapes, weights.split(self.sizes), strict=True)
            views = [chunk.view(shape) for shape, chunk in chunks]
            parameters = {name: views[at] for name, at in self.places}
            return torch.func.functional_call(
                self.losses, parameters, (minibatch,), tie_weights=False
            )

        return torch.func.grad(loss, has_aux=True)(self.weights)

    def eager_gradient_of(self, indices: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        loss, terms = self.losses(cast(TensorDict, self.samples)[indices])
        slopes = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return torch.cat([slope.flatten() for slope in slopes]), dict(terms)

    def traced(self, indices: Tensor, *extra: Tensor) -> tuple[Tensor, ...]:
        gradient, terms = self.gradient_of(indices)
        self.gradient.copy_(gradient)
        self.names = list(terms)
        return (torch.stack(list(terms.values())),)

    def run_steps(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> None:
        self.read_columns(samples)
        super().run_steps(samples, minibatches)

    def check_losses(self, samples: TensorDict) -> None:
        """A graph sees some of a minibatch's steps, and a scalar loss may depend on them all."""
        self.is_checked = True
        with torch.no_grad(), randomness.undisturbed():
            returned = self.losses.unaveraged(self.losses.score(samples[:2]))
        if any(processes.gather(has_scalar_loss(returned))):
            rank_zero_info("The update runs eagerly, since a scalar loss needs whole minibatches.")
            self.graph, self.description = None, Update.description

    def read_columns(self, samples: TensorDict) -> None:
        if not self.is_checked:
            self.check_losses(samples)
        if samples is not self.samples and self.graph is not None:
            ragged = ragged_columns(samples)
            self.padding, self.padded = Padding(ragged) if ragged else None, {}
            items = [item for item in samples.items(True, True) if item[0] not in ragged]
            self.samples, self.keys = samples, [key for key, _ in items]
            self.columns = [column.contiguous() for _, column in items]
            self.sample_shape = list(samples.batch_size[1:])
            self.graph.recheck()

    def finish(self) -> dict[str, float]:
        self.samples, self.columns, self.padding, self.padded = None, [], None, {}
        if self.graph is not None:
            self.graph.recheck()
            self.graph.settled = True
            self.required = False  # a later change that does not trace need not end the run
        return super().finish()

    def compute_gradient(self, samples: TensorDict, indices: Tensor) -> dict[str, Tensor]:
        result = self.accumulate(samples, indices)
        if result is None:
            return super().compute_gradient(samples, indices)
        # The optimiser's hooks run between these calls, and may change anything.
        cast(Graph, self.graph).recheck()
        return dict(zip(self.names, result, strict=True))

    def accumulate(self, samples: TensorDict, indices: Tensor) -> Tensor | None:
        """The gradient and the terms of a minibatch, from those of its micro-batches."""
        if self.accumulation == 1:
            terms = self.run_graph(indices)
            return None if terms is None else self.weigh(samples, indices, terms)
        valid, gradient, rows, shares = valid_steps(samples), 0 * self.weights, [], []
        whole = mean_steps(valid[indices])
        for micro_batch in indices.chunk(self.accumulation):
            if (terms := self.run_graph(micro_batch)) is None:
                return None
            rows.append(terms)
            shares.append(valid[micro_batch].sum() / whole)
            gradient += shares[-1] * self.gradient
        self.gradient.copy_(gradient)
        return self.joined(torch.stack(rows), torch.stack(shares))

    def weigh(self, samples: TensorDict, indices: Tensor, terms: Tensor) -> Tensor:
        """Make this process's gradient and terms count as its share of all the valid steps."""
        if not is_uneven(samples):
            return terms
        share = share_of_steps(samples["valid"][indices])
        self.gradient *= share
        return self.joined(terms[None], share[None])

    def joined(self, terms: Tensor, shares: Tensor) -> Tensor:
        """From a row for each micro-batch. The ratio's error is a maximum, and the rest means."""
        joined = (terms * shares[:, None]).sum(0)
        if RATIO_ERROR in self.names:
            largest = self.names.index(RATIO_ERROR)
            joined[largest] = terms[:, largest].max()
        return joined

    def run_graph(self, *arguments: Tensor) -> Tensor | None:
        """The terms of the loss; None if it cannot be compiled, and then nothing has changed."""
        if self.graph is None:
            return None
        if self.padding is not None:
            self.padded = self.padding.of(arguments[0])
            if self.padded is None:
                return self.traced(*arguments)[0]
            self.graph.recheck()
        try:
            return self.graph(self, *arguments)[0]
        except Exception as error:
            log.debug("compiling failed", exc_info=True)
            self.graph, self.description = None, Update.description
            if isinstance(getattr(error, "inner_exception", error), HeldParameter):
                rank_zero_info(
                    "The update runs eagerly, since a component holds a parameter of another's, "
                    "and compiled code would give it no gradient."
                )
                return None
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

    With one process that is in the graph. With more, a second graph follows the averaging.
    """

    description = "compiled step"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.alone = processes.count() == 1
        self.descent = Graph(self.traced_descent, self.weights.device)
        self.rates = torch.zeros_like(self.weights)
        self.rate_views = self.views(self.rates)
        self.rates_read: dict[int, float] = {}
        self.gather_state()

    def gather_state(self) -> None:
        """Make the optimiser's state views of three vectors."""
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.steps = self.weights.new_zeros(len(self.parameters))
        views = zip(self.steps, self.views(self.mean), self.views(self.square), strict=True)
        for parameter, own in zip(self.parameters, views, strict=True):
            state = self.optimizer.state[parameter]
            for key, view in zip(ADAM_STATE, own, strict=True):
                if key in state:
                    view.copy_(torch.as_tensor(state[key]))
                state[key] = view
        self.state_addresses = self._state_addresses()
        self.taken = int(self.steps[0])

    def refresh(self) -> None:
        super().refresh()
        if self.state_addresses != self._state_addresses():
            self.gather_state()
        self.taken = int(self.steps[0])
        self.descent.recheck()

    def _state_addresses(self) -> list[int | None]:
        states = [self.optimizer.state[parameter] for parameter in self.parameters]
        values = (state.get(key) for state in states for key in ADAM_STATE)
        return [value.data_ptr() if isinstance(value, Tensor) else None for value in values]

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
        mean_correction, square_correction, mean_share, square_share, eps, max_norm = corrections
        norm = gradient.norm()
        gradient = gradient * ((norm + 1e-6).reciprocal() * max_norm).clamp(max=1)
        self.mean.lerp_(gradient, mean_share)
        self.square.lerp_(gradient.square(), square_share)
        scale = (self.square / square_correction).sqrt() + eps
        self.weights.sub_(self.rates / mean_correction * self.mean / scale)
        return norm

    def settings_for(self, steps: int) -> Sequence[Tensor]:
        """A row for each step. They are the graph's input, so a change needs no compiling."""
        group = self.optimizer.param_groups[0]
        first, second = map(float, group["betas"])
        max_norm = math.inf if self.max_grad_norm is None else self.max_grad_norm
        rows = [
            (1 - first**step, 1 - second**step, 1 - first, 1 - second, group["eps"], max_norm)
            for step in range(self.taken + 1, self.taken + steps + 1)
        ]
        return self.weights.new_tensor(rows).unbind()

    def compute_gradient(self, samples: TensorDict, indices: Tensor) -> dict[str, Tensor]:
        return Update.compute_gradient(self, samples, indices)

    def read_rates(self) -> None:
        groups = self.optimizer.param_groups
        rates = {id(each): float(group["lr"]) for group in groups for each in group["params"]}
        if rates != self.rates_read:
            self.rates_read = rates
            for parameter, view in zip(self.parameters, self.rate_views, strict=True):
                view.fill_(rates.get(id(parameter), 0))

    def run_steps(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> None:
        self.read_rates()
        self.read_columns(samples)

        rows = []
        for indices, settings in zip(minibatches, self.settings_for(len(minibatches)), strict=True):
            result = self.run_graph(indices, settings)
            if result is None:
                break
            if not self.alone:
                result = self.weigh(samples, indices, result)
                processes.average_(self.gradient)
                (result,) = self.descent(self, result, settings)
            rows.append(result)
        if rows:
            names = self.names if self.alone else [*self.names, GRADIENT_NORM]
            self.epochs[-1].append((names, torch.stack(rows)))
            self._count_steps(len(rows))
        super().run_steps(samples, minibatches[len(rows) :])

    def _count_steps(self, steps: int) -> None:
        self.steps += steps
        self.taken += steps
        self.engine.count(self.optimizer, steps)
