"""This library's entry in a checkpoint: writing it, and continuing from it as if never stopped."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from lightning_utilities import apply_to_collection
from torch import nn
from torch.optim import Optimizer

from ppo_lightning.algorithms import building, continuing, process_state
from ppo_lightning.algorithms.continuing import attributes_of
from ppo_lightning.algorithms.episodes import Episodes
from ppo_lightning.algorithms.metrics import Clock
from ppo_lightning.algorithms.process_state import restore_attributes
from ppo_lightning.objectives import Objective
from ppo_lightning.runtime import private, processes, randomness
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage import checkpoints
from ppo_lightning.storage.migrations import migrate_checkpoint
from ppo_lightning.storage.recipes import recipe_or_none
from ppo_lightning.storage.state.attributes import Attributes
from ppo_lightning.storage.trust import reading_runs
from ppo_lightning.transforms import Transform
from ppo_lightning.updates import optimizers

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy


class RunState:
    """All of a run but the weights and the optimiser's state, which are Lightning's to keep.

    A resume goes through ``load``, ``check_optimizer``, ``restore`` and ``finish``, in that order.
    """

    def __init__(self, module: "OnPolicy") -> None:
        self.module = module
        #: The entry that the next fit continues from.
        self.saved: dict[str, Any] | None = None
        #: The settings that differ from the checkpoint's.
        self.changes: list[str] = []
        #: Why this process's environments are not where they were, if they are not.
        self.flaw: str | None = None
        #: Digests of the optimiser's settings, as it was made.
        self.optimizer: dict[str, str] = {}
        #: Each process's last state, for a ``save_checkpoint`` after the environments have closed.
        self.at_end: list[dict[str, Any]] = []
        #: Lightning is about to load the checkpoint's weights.
        self.awaits_weights = False

    def capture_policy(self) -> dict[str, Any]:
        """What it takes to rebuild the policy and the module."""
        module = self.module
        assert module.spaces is not None
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "algorithm": module._hyperparameters.record(module),
            "agent": recipe_or_none(module.agent),
            "critic": module.has_critic,
            "spaces": module.spaces.to_plain(),
            "data": recipe_or_none(module.data),
            "rollout_steps": module.data.rollout_steps,
            "env_steps": module.env_steps,
            "seed": module.seed,
            "configured": module.coefficients.configured,
            "scheduled": list(module.schedules),
            "started_from": module.started_from,
            "parent_variant": module.parent_variant,
            "classes": component_classes(module),
            "attributes": Attributes.of_agent(module.agent).capture(),
        }

    def capture(self) -> dict[str, Any]:
        """And what it takes to go on."""
        module = self.module
        schedules, learners = module.schedules.items(), module.components.learners.items()
        return {
            **module.policy_record(),
            **continuing.record(module),
            "elapsed": module.elapsed,
            "episodes": list(module.episodes.latest),
            "schedules": {name: _floats(each.state) for name, each in schedules if each.state},
            "learners": {name: learner.optimizer_state() for name, learner in learners},
            "changes": module._changes.record(module),
            "optimizer": self.optimizer,
            "processes": self.of_processes(),
        }

    def of_processes(self) -> list[dict[str, Any]]:
        if self.module.data.collector is None:
            return self.at_end
        return process_state.capture(self.module)

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Make the module ready for the checkpoint's weights, and take the run's progress."""
        checkpoints.require_known_format(checkpoint, "the checkpoint")
        module, saved = self.module, checkpoint[checkpoints.KEY]
        migrate_checkpoint(checkpoint, saved)
        trainer = private.attached_trainer(module)
        is_resuming = trainer is not None and trainer.state.fn == "fit"
        with reading_runs(trainer and trainer.ckpt_path, trust=module.trust):
            self._shape_networks(saved)
            if is_resuming:
                self.changes = continuing.changes(module, saved)
                # Or a component that has moved on would be made anew.
                restore_attributes(module, saved)
                self.changes += module._changes.repeat(module, saved.get("changes"))
                self._shape_networks(saved)
        restore_attributes(module, saved)  # it may add buffers and layers, which the weights fill
        if is_resuming:
            continuing.require_same_shapes(module, checkpoint["state_dict"])
            self.awaits_weights = True
        module.coefficients.compare(saved)
        module.evaluation_seed = saved.get("seed")
        module.started_from = saved.get("started_from")
        module.parent_variant = saved.get("parent_variant")
        if "processes" in saved:  # best.ckpt holds a policy, and no run to continue
            self._take_progress(saved)

    def check_optimizer(self, made: Optimizer) -> None:
        self.optimizer = optimizers.settings_of(made)
        if self.saved is not None and self.module.trainer.ckpt_path is not None:
            optimizers.require_same_settings(self.optimizer, self.saved.get("optimizer") or {})

    def restore(self) -> None:
        """Put back what can be, before the user's ``before_training`` and ``on_train_start``."""
        if self.saved is not None:
            restore_attributes(self.module, self.saved, self.module.data)
            self.flaw = process_state.restore(self.module, self.saved["processes"], self.changes)

    def finish(self) -> None:
        """Undo what those hooks have begun anew, and say whether the run continues exactly."""
        module, saved, self.saved = self.module, self.saved, None
        if saved is None:
            return
        flaws = [self.flaw, *restore_attributes(module, saved, module.data)]
        flaws += self._differences(saved)
        if self.flaw is None:
            generators = saved["processes"][module.global_rank]["generators"]
            randomness.restore_global_state(generators, module.device)
        reasons = dict.fromkeys(flaw for each in processes.gather(flaws) for flaw in each if flaw)
        how = "exactly"
        if reasons:
            how = f"not exactly: {'; '.join(reasons)}"
        elif module.device.type != "cpu":
            how = "with all of its state; only a CPU is promised to repeat a run bit for bit"
        rank_zero_info(f"Resuming at {module.env_steps:,} steps, {how}.")
        self.changes = []

    def _shape_networks(self, saved: dict[str, Any]) -> None:
        module, spaces = self.module, Spaces.from_plain(saved["spaces"])
        if module.spaces is None:  # load_from_checkpoint, which knows no data module
            building.build_networks(module, spaces, critic=saved["critic"])
        building.take_rules(module, spaces)
        building.check_components(module)

    def _take_progress(self, saved: dict[str, Any]) -> None:
        module = self.module
        module.env_steps, module.seed = saved["env_steps"], saved["seed"]
        module.episodes, module._clock = Episodes(saved["episodes"]), Clock(saved["elapsed"])
        for name in module.schedules.keys() & saved.get("schedules", {}).keys():
            module.schedules[name].state = saved["schedules"][name]
        for name, learner in module.components.learners.items():
            learner.restart(saved.get("learners", {}).get(name))
        # A map_location has moved every tensor, and generators take theirs from the CPU.
        on_cpu = apply_to_collection(saved["processes"], torch.Tensor, torch.Tensor.cpu)
        self.saved = saved | {"processes": on_cpu}

    def _differences(self, saved: dict[str, Any]) -> Iterator[str]:
        """What else sets this run apart from one that never stopped."""
        module = self.module
        lost = [] if "attributes" in saved else attributes_of(module, module.data).changeable()
        if lost:
            yield f"an earlier release did not save {', '.join(lost)}"
        if unhooked := sorted(set(saved.get("hooked", ())) - set(continuing.hooked(module))):
            yield f"a hook on {unhooked[0]} cannot be saved"
        unsaid = [name for name in self.changes if name.rpartition(".")[2] not in (self.flaw or "")]
        if changed := [*unsaid, *continuing.changed_sources(module, saved)]:
            yield f"there is a change in {', '.join(changed)}"
        if module.trainer.ckpt_path is None:
            yield "the optimiser starts anew, since fit was given no ckpt_path"


def component_classes(module: nn.Module) -> dict[str, str]:
    """The class of each objective, transform and stream, by its place among the weights."""
    named = module.named_modules()
    return {
        name: type(each).__name__ for name, each in named if isinstance(each, Objective | Transform)
    }


def _floats(state: dict[str, float]) -> dict[str, float]:
    return {key: float(value) for key, value in state.items()}
