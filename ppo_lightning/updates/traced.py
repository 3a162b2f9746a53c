"""The same losses as a graph: the gradient alone, or the whole step with clipping and Adam."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.batch import select_rows, valid_steps
from ppo_lightning.errors import SettingError
from ppo_lightning.runtime import processes, randomness
from ppo_lightning.tracing import Program
from ppo_lightning.tracing.recorder import is_tracing
from ppo_lightning.updates import adam
from ppo_lightning.updates.eager import GRADIENT_NORM, Terms, Update
from ppo_lightning.updates.gradients import in_memory_order, views_of
from ppo_lightning.updates.losses import RATIO_ERROR, Losses
from ppo_lightning.updates.micro_batches import (
    has_scalar_loss,
    is_uneven,
    mean_steps,
    share_of_steps,
)
from ppo_lightning.updates.padding import Padding, ragged_columns
from ppo_lightning.updates.passes import TracedPasses
from ppo_lightning.updates.plan import Plan


class Problem(NamedTuple):
    """What the graphs read beside the samples."""

    losses: Losses
    parameters: Sequence[nn.Parameter]
    gradient: Tensor

    def gradient_of(
        self, samples: TensorDict, padded: dict[Any, Tensor], indices: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        minibatch = select_rows(samples, indices)
        for key, values in padded.items():
            minibatch.set(key, values)
        loss, terms = self.losses(minibatch)
        if not loss.requires_grad:  # everything that it reads is frozen
            return torch.zeros_like(self.gradient), terms
        if not is_tracing():  # some code, such as a reentrant checkpoint, needs a real backward
            self.gradient.zero_()
            loss.backward()
            return self.gradient, terms
        slopes = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return torch.cat(list(map(in_memory_order, slopes, self.parameters))), terms


def write_gradient(problem: Problem, *minibatch: Any) -> Terms:
    gradient, terms = problem.gradient_of(*minibatch)
    problem.gradient.copy_(gradient)
    return tuple(terms), torch.stack(list(terms.values()))


def take_step(problem: Problem, vectors: adam.Vectors, *minibatch: Any) -> Terms:
    gradient, terms = problem.gradient_of(*minibatch)
    terms[GRADIENT_NORM] = adam.descend(vectors, gradient)
    return tuple(terms), torch.stack(list(terms.values()))


def descend(vectors: adam.Vectors, values: Tensor) -> Tensor:
    return torch.cat([values, adam.descend(vectors, vectors.gradient)[None]])


class TracedGradient(Update):
    """Forward and backward as one graph. Any optimiser and any number of processes."""

    extent = "gradient"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert plan.mode is not None
        self.mode, self.is_required = plan.mode, plan.must_compile
        (self.gradient,) = self.vectors
        self.problem = Problem(self.losses, self.parameters, self.gradient)
        self.program = self.traced(write_gradient)
        #: A graph sees some of a minibatch's steps, and a scalar loss may depend on them all.
        self.is_checked = processes.count() == 1 and self.accumulation == 1
        self.has_scalar_loss = False
        #: The latest samples, and their padding if they need any.
        self.samples: TensorDict | None = None
        self.padding: Padding | None = None
        agent = self.losses.agent
        if plan.pass_mode and agent is not None and agent.gains_from_compiling():
            self.passes = TracedPasses(plan.pass_mode)

    @property
    def description(self) -> str:
        if self.has_scalar_loss or self.program.obstacle:
            return super().description
        return f"{self.program.mode} {self.extent}"

    def traced(self, function: Callable[..., Terms]) -> Program:
        return Program(function, self.mode, "update", self.on_obstacle)

    def on_obstacle(self, obstacle: str, is_certain: bool) -> None:
        if self.is_required and is_certain:
            raise SettingError(
                f"compile=true, but the update cannot be compiled ({obstacle}). "
                "Use compile=auto or compile=false"
            )
        rank_zero_info(f"The update runs eagerly, since {obstacle}.")

    def steps(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> Iterator[Terms]:
        self.read(samples)
        return super().steps(samples, minibatches)

    def read(self, samples: TensorDict) -> None:
        if not self.is_checked:
            self.check_losses(samples)
        if samples is not self.samples:
            self.samples = samples
            self.padding = Padding(samples) if ragged_columns(samples) else None

    def check_losses(self, samples: TensorDict) -> None:
        self.is_checked = True
        with torch.no_grad(), randomness.undisturbed():
            returned = self.losses.unaveraged(self.losses.score(samples[:2]))
        self.has_scalar_loss = any(processes.gather(has_scalar_loss(returned)))
        if self.has_scalar_loss:
            rank_zero_info("The update runs eagerly, since a scalar loss needs whole minibatches.")

    def finish(self) -> dict[str, float]:
        self.samples = self.padding = None
        self.is_required = False  # a later change that does not trace need not end the run
        return super().finish()

    def run(
        self, held: Sequence[Any], samples: TensorDict, minibatches: Sequence[Tensor]
    ) -> Iterator[Terms]:
        """The program's results for each group of indices."""
        if self.padding is None:
            yield from self.program.each((*held, samples, {}), zip(minibatches))
            return
        for indices in minibatches:
            if (padded := self.padding.of(indices)) is None:
                yield self.program.function(*held, samples, {}, indices)
            else:
                yield self.program(*held, self.padding.others, padded, indices)

    def compute_gradient(self, samples: TensorDict, indices: Tensor) -> dict[str, Tensor]:
        if self.has_scalar_loss:
            return super().compute_gradient(samples, indices)
        return dict(zip(*self.accumulate(samples, indices), strict=True))

    def accumulate(self, samples: TensorDict, indices: Tensor) -> Terms:
        """The gradient and the terms of this process's share of a minibatch's valid steps."""
        if self.accumulation == 1:
            ((names, values),) = self.run([self.problem], samples, [indices])
            if not is_uneven(samples):
                return names, values
            share = share_of_steps(samples["valid"][indices])
            self.gradient *= share
            return _joined(names, values[None], share[None])
        valid, gradient, rows, shares = (
            valid_steps(samples),
            torch.zeros_like(self.gradient),
            [],
            [],
        )
        whole = mean_steps(valid[indices])
        for micro_batch in indices.chunk(self.accumulation):
            ((names, values),) = self.run([self.problem], samples, [micro_batch])
            rows.append(values)
            shares.append(valid[micro_batch].sum() / whole)
            gradient += shares[-1] * self.gradient
        self.gradient.copy_(gradient)
        return _joined(names, torch.stack(rows), torch.stack(shares))


class TracedStep(TracedGradient):
    """Clips and applies Adam too, on one vector that each parameter is a view of.

    With one process that is in the same graph. With more, a second graph follows the averaging.
    """

    extent = "step"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.is_alone = processes.count() == 1
        if self.is_alone:
            self.program = self.traced(take_step)
        self.descent = Program(descend, self.mode, "optimiser's step")
        self.gather_weights()

    def arranged(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        """Odd sizes go last. A matrix that begins on a cache line can be twice as fast."""
        return sorted(parameters, key=lambda each: each.numel() % 16 != 0)

    def gather_weights(self) -> None:
        """Into a new vector, as the user may hold the old one."""
        self.weights = torch.empty_like(self.gradient)
        views = views_of(self.weights, self.parameters)
        for parameter, view in zip(self.parameters, views, strict=True):
            parameter.data = view.copy_(parameter.data)
        self.addresses = list(map(Tensor.data_ptr, self.parameters))
        self.gather_state()

    def gather_state(self) -> None:
        self.adam = adam.FlatAdam(self.optimizer, self.parameters, self.weights, self.gradient)

    def find_weights(self) -> None:
        if self.addresses != list(map(Tensor.data_ptr, self.parameters)):
            self.gather_weights()

    def refresh(self) -> None:
        self.find_weights()
        if not self.adam.holds_the_state():
            self.gather_state()

    def steps(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> Iterator[Terms]:
        self.read(samples)
        if self.has_scalar_loss:
            yield from super().steps(samples, minibatches)
            return
        self.gradients.attach()
        self.adam.read_settings(self.max_grad_norm)
        if self.is_alone:
            yield from self.run([self.problem, self.adam.vectors], samples, minibatches)
        else:
            yield from (self.step_together(samples, each) for each in minibatches)
        self.engine.count(self.optimizer, len(minibatches))

    def step_together(self, samples: TensorDict, indices: Tensor) -> Terms:
        names, values = self.accumulate(samples, indices)
        self.gradients.average_()
        return (*names, GRADIENT_NORM), self.descent(self.adam.vectors, values)


def _joined(names: tuple[str, ...], rows: Tensor, shares: Tensor) -> Terms:
    """From a row for each micro-batch. The ratio's error is a maximum, and the rest are means."""
    joined = (rows * shares[:, None]).sum(0)
    if RATIO_ERROR in names:
        largest = names.index(RATIO_ERROR)
        joined[largest] = rows[:, largest].max()
    return names, joined
