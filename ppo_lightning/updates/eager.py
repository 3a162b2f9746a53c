"""The plain update: gradient, all-reduce, clip, step. It honours every Lightning hook."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.agents.passes import Passes
from ppo_lightning.batch import select_rows
from ppo_lightning.runtime import processes, shards
from ppo_lightning.updates.gradients import gradients_of
from ppo_lightning.updates.losses import KL, RATIO_ERROR
from ppo_lightning.updates.micro_batches import MicroBatches
from ppo_lightning.updates.optimizers import all_parameters, match_layout
from ppo_lightning.updates.plan import Plan

GRADIENT_NORM = "update/gradient_norm"
#: The names of one minibatch's terms, and their values.
Terms = tuple[tuple[str, ...], Tensor]
#: On a CPU they are kept as numbers. A small tensor from each step would split the heap, which
#: could then grow by a compiled step's workspace in every call.
Kept = tuple[tuple[str, ...], Tensor | list[float]]


class Update:
    """The optimiser's steps on one rollout."""

    def __init__(self, plan: Plan) -> None:
        self.engine, self.losses, self.optimizer = plan.engine, plan.losses, plan.optimizer
        self.max_grad_norm, self.accumulation = plan.max_grad_norm, plan.accumulation
        self.parameters = self.arranged(plan.trained())
        self.is_sharded = any(map(shards.is_sharded, self.losses.parameters()))
        for parameter in all_parameters(self.optimizer):
            if not parameter.requires_grad:
                parameter.grad = None  # or momentum would go on moving it
        self.gather_gradients()
        self.epochs: list[list[Kept]] = []
        #: Runs the agent's forward passes over a whole rollout, in this update's form.
        self.passes = Passes()

    @property
    def description(self) -> str:
        return "eager"

    def arranged(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        """In the order that they take in a vector."""
        return parameters

    def gather_gradients(self) -> None:
        for parameter in self.parameters:
            match_layout(self.optimizer.state.get(parameter, {}), parameter)
        self.gradients = gradients_of(self.parameters, all_parameters(self.optimizer)[0].device)
        self.vectors = self.gradients.vectors

    def refresh(self) -> None:
        """The contents of the parameters or of the optimiser's state may have been replaced."""

    def find_weights(self) -> None:
        """Since the last epoch, another learner may have moved them in memory."""

    def run_epoch(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> None:
        """Take one optimiser step on each group of indices."""
        self.epochs.append([])
        self.run_steps(samples, minibatches)

    def run_steps(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> None:
        for names, values in self.steps(samples, minibatches):
            self.epochs[-1].append((names, values.tolist() if values.is_cpu else values))

    def steps(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> Iterator[Terms]:
        for indices in minibatches:
            self.gradients.attach()
            terms = self.compute_gradient(samples, indices)
            self.gradients.average_()
            scale = self.engine.loss_scale()
            terms[GRADIENT_NORM] = self.gradients.clip_(self.max_grad_norm, scale)
            self.engine.step(self.optimizer)
            yield tuple(terms), torch.stack(list(terms.values()))

    def compute_gradient(self, samples: TensorDict, indices: Tensor) -> dict[str, Tensor]:
        self.gradients.zero_()
        if self.accumulation > 1 or processes.count() > 1:
            micro_batches = MicroBatches(self.losses, samples, indices, self.accumulation)
            if self.is_sharded and self.accumulation > 1:
                micro_batches.keep_in_step()
            return micro_batches.backward(self._backward, self.engine.loss_scale)
        is_whole = len(indices) == len(samples)
        loss, terms = self.losses(samples if is_whole else select_rows(samples, indices))
        self._backward(loss)
        return dict(terms)

    def _backward(self, loss: Tensor) -> None:
        if loss.requires_grad:  # or everything that it reads is frozen
            self.engine.backward(loss)

    def epoch_kl(self) -> float:
        """The mean KL of the latest epoch's minibatches, the same in every process."""
        return processes.average_metrics(_means(self.epochs[-1]))[KL]

    def finish(self) -> dict[str, float]:
        """Each term's mean over this update's minibatches; the ratio error of its first."""
        steps = [step for epoch in self.epochs for step in epoch]
        (names, first), metrics = steps[0], _means(steps)
        if RATIO_ERROR in names:
            metrics[RATIO_ERROR] = float(first[names.index(RATIO_ERROR)])
        metrics["update/epochs"] = len(self.epochs)
        metrics.pop(KL, None)
        self.epochs = []
        return metrics


def _means(steps: list[Kept]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for names, alike in groupby(steps, key=itemgetter(0)):
        kept: list[Any] = [values for _, values in alike]
        rows = torch.stack(kept).tolist() if torch.is_tensor(kept[0]) else kept
        for name, *values in zip(names, *rows, strict=True):
            columns.setdefault(name, []).extend(values)
    return {name: sum(values) / len(values) for name, values in columns.items()}
