"""One phase of optimisation: epochs of minibatches, for an optimiser and some objectives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from ppo_lightning.agents import Agent
from ppo_lightning.batch import as_samples, minibatches
from ppo_lightning.component import Component, lend
from ppo_lightning.errors import SettingError, require_positive, require_range
from ppo_lightning.objectives import Objective
from ppo_lightning.runtime import processes
from ppo_lightning.tracing import MODES, Compile
from ppo_lightning.updates import optimizers
from ppo_lightning.updates.eager import Update
from ppo_lightning.updates.engines import Engine
from ppo_lightning.updates.guard import Guard
from ppo_lightning.updates.losses import RATIO_ERROR, LatestLosses
from ppo_lightning.updates.plan import Plan

Trained = Literal["agent", "actor", "critic"]


class Learner(Component):
    """An optimiser of its own, for a further phase of training or a further network.

    Keep it in an attribute of an algorithm or of a component, and call ``fit``. It then has the
    run's precision and processes, its metrics are logged, and a resume restores its optimiser.

    Args:
        objectives: The terms of its loss, by name. Only this learner moves their parameters.
        trains: What it moves of the agent, which then scores each minibatch for the objectives.
            With ``actor`` there may be no ``value``. With None they get the minibatch as it is.
        optimizer: As for ``PPO``.
        learning_rate: A schedule can move it, as ``NAME/learning_rate``.
        epochs: Passes over the batch in each ``fit``.
        minibatch_size: Steps in each optimiser step, in each process.
        accumulation: Each minibatch is cut into this many micro-batches, to save memory.
        max_grad_norm: The gradient is shrunk to this norm. None leaves it as it is.
        compile: As for ``PPO``. With ``auto`` it is run as the algorithm's own update is.
    """

    agent: Agent | None = None
    learning_rate: Tensor
    _made: Optimizer | None
    _guard: Guard | None
    _losses: LatestLosses
    _unlogged: dict[str, float]

    def __init__(
        self,
        objectives: Mapping[str, Objective],
        *,
        trains: Trained | None = None,
        optimizer: optimizers.OptimizerMaker = torch.optim.Adam,
        learning_rate: float = 3e-4,
        epochs: int = 1,
        minibatch_size: int = 256,
        accumulation: int = 1,
        max_grad_norm: float | None = 0.5,
        compile: Compile = "auto",
    ) -> None:
        super().__init__()
        if trains not in (None, *get_args(Trained)):
            raise SettingError(f"trains={trains!r} is not one of {get_args(Trained)} and None")
        require_range("epochs", epochs, 1)
        require_settings(minibatch_size, max_grad_norm, compile)
        require_range("accumulation", accumulation, 1)
        self.objectives: Any = nn.ModuleDict(dict(objectives))
        self.register_coefficient("learning_rate", learning_rate)
        self.trains, self.optimizer, self.epochs = trains, optimizer, epochs
        self.minibatch_size, self.accumulation = minibatch_size, accumulation
        self.max_grad_norm, self.compile_update = max_grad_norm, compile
        self.engine = Engine()
        self.restart()

    def fit(self, batch: TensorDict) -> dict[str, float]:
        """Train on a ``[B, T]`` batch, and return the mean of each term. All processes call it."""
        samples = self._samples(batch)
        for _ in range(self.epochs):
            groups = minibatches(samples, self.minibatch_size, self.engine.shuffling)
            if len(set(processes.gather(len(groups)))) > 1:
                raise SettingError(
                    "the processes' batches differ in their numbers of minibatches; give each as "
                    "many steps, and mark those that do not count in 'valid'"
                )
            self.run_epoch(samples, groups)
        means = self.finish()
        means.pop(RATIO_ERROR, None)  # its batch may be from any earlier policy
        self._unlogged = {key.removeprefix("update/"): value for key, value in means.items()}
        return dict(self._unlogged)

    def run_epoch(self, samples: TensorDict, minibatches: Sequence[Tensor]) -> None:
        """Take one optimiser step on each group of indices."""
        guard = self._guarded()
        if not guard.update.epochs or not guard.trains_the_same():
            guard.follow(self.plan())
        guard.update.find_weights()
        with torch.enable_grad(), self.engine.precision():
            if not guard.hooks:
                guard.update.run_epoch(samples, minibatches)
                return
            guard.update.epochs.append([])
            for indices in minibatches:  # the user's hook may change anything between them
                guard.follow(self.plan())
                guard.update.run_steps(samples, [indices])

    def epoch_kl(self) -> float:
        """The mean KL of the latest epoch's minibatches, the same in every process."""
        return self.form.epoch_kl()

    def finish(self) -> dict[str, float]:
        """End the update, and return each term's mean over its minibatches."""
        return self.form.finish()

    @property
    def form(self) -> Update:
        """What takes its steps at present, eagerly or as a graph."""
        return self._guarded().update

    @property
    def description(self) -> str:
        return self.form.description

    def plan(self) -> Plan:
        """It is read before each update, so its settings may change in mid-run."""
        if self.trains and self.agent is None:
            raise SettingError(
                f"a Learner that trains the {self.trains} has no agent; keep it in an attribute of "
                "the algorithm or of one of its components"
            )
        agent = self.agent if self.trains else None
        losses = self._losses.of(agent, self.objectives, policy_only=self.trains == "actor")
        optimizer = self._made = self._made or self._make_optimizer()
        optimizers.set_learning_rate(optimizer, float(self.learning_rate), freeze_actor=False)
        wish = self.compile_update
        mode = self.engine.mode if wish == "auto" else MODES[wish]
        settings = self.max_grad_norm, self.accumulation, mode, wish is True
        return Plan(self.engine, losses, optimizer, *settings)

    def metrics(self) -> dict[str, float]:
        logged, self._unlogged = self._unlogged, {}
        return logged

    def bind_to(self, name: str, agent: Agent) -> None:
        super().bind_to(name, agent)
        lend(agent, self)

    def inner_components(self) -> Mapping[str, Component]:
        return dict(self.objectives.items())

    def restart(self, saved: Mapping[str, Any] | None = None) -> None:
        """Begin with a new optimiser, which takes the ``saved`` state when it is first needed."""
        self._saved, self._made, self._guard = saved, None, None
        self._losses, self._unlogged = LatestLosses(), {}

    def optimizer_state(self) -> Mapping[str, Any] | None:
        """What ``restart`` takes."""
        if self._made is None:
            return self._saved
        return {"state": self._made.state_dict(), "settings": self._settings}

    def _make_optimizer(self) -> Optimizer:
        named = dict(self.objectives.named_parameters())
        if self.trains and self.agent is not None:
            moved = set(_parameters_of(self.agent, self.trains))
            of_agent = self.agent.named_parameters(prefix="agent")
            named = {name: each for name, each in of_agent if each in moved} | named
        # Frozen ones too, so that the saved state fits whichever have been thawed since.
        groups = [{"params": list(named.values()), "role": "other"}]
        made = optimizers.make_optimizer(self.optimizer, groups, named, self.engine.scaler is None)
        self._settings = optimizers.settings_of(made)
        if self._saved is not None:
            optimizers.require_same_settings(self._settings, self._saved["settings"])
            made.load_state_dict(self._saved["state"])
        return made

    def _guarded(self) -> Guard:
        if self._guard is None:
            self._guard = Guard(self.plan())
        return self._guard

    def _samples(self, batch: TensorDict) -> TensorDict:
        if "done" not in batch.keys():  # which gives the steps' shape and device
            leaf = next(iter(batch.values(include_nested=True, leaves_only=True)))
            batch = batch.copy().set("done", leaf.new_zeros(batch.shape, dtype=torch.bool))
        if not self.trains or self.agent is None:
            return as_samples(batch, 1)
        return as_samples(batch, self.agent.sequence_length or batch.shape[-1])

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no run."""
        return super().__getstate__() | {"engine": Engine(), "_guard": None}


class PlannedLearner(Learner):
    """An algorithm's own, whose objectives and settings lie in the algorithm's attributes."""

    def __init__(self, engine: Engine, plan: Callable[[], Plan]) -> None:
        super().__init__({})
        self.engine, self._plan = engine, plan

    def plan(self) -> Plan:
        return self._plan()


def _parameters_of(agent: Agent, trains: Trained) -> Iterator[nn.Parameter]:
    if trains == "agent":
        return agent.parameters()
    return agent.actor_parameters() if trains == "actor" else agent.critic_parameters()


def require_settings(minibatch_size: int, max_grad_norm: float | None, compile: object) -> None:
    require_range("minibatch_size", minibatch_size, 1)
    if max_grad_norm is not None:
        require_positive("max_grad_norm", max_grad_norm)
    if compile not in (choices := ("auto", *MODES)):
        raise SettingError(f"compile={compile!r} is not one of {choices}")
