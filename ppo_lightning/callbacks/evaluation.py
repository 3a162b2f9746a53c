from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from ppo_lightning import processes, randomness
from ppo_lightning.errors import require_range


class PeriodicEvaluation(Callback):
    """Logs ``eval/return`` from greedy episodes on new environments, and at the run's end.

    Args:
        every: Environment steps between evaluations.
        episodes: Episodes in each, shared among the processes. Each time uses the same seeds.
    """

    def __init__(self, every: int, episodes: int = 10) -> None:
        require_range("eval_every", every, 1)
        require_range("eval_episodes", episodes, 1)
        self.every = every
        self.episodes = episodes

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self.steps_before = pl_module.env_steps

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        steps = pl_module.env_steps
        if (
            steps // self.every == self.steps_before // self.every
            and steps < pl_module.data.total_steps
        ):
            return
        share = len(range(trainer.global_rank, self.episodes, trainer.world_size))
        (seed,) = randomness.derive_seeds(pl_module.seed, trainer.global_rank, 0, 1, count=1)
        # Environments may draw from the global generators, which training must find unchanged.
        with isolate_rng(include_cuda=pl_module.device.type == "cuda"):
            own = pl_module.data.evaluate(pl_module.agent, share, seed) if share else []
        pl_module.record(
            {"eval/return": fmean(r for returns in processes.gather(own) for r in returns)}
        )
