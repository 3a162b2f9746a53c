"""An algorithm's streams, at each step of an iteration."""

from collections.abc import Container, Mapping
from functools import partial
from typing import Any

from tensordict import TensorDict

from ppo_lightning.advantages import AdvantageEstimator
from ppo_lightning.agents import Agent
from ppo_lightning.algorithms import decoupling, estimating
from ppo_lightning.batch import require_keys, valid_rows, valid_steps
from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.runtime.moments import pooled_moments
from ppo_lightning.streams import Constraint, Stream

Streams = Mapping[str, Stream]


def require_signals(streams: Streams, data: Rollouts) -> None:
    for name, stream in streams.items():
        if isinstance(stream, Constraint) and name not in getattr(data, "signals", [name]):
            raise SettingError(
                f"the constraint '{name}' limits a signal, which the data module does not read; "
                f"add --data.signals=[{name}]"
            )


def begin(streams: Streams, agent: Agent, batch: TensorDict) -> None:
    """Give each its place in the batch, with its signal for a reward if there is one."""
    for name in streams:
        if name in batch.keys():
            raise SettingError(
                f"a stream cannot be named '{name}', which is a key of the batch; rename it"
            )
    add_values(streams, agent, batch)
    for name in streams.keys() & set(batch.get("episode_signals", {}).keys()):
        batch[name, "reward"] = batch["info", name].clone()


def add_values(streams: Streams, agent: Agent, batch: TensorDict) -> None:
    valued = any(stream.value_head is not None for stream in streams.values())
    features = agent.features_for_values(batch) if valued else None
    for name, stream in streams.items():
        stream.annotate(batch, features)
        if stream.value_head is not None:
            source = f"{type(stream.value_head).__name__}.forward"
            require_keys(source, batch[name], ["old_value"], batch.batch_size)


def apply_transforms(streams: Streams, batch: TensorDict) -> None:
    for name, stream in streams.items():
        own = batch.get(name, None)
        if not isinstance(own, TensorDict) or not {"reward", "done"} <= set(own.keys()):
            raise SettingError(
                f"the stream '{name}' has no reward; add --data.signals=[{name}], or a transform "
                f"that writes batch['{name}', 'reward']"
            )
        require_keys(f"A transform for the stream '{name}'", own, ["reward"], batch.batch_size)
        if any(each.rows_factor > 1 for each in stream.transforms):
            raise SettingError(
                f"a transform of the stream '{name}' adds rows; list it in the model's transforms"
            )
        own["reward"] = own["reward"].float()
        transform = partial(estimating.transformed, stream.transforms, stream.estimator.gamma)
        stream.keep(batch, stream.run(transform, batch))


def advantages(
    estimator: AdvantageEstimator,
    streams: Streams,
    agent: Agent | None,
    batch: TensorDict,
    normalize: bool,
) -> TensorDict:
    """The estimate, with each stream's added. An ``agent`` then takes in the value targets."""
    batch = estimating.estimated(estimator, batch)
    for stream in streams.values():
        view = stream.run(partial(estimating.estimated, stream.estimator), batch)
        stream.keep(batch, estimating.finish_advantages(view, normalize=False))
        if "valid" in view.keys():
            batch["valid"] = valid_steps(batch) & view["valid"]
        batch["advantage"] = batch["advantage"] + stream.weighted_advantage(batch)
    batch = decoupling.weighted(estimating.finish_advantages(batch, normalize))
    if agent is not None:
        agent.before_update(batch)
    return batch


def require_unscheduled(streams: Streams, scheduled: Container[str]) -> None:
    for name, stream in streams.items():
        if isinstance(stream, Constraint) and f"{name}/weight" in scheduled:
            raise SettingError(
                f"schedules names '{name}/weight', which that constraint sets itself; "
                "leave that schedule out"
            )


def diagnostics(streams: Streams, batch: TensorDict) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, stream in streams.items():
        view = stream.view(batch)
        own: dict[str, Any] = {"reward": pooled_moments(valid_rows(view["reward"], view)).mean}
        own |= estimating.explained_variance(view)
        metrics |= {f"{name}/{key}": float(value) for key, value in own.items()}
    return metrics
