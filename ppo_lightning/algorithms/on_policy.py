"""The one base of on-policy algorithms: their components, their steps, and Lightning's hooks."""

import copy
import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from tensordict import TensorDict
from torch import nn

from ppo_lightning.advantages import AdvantageEstimator
from ppo_lightning.agents import Agent
from ppo_lightning.agents.passes import Passes
from ppo_lightning.algorithms import (
    building,
    continuing,
    decoupling,
    estimating,
    hyperparameters,
    loading,
    planning,
    slots,
    starting,
    streaming,
)
from ppo_lightning.algorithms.changes import Changes
from ppo_lightning.algorithms.coefficients import LEARNING_RATE, Coefficients
from ppo_lightning.algorithms.components import LatestComponents
from ppo_lightning.algorithms.episodes import Episodes
from ppo_lightning.algorithms.metrics import Clock, Row, require_finite
from ppo_lightning.algorithms.run_state import RunState
from ppo_lightning.batch import as_samples, valid_steps, without_reused
from ppo_lightning.callbacks import evaluation
from ppo_lightning.callbacks.attaching import attach_callbacks
from ppo_lightning.component import Component
from ppo_lightning.errors import SettingError, require_range, warn
from ppo_lightning.objectives import Objective
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.runtime import private, processes
from ppo_lightning.runtime.recorded import Described
from ppo_lightning.schedules import Schedule
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage import checkpoints, secrets
from ppo_lightning.storage.trust import reading_runs
from ppo_lightning.streams import Stream
from ppo_lightning.tracing import Compile
from ppo_lightning.transforms import Transform
from ppo_lightning.updates import Learner, Losses, optimizers
from ppo_lightning.updates.learner import require_settings
from ppo_lightning.updates.losses import LatestLosses


class OnPolicy(LightningModule, Described):
    """An algorithm that learns from each rollout once. A subclass writes ``training_step``.

    One rollout is one Lightning epoch. A component that is assigned to its attribute, as in
    ``model.entropy = EntropyBonus(0.1)``, is the one that trains and is saved.

    Args:
        agent: The networks.
        transforms: Changes to each rollout before advantages are estimated.
        estimator: How advantages are estimated.
        objectives: The terms of the loss, by name. A critic is built if there is a ``value_loss``.
        schedules: A schedule for ``learning_rate``, or for a component's coefficient.
        normalize_advantages: Give each rollout's advantages mean 0 and deviation 1.
        extra_objectives: More objectives, under names that prefix their metrics.
        streams: More rewards, likewise.

    Attributes:
        env_steps: Environment steps so far, over all processes.
        spaces: What the networks were built for, once they are.
    """

    #: The objectives that have an attribute of their own, in the order that their losses add up.
    objective_slots: tuple[str, ...] = ("policy_loss", "value_loss", "entropy")
    critic_warmup_steps = 0
    accumulation = 1
    #: Whether a resume may run code that the checkpoint names, or that lies in its run's folder.
    trust = False

    def __init__(
        self,
        agent: Agent,
        transforms: Sequence[Transform],
        estimator: AdvantageEstimator,
        objectives: Mapping[str, Objective | None],
        schedules: Mapping[str, Schedule] | None,
        normalize_advantages: bool,
        *,
        extra_objectives: Mapping[str, Objective] | None = None,
        streams: Mapping[str, Stream] | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.agent = agent
        self.transforms: Any = transforms
        self.estimator = estimator
        for name in self.objective_slots:
            self.register_module(name, None)  # an empty slot keeps its place among the parameters
        self.extra_objectives: Any = extra_objectives
        self.streams: Any = streams
        self.objectives.update(
            {name: each for name, each in objectives.items() if each is not None}
        )
        self.schedules: dict[str, Schedule] = schedules  # type: ignore[assignment]
        self.normalize_advantages = normalize_advantages

        self.spaces: Spaces | None = None
        self.has_critic = "value_loss" in self.objectives
        self.env_steps = 0
        self.seed: int | None = None
        self.evaluation_seed: int | None = None
        #: A digest of the weights that a warm start gave it.
        self.started_from: str | None = None
        #: A digest of what that run had in common with its other seeds, if its checkpoint said.
        self.parent_variant: str | None = None
        self.episodes = Episodes()
        self.coefficients = Coefficients()
        self._row, self._clock, self._run_state = Row(), Clock(), RunState(self)
        #: Its own learner, once it has one. In a list, so as to be none of its layers.
        self._learner: list[Learner] = []
        #: The rollout that Lightning's hooks get, and what estimating has made of it.
        self._batches: list[TensorDict] = []
        self._begun: list[Component] = []
        self._components, self._losses = LatestComponents(), LatestLosses()
        self._changes = Changes()
        self._hyperparameters = hyperparameters.Hyperparameters()
        private.log_hyperparameters(self)
        loading.register_hooks(self)
        if type(self) is self.stock_class():
            self.needs_reference = False  # a subclass may read a language model's
        building.check_components(self)

    @classmethod
    def stock_class(cls) -> type["OnPolicy"]:
        """The library's algorithm that it is or extends, whose arguments are its attributes too."""
        return OnPolicy

    def set_optimization(
        self,
        optimizer: optimizers.OptimizerMaker,
        learning_rate: float,
        update_epochs: int,
        minibatch_size: int,
        max_grad_norm: float | None,
        compile: Compile,
    ) -> None:
        """Call this in ``__init__`` to get an optimiser and an ``update``. See ``PPO``."""
        require_range("learning_rate", learning_rate, 0)
        require_range("update_epochs", update_epochs, 1)
        require_settings(minibatch_size, max_grad_norm, compile)
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.update_epochs = update_epochs
        self.minibatch_size = minibatch_size
        self.max_grad_norm = max_grad_norm
        self.compile_update = compile

    # The steps of an iteration, in the order that training_step runs them.

    def set_learning_rate(self, freeze_actor: bool = False) -> float:
        """Give the optimiser this rollout's learning rate, and return it."""
        self.find_components()
        self._changes.update_optimizer(self)
        scheduled = functools.partial(self.scheduled, LEARNING_RATE)
        optimizer, rate = self.trainer.optimizers[0], scheduled(self.learning_rate)
        return optimizers.set_learning_rate(optimizer, rate, freeze_actor, scheduled)

    def prepare(self, rollout: TensorDict) -> TensorDict:
        """The steps before estimating: schedules, the agent's annotations, and transforms."""
        self.apply_schedules()
        return self.apply_transforms(self.annotate_rollout(rollout))

    def apply_schedules(self) -> None:
        """Give each scheduled coefficient this rollout's value."""
        building.check_components(self)
        for name in self.schedules:
            if name != LEARNING_RATE:
                value = self.scheduled(name, self.coefficients.configured[name])
                self.coefficients[name].fill_(value)
                self.record({name: value})

    @torch.no_grad()
    def annotate_rollout(self, rollout: TensorDict) -> TensorDict:
        """Count the rollout, and have the agent add its old log-probabilities and values."""
        played = self.data.played(rollout)
        self.env_steps += sum(processes.gather(int(valid_steps(played).sum())))
        private.set_logging_step(self.trainer, self.env_steps)
        self.episodes.add(played)
        self._batches = [rollout]
        if self.components.needs_next_observations:
            estimating.add_next_images(self.data.spaces, rollout)
        with self.agent.using_passes(self._passes):
            batch = estimating.annotated(self.agent, rollout, self.has_critic)
            streaming.begin(self.components.streams, self.agent, batch)
        if self.data.importance_cap is not None:
            self._decouple(batch)
        return batch

    def _decouple(self, batch: TensorDict) -> None:
        samples, cap = self.samples(batch), self.data.importance_cap or decoupling.CAP
        self.record(decoupling.decouple(self.agent, self.data.spaces, batch, samples, cap))

    @torch.no_grad()
    def apply_transforms(self, batch: TensorDict) -> TensorDict:
        """Pass the batch through each transform in turn, and then each stream through its own."""
        self._begin_components()
        rows = len(batch)
        with self._full_precision():
            batch = estimating.transformed(self.transforms, self.estimator.gamma, batch)
            streaming.apply_transforms(self.components.streams, batch)
        if len(batch) > rows:  # earlier weights have played and valued those
            batch["reused"] = torch.ones_like(batch["done"])
            batch["reused"][:rows] = False
            self._value_again(batch)
            self._decouple(batch)
        return batch

    @torch.no_grad()
    def estimate(self, batch: TensorDict, fresh_values: bool = False) -> TensorDict:
        """Add ``advantage`` and ``value_target``; with ``fresh_values``, by the present weights."""
        streams, given = self.components.streams, batch.copy()
        if self.components.needs_log_ratio:
            given["log_ratio"] = torch.zeros_like(batch["reward"])
        if fresh_values:
            self._look_again(given)
        is_first = len(self._batches) == 1 and not fresh_values
        parts = self.estimator, streams, self.agent if is_first else None
        with self._full_precision():
            estimated = self._passes.call(
                streaming.advantages, *parts, given, self.normalize_advantages
            )
        if fresh_values:
            return estimating.with_earlier_values(estimated, batch, streams)
        if is_first:
            self._batches.append(estimated)
            self.components.before_update(estimated)
        return estimated

    def _value_again(self, batch: TensorDict) -> None:
        if self.has_critic:
            with self.agent.using_passes(self._passes):
                batch["old_value"], batch["next_value"] = self.agent.values(batch)
                streaming.add_values(self.components.streams, self.agent, batch)

    def _look_again(self, batch: TensorDict) -> None:
        self._value_again(batch)
        if self.components.needs_log_ratio:
            ratios = estimating.log_ratios(
                self.agent, self.data.spaces, self.samples(batch), self._passes
            )
            batch["log_ratio"] = ratios.reshape(batch.batch_size)

    def has_valid_steps(self, batch: TensorDict) -> bool:
        """Whether any process has a step to learn from. If none has, it warns."""
        if "valid" not in batch.keys() or any(processes.gather(bool(batch["valid"].any()))):
            return True
        warn(
            "A rollout had no valid step, so its update was skipped. MonteCarlo without a baseline "
            "needs episodes that end within the rollout: raise rollout_steps. A language model "
            "needs a response that was neither declined nor dropped with its group."
        )
        return False

    def samples(self, batch: TensorDict) -> TensorDict:
        """The batch in the agent's units, without next images unless a component needs them."""
        assert self.spaces is not None
        has_images = any(entry.is_image for entry in self.spaces.observation)
        if has_images and not self.components.needs_next_observations:
            batch = batch.exclude("next_observation")
        return as_samples(batch, self.sequence_length)

    @property
    def update(self) -> Learner:
        """Takes the optimiser's steps: ``run_epoch`` for each epoch, and then ``finish``."""
        if not self._learner:
            self._learner = [planning.own_learner(self)]
        return self._learner[0]

    @torch.no_grad()
    def diagnose(self, batch: TensorDict) -> dict[str, float]:
        """How far the update moved the policy, and how well the critic had predicted."""
        assert self.spaces is not None
        metrics = estimating.diagnostics(self.agent, self.spaces, self.samples(batch), self._passes)
        return metrics | streaming.diagnostics(self.components.streams, batch)

    def conclude(self, batch: TensorDict, update_metrics: dict[str, float], adapt: bool) -> None:
        """The steps after the update: log it, let components react if ``adapt``, and finish."""
        self.record_update(update_metrics)
        if adapt:
            self.adapt_parts()
        self.move_normalizers(batch)
        self.finish_rollout()

    @torch.no_grad()
    def record_update(self, metrics: Mapping[str, float]) -> None:
        """Average the update's and the components' metrics over processes, and record them."""
        metrics = {**metrics, **self.data.rollout_metrics(), **self.components.metrics()}
        metrics = processes.average_metrics(metrics)
        require_finite(metrics, self.env_steps)
        self.record({"env_steps": self.env_steps, **self.episodes.means(), **metrics})

    @torch.no_grad()
    def adapt_parts(self) -> None:
        """Let each component and schedule react to this rollout's metrics."""
        with self._full_precision():
            self.components.adapt(self.metrics)
            for schedule in self.schedules.values():
                schedule.adapt(self.metrics)

    @torch.no_grad()
    def move_normalizers(self, batch: TensorDict) -> None:
        """Only after the update, so that scoring has agreed with acting."""
        self._passes.call(estimating.normalizers, self.agent, without_reused(batch))

    def finish_rollout(self) -> None:
        """Record the time and the speed, and stop the Trainer at ``total_steps``."""
        self.record(self._clock.lap(self.env_steps))
        self.data.in_progress = False
        if self._learner and self.components.learners:
            self.update.form.refresh()  # a traced learner has moved the weights in memory
        if len(self._batches) > 1:
            estimating.hand_back(*self._batches)
        self._batches = []
        if self.env_steps >= self.data.total_steps:
            self.trainer.should_stop = True

    # What the steps, subclasses and callbacks read and call.

    @property
    def data(self) -> Rollouts:
        """The Trainer's data module."""
        data = self.trainer.datamodule
        if not isinstance(data, Rollouts):
            raise SettingError("pass fit a data module that collects rollouts, such as GymRollouts")
        return data

    @functools.cached_property  # made late, since a generator cannot go to a spawned process
    def shuffling(self) -> torch.Generator:
        """Draws the order of minibatches. A resume restores it."""
        return torch.Generator()

    @property
    def objectives(self) -> slots.Objectives:
        """All objectives by name: those in slots, and then ``extra_objectives``."""
        return slots.Objectives(self)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest rollout's metrics."""
        return self._row.values

    @metrics.setter
    def metrics(self, metrics: dict[str, float]) -> None:
        self._row.values = metrics

    @property
    def elapsed(self) -> float:
        """Seconds of training, those before a resume included."""
        return self._clock.elapsed

    @property
    def sequence_length(self) -> int:
        return self.agent.sequence_length or self.data.rollout_steps

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add to this rollout's row. Unlike ``log``, it keeps float64 and shows in ``metrics``."""
        self._row.add(self.trainer, metrics)

    def scheduled(self, name: str, start: float) -> float:
        """A setting's value for the rollout that begins at ``env_steps``."""
        if name not in self.schedules:
            return start
        return self.schedules[name].value(start, min(1.0, self.env_steps / self.data.total_steps))

    def optimized(self) -> tuple[Losses, list[nn.Parameter]]:
        """The loss that the optimiser lowers, and the parameters that it moves."""
        held = self.components
        # Streams come first, so that other objectives can read their values.
        losses = {**held.stream_losses, **held.objectives, **held.transform_losses}
        moved = held.without_learners(private.parameters_in(self))
        return self._losses.of(self.agent, losses), moved

    def find_components(self) -> None:
        """Find the ``components`` as they are now, and build those that are new."""
        self.components = self._components.of(self)
        self.agent.serve([self, *(component for _, component in self.components)])

    def build(self, data: Rollouts) -> None:
        """Make the networks for the data's spaces. ``fit`` does so if you have not."""
        data.require_suitable(self.agent)
        if self.spaces is None:
            building.build_networks(self, data.spaces, critic="value_loss" in self.objectives)
        building.check_components(self)
        continuing.attributes_of(self, data)
        building.require_fitting(self, data)

    def source_digests(self, data: Rollouts) -> dict[str, str]:
        """A digest of everything that a run on ``data`` reads beside its settings."""
        return data.source_digests() | self.components.source_digests()

    def policy_record(self) -> dict[str, Any]:
        """All that a checkpoint needs, beside the weights, to rebuild the policy and the module."""
        return self._run_state.capture_policy()

    def _begin_components(self) -> None:
        for learner in self.components.learners.values():
            if learner not in self._begun:
                learner.engine = planning.engine_of(self)
        self.components.before_training(self.env_steps, self._begun)

    def _live_settings(self) -> dict[str, Any]:
        return hyperparameters.current_settings(self)

    @property
    def _passes(self) -> Passes:
        """Passes over a whole rollout are traced if the update is."""
        return self.update.form.passes if self._learner else Passes()

    def _full_precision(self) -> AbstractContextManager[Any]:
        """Mixed precision is for the networks, and not for rewards and advantages."""
        kind = self.device.type
        is_mixed = torch.is_autocast_enabled(kind)
        return torch.autocast(kind, enabled=False) if is_mixed else nullcontext()

    # Lightning's hooks, in the order that they run.

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            attach_callbacks(trainer, self)

    def setup(self, stage: str) -> None:
        self.build(self.data)
        if self.seed is None and (stage == "fit" or self.evaluation_seed is None):
            self.seed = starting.shared_seed()
        if stage == "fit":
            self.evaluation_seed, self._changes = None, Changes()
            starting.prepare_to_fit(self)
        starting.announce_masks(self.data.spaces)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._run_state.load(checkpoint)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        made = planning.own_optimizer(self)
        self._run_state.check_optimizer(made)
        self._changes.regroup(self, made)
        self._changes.start(self)
        return made

    def on_train_start(self) -> None:
        starting.start_collecting(self)
        self._run_state.restore()
        self.coefficients.reset_outdated()
        self._begun, self._learner = [], []
        self._begin_components()
        self.agent.before_training(self.env_steps)
        if self._changes.at_start is None:  # configure_optimizers is a subclass's own
            self._changes.start(self)
        if hasattr(self, "compile_update") and self.trainer.optimizers:
            # Tracing moves the weights, and where they lie in memory changes how products round.
            # So that a resumed run's first rollout is exact, that happens before it.
            self.update.form.refresh()
        self._row.restart()
        self._clock.start(self.env_steps)
        starting.stop_if_finished(self)

    def finish_resume(self) -> None:
        """Called after every ``on_train_start``, to say whether a resumed run is exact."""
        self._run_state.finish()

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Lightning's ``log``. In training, the value reaches loggers with the rollout's row."""
        trainer = private.attached_trainer(self)
        if logger is not False and trainer is not None and self._row.takes(trainer, name):
            logger = False
        super().log(name, value, prog_bar, logger, *args, **kwargs)

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, list[float]]:
        """Play greedy episodes on new environments, and log their mean as ``eval/return``."""
        return {"returns": evaluation.play_and_log(self, "eval/return")}

    def test_step(self, batch: Any, batch_idx: int) -> dict[str, list[float]]:
        """As ``validation_step``, on other seeds, and as ``test/return``."""
        return {"returns": evaluation.play_and_log(self, "test/return")}

    def on_train_epoch_end(self) -> None:
        self._row.write(self.trainer, self.env_steps)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.make_loadable(checkpoint)
        self.find_components()
        checkpoint[checkpoints.KEY] = self._run_state.capture()

    def on_train_end(self) -> None:
        self._clock.stop()
        self._run_state.at_end = self._run_state.of_processes()
        self.agent.train()

    # Hyperparameters, and assignment to slots.

    @property
    def hparams(self) -> Any:
        """The components and settings as plain data, which the constructor takes back."""
        hparams = super().hparams
        if isinstance(hparams, dict):
            self._hyperparameters.refresh(self, hparams)
        return hparams

    @property
    def hparams_initial(self) -> Any:
        initial = super().hparams_initial
        initial.update(secrets.for_loggers(initial))
        initial.update(copy.deepcopy(self._hyperparameters.plain(self)))
        return initial

    def remove_ignored_hparams(self, ignore_list: list[str]) -> None:
        self._hyperparameters.ignored.update(ignore_list)
        super().remove_ignored_hparams(ignore_list)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """The saved components, settings and weights. A keyword replaces that argument."""
        checkpoint = checkpoints.load(checkpoint_path, map_location, weights_only)
        if hparams_file is not None:
            kwargs = loading.read_hparams_file(hparams_file) | kwargs
        with reading_runs(checkpoint_path, trust=trust):
            module = loading.make_module(cls, checkpoint, kwargs)
            module.trust = trust
            return loading.load_state(module, checkpoint, strict)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") and name in vars(self) and (value is None or type(value) is str):
            vars(self)[name] = value  # Lightning notes each hook's name, 30 times a rollout
            return
        if name == "compile":  # nn.Module has a method of that name
            name = "compile_update"
        value = slots.fitted(name, value)
        if name == "agent" and getattr(self, "agent", value) is not value:
            building.forget_networks(self)
        super().__setattr__(name, value)
        if name in slots.MODULE_SLOTS and value is not None and self.device.type != "cpu":
            value.to(self.device)
