"""Evaluation, as Lightning's validation and test loops."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng

from ppo_lightning.errors import require_range, warn
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.runtime import processes, randomness

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

EPISODES = 10
#: Testing plays other episodes than those that picked the best checkpoint.
SEED_OFFSETS = {"eval/return": 1, "test/return": 2}


class PeriodicEvaluation(Callback):
    """Runs the validation loop during ``fit``: at an interval, and at the run's end.

    Args:
        every: Environment steps between evaluations. With None, ``fit`` runs none.
        episodes: Greedy episodes in each, and in ``trainer.validate`` and ``trainer.test``. They
            are shared among the processes, and have the same seeds each time.
    """

    def __init__(self, every: int | None, episodes: int = EPISODES) -> None:
        if every is not None:
            require_range("eval_every", every, 1)
        require_range("eval_episodes", episodes, 1)
        self.every = every
        self.episodes = episodes
        self.due = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: "OnPolicy", *_: Any) -> None:
        self.steps_before = pl_module.env_steps

    def on_train_batch_end(self, trainer: Trainer, pl_module: "OnPolicy", *_: Any) -> None:
        if self.every is None:
            return
        passed = pl_module.env_steps // self.every > self.steps_before // self.every
        self.due = passed or pl_module.env_steps >= pl_module.data.total_steps
        if self.due and not _has_validation_data(pl_module.data):
            trainer.limit_val_batches = 1

    def on_train_epoch_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        if self.due and "eval/return" not in pl_module.metrics:  # the user's own loop ran instead
            play_and_log(pl_module, "eval/return")
        self.due = False


class ValidationOnRequest(Callback):
    """Keeps ``fit`` from validating after every rollout. ``PeriodicEvaluation`` lifts that."""

    def __init__(self) -> None:
        self.settings: tuple[Any, Any] | None = None
        self.known_metrics: set[str] = set()
        self.validation_metrics: set[str] = set()

    def on_fit_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        if _has_validation_data(pl_module.data):
            return
        if trainer.check_val_every_n_epoch != 1 or trainer.val_check_interval != 1:
            warn(
                "check_val_every_n_epoch and val_check_interval do not decide when to evaluate; "
                "use eval_every, or the callback PeriodicEvaluation(every)."
            )
        elif trainer.limit_val_batches == 0 and periodic_evaluations(trainer):
            warn("limit_val_batches=0 does not stop evaluation; leave out eval_every.")
        self.settings = trainer.limit_val_batches, trainer.check_val_every_n_epoch
        trainer.limit_val_batches, trainer.check_val_every_n_epoch = 0, 1

    def on_train_epoch_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        if self.settings is not None:
            trainer.limit_val_batches = 0
            # Left in place, each would count as a new value to a monitoring callback.
            while self.validation_metrics:
                trainer.callback_metrics.pop(self.validation_metrics.pop(), None)

    def on_validation_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        self.known_metrics = set(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        self.validation_metrics = trainer.callback_metrics.keys() - self.known_metrics

    def on_fit_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        if self.settings is not None:
            trainer.limit_val_batches, trainer.check_val_every_n_epoch = self.settings
            self.settings = None

    def on_exception(
        self, trainer: Trainer, pl_module: "OnPolicy", exception: BaseException
    ) -> None:
        self.on_fit_end(trainer, pl_module)


def periodic_evaluations(trainer: Trainer) -> list[PeriodicEvaluation]:
    return [callback for callback in _requests(trainer) if callback.every is not None]


def validates(trainer: Any) -> bool:
    """Whether ``fit`` ever runs the validation loop."""
    return bool(periodic_evaluations(trainer)) or _has_validation_data(trainer.datamodule)


def play_and_log(module: "OnPolicy", key: str) -> list[float]:
    """Play this process's share of the episodes, log the mean of all, and return each return."""
    trainer, requests = module.trainer, _requests(module.trainer)
    requests = [request for request in requests if request.due] or requests
    episodes = requests[-1].episodes if requests else EPISODES
    root = module.seed if module.evaluation_seed is None else module.evaluation_seed
    assert root is not None
    seeds = [
        randomness.derive_seeds(root, rank, 0, SEED_OFFSETS[key], count=1)[0]
        for rank in range(trainer.world_size)
    ]
    # Environments may draw from the global generators, which training must find unchanged. Acting
    # is in full precision, as a loaded policy's is.
    device = module.device.type
    with isolate_rng(include_cuda=device == "cuda"), torch.autocast(device, enabled=False):
        if trainer.state.fn != TrainerFn.FITTING:
            randomness.seed_globals(seeds[trainer.global_rank])
        own = module.data.evaluate_share(module.agent, episodes, seeds, trainer.global_rank)
    returns = [value for each in processes.gather(own) for value in each]
    if trainer.state.fn == TrainerFn.FITTING:
        module.record({key: fmean(returns)})
    else:
        mean = torch.tensor(
            fmean(returns), dtype=torch.float32 if device == "mps" else torch.double
        )
        module.log(key, mean, batch_size=1, sync_dist=True)
    return returns


def _requests(trainer: Any) -> list[PeriodicEvaluation]:
    return [callback for callback in trainer.callbacks if isinstance(callback, PeriodicEvaluation)]


def _has_validation_data(data: Rollouts) -> bool:
    """A data module with a validation loader of its own keeps Lightning's usual timing."""
    return is_overridden("val_dataloader", data, Rollouts)
