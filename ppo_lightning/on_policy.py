"""What on-policy algorithms share: estimating advantages, adapting, schedules and metrics."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch.callbacks import EarlyStopping
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning import processes
from ppo_lightning.advantages import AdvantageEstimator
from ppo_lightning.agents import Agent
from ppo_lightning.agents.base import in_pieces
from ppo_lightning.batch import (
    as_samples,
    require_keys,
    require_whole_sequences,
    valid_mean,
    valid_steps,
)
from ppo_lightning.checkpoints import KEY
from ppo_lightning.errors import DivergedError, PPOWarning, SettingError
from ppo_lightning.moments import pooled_moments
from ppo_lightning.objectives import Objective
from ppo_lightning.resumable import Resumable
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.schedules import Schedule
from ppo_lightning.transforms import Transform

LEARNING_RATE = "learning_rate"
# About how many observed numbers go through the agent at once when it scores a whole rollout.
NUMBERS_PER_PIECE = 4_000_000


class OnPolicy(Resumable):
    def __init__(
        self,
        agent: Agent,
        transforms: Sequence[Transform],
        estimator: AdvantageEstimator,
        objectives: Mapping[str, Objective],
        schedules: Mapping[str, Schedule],
        normalize_advantages: bool,
    ) -> None:
        super().__init__(agent, transforms, critic="value_loss" in objectives)
        if estimator.needs_values and not self.has_critic:
            raise SettingError(
                f"{type(estimator).__name__} needs a critic, and value_loss is null; keep "
                "value_loss, or use MonteCarlo with baseline=false"
            )
        self.estimator = estimator
        self.objectives = dict(objectives)
        self.normalize_advantages = normalize_advantages
        self.schedules = dict(schedules)
        buffers = self._coefficients()
        for name in self.schedules.keys() - {LEARNING_RATE, *buffers}:
            raise SettingError(f"schedules names '{name}'; it can name {[LEARNING_RATE, *buffers]}")
        self._configured = {name: float(buffer) for name, buffer in buffers.items()}
        self._outdated: list[str] = []
        self._metrics_epoch = -1
        #: The latest rollout's metrics.
        self.metrics: dict[str, float] = {}

    @property
    def sequence_length(self) -> int:
        return self.agent.sequence_length or self.data.rollout_steps

    def build(self, data: Rollouts) -> None:
        super().build(data)
        require_whole_sequences(
            "rollout_steps", data.rollout_steps, self.agent.sequence_length or 1
        )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        late = ["episode/return", "episode/length", "eval/return"]
        late += [f"info/{key}" for key in getattr(self.data, "info_keys", ())]
        for callback in self.trainer.early_stopping_callbacks:
            # These do not exist until an episode ends, which a strict callback takes for a typo.
            if isinstance(callback, EarlyStopping) and callback.monitor in late:
                callback.strict = False
        for key in late:
            warnings.filterwarnings("ignore", f".*monitor='{key}'.*could not find")

    def on_train_start(self) -> None:
        super().on_train_start()
        self._previous = (self.env_steps, self.elapsed)
        self._metrics_epoch = -1
        while self._outdated:
            name = self._outdated.pop()
            self._coefficients()[name].fill_(self._configured[name])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= {"configured": self._configured, "scheduled": list(self.schedules)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A coefficient that is now set differently, or no longer scheduled, takes its setting."""
        super().on_load_checkpoint(checkpoint)
        before, scheduled = (
            checkpoint[KEY].get("configured", {}),
            checkpoint[KEY].get("scheduled", ()),
        )
        self._outdated = [
            name
            for name, value in self._configured.items()
            if before.get(name, value) != value or name in scheduled
        ]

    def scheduled(self, name: str, start: float) -> float:
        """A setting's value for the rollout that begins at ``env_steps``."""
        progress = min(1.0, self.env_steps / self.data.total_steps)
        return self.schedules[name].value(start, progress) if name in self.schedules else start

    @torch.no_grad()
    def prepare(self, rollout: TensorDict) -> TensorDict:
        """Count the rollout, add the agent's old log-probabilities and values, and transform it."""
        for name in self.schedules:
            if name != LEARNING_RATE:
                value = self.scheduled(name, self._configured[name])
                self._coefficients()[name].fill_(value)
                self.record({name: value})
        self.env_steps += sum(processes.gather(int(valid_steps(rollout).sum())))
        self.episodes.add(rollout)

        batch, shape = self.agent.annotate(rollout), rollout.batch_size
        keys = ["old_log_prob", *(["old_value", "next_value"] if self.has_critic else [])]
        require_keys(f"{type(self.agent).__name__}.annotate", batch, keys, shape)
        for transform in self.transforms:
            batch = transform(batch, self.estimator.gamma)
            require_keys(f"{type(transform).__name__}.forward", batch, ["reward"], shape)
        return batch

    @torch.no_grad()
    def estimate(self, batch: TensorDict, fresh_values: bool = False) -> TensorDict:
        """Add ``advantage`` and ``value_target``; with ``fresh_values``, replace only those two."""
        given = batch.copy()
        if fresh_values and self.has_critic:
            given["old_value"], given["next_value"] = self.agent.values(batch)
        estimated, keys = self.estimator(given), ["advantage", "value_target"]
        require_keys(f"{type(self.estimator).__name__}.forward", estimated, keys, batch.batch_size)
        if fresh_values:
            estimated = batch.copy().update(estimated.select(*keys))
        elif "valid" in batch.keys():
            estimated["valid"] = valid_steps(estimated) & batch["valid"]

        valid = valid_steps(estimated)
        advantage = estimated["advantage"].float()
        if self.normalize_advantages:
            samples, mean, variance = pooled_moments(advantage[valid])
            if samples > 1:
                advantage = (advantage - float(mean)) / (float(variance.sqrt()) + 1e-8)
        estimated["advantage"] = torch.where(valid, advantage, 0)
        estimated["value_target"] = torch.where(valid, estimated["value_target"].float(), 0)
        return estimated

    def has_valid_steps(self, batch: TensorDict) -> bool:
        if "valid" not in batch.keys() or any(processes.gather(bool(batch["valid"].any()))):
            return True
        warnings.warn(
            "A rollout had no valid step, so its update was skipped. MonteCarlo without a baseline "
            "needs episodes that end within the rollout; raise rollout_steps.",
            PPOWarning,
            stacklevel=2,
        )
        return False

    def samples(self, batch: TensorDict) -> TensorDict:
        """The batch cut into the agent's units, without next images, which are mostly blank."""
        assert self.spaces is not None
        if any(entry.is_image for entry in self.spaces.observation):
            batch = batch.exclude("next_observation")
        return as_samples(batch, self.sequence_length)

    @torch.no_grad()
    def diagnose(self, batch: TensorDict) -> dict[str, float]:
        """How far the update moved the policy, and how well the critic had predicted."""
        assert self.spaces is not None
        samples = self.samples(batch)

        def score(piece: TensorDict) -> Tensor:
            scored = self.agent.score_policy(piece.copy())
            return torch.stack([scored["kl"], scored["entropy"]], -1)

        piece = max(1, NUMBERS_PER_PIECE // sum(entry.size for entry in self.spaces.observation))
        kl, entropy = in_pieces(score, samples, piece).unbind(-1)
        valid = valid_steps(samples)
        if not valid.any():
            return {}
        metrics = {"policy/kl": valid_mean(kl, valid), "policy/entropy": valid_mean(entropy, valid)}
        if self.has_critic:
            target, value = samples["value_target"][valid], samples["old_value"][valid]
            if (variance := target.var(correction=0)) > 0:
                metrics["value/explained_variance"] = (
                    1 - (target - value).var(correction=0) / variance
                )
        return {key: float(value) for key, value in metrics.items()}

    @torch.no_grad()
    def conclude(self, batch: TensorDict, update_metrics: dict[str, float], adapt: bool) -> None:
        """After the update: share the metrics, let the parts adapt, and move the normalisers."""
        metrics = dict(update_metrics)
        for name, transform in self._named_transforms().items():
            metrics |= {f"{name}/{key}": float(value) for key, value in transform.metrics().items()}
        metrics = processes.average_metrics(metrics)
        for key, value in metrics.items():
            if key.endswith(("/loss", "policy/kl", "gradient_norm")) and not math.isfinite(value):
                raise DivergedError(
                    f"{key} became {value} at {self.env_steps:,} steps. The last checkpoint is "
                    "from before this update; try a lower learning rate"
                )
        self.record({"env_steps": self.env_steps, **self.episodes.means(), **metrics})
        if adapt:
            for part in (*self.objectives.values(), *self.transforms):
                part.adapt(self.metrics)
        self.agent.after_update(batch)

        (steps, then), now = self._previous, self.elapsed
        self.record(
            {"time/elapsed": now, "time/steps_per_second": (self.env_steps - steps) / (now - then)}
        )
        self._previous = (self.env_steps, now)
        if self.env_steps >= self.data.total_steps:
            self.trainer.should_stop = True

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add to this rollout's row, for loggers and callbacks. ``log`` would round to float32."""
        if self._metrics_epoch != self.current_epoch:
            # Left in place, an old eval/return would count as a new one to a monitoring callback.
            for key in self.metrics:
                self.trainer.callback_metrics.pop(key, None)
            self.metrics, self._metrics_epoch = {}, self.current_epoch
        metrics = {
            key: value if type(value) is int else float(value) for key, value in metrics.items()
        }
        self.metrics.update(metrics)
        values = torch.tensor(list(metrics.values()), dtype=torch.float64)
        self.trainer.callback_metrics.update(zip(metrics, values, strict=True))

    def on_train_epoch_end(self) -> None:
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(self.metrics), step=self.env_steps)
        shown: dict[str, float] = {
            key: self.metrics[key] for key in ("env_steps", "episode/return") if key in self.metrics
        }
        self.trainer.progress_bar_metrics.update(shown)

    def _named_transforms(self) -> dict[str, Transform]:
        named: dict[str, Transform] = {}
        for index, transform in enumerate(self.transforms):
            name = re.sub(
                r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(transform).__name__
            ).lower()
            named[f"{name}_{index}" if name in named else name] = transform
        return named

    def _coefficients(self) -> dict[str, Tensor]:
        """The scalar buffers that a schedule can set, named as their metrics would be."""
        return {
            f"{prefix}/{name}": buffer
            for prefix, part in (self.objectives | self._named_transforms()).items()
            for name, buffer in part.named_buffers(recurse=False)
            if buffer.ndim == 0
        }
