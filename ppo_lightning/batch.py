"""The batch: its keys, the mean over valid steps, and minibatching.

A rollout is a ``TensorDict`` of batch size ``[B, T]`` (environments, steps). These keys have
exactly that shape:

==========================  =============================================================
collector                   ``reward``, ``terminated``, ``done``, ``is_init``, ``valid``,
                            ``episode_return``, ``episode_length``
agent, once per rollout     ``old_log_prob``, ``old_value``, ``next_value``
estimator                   ``advantage``, ``value_target``
agent, on each minibatch    ``log_prob``, ``entropy``, ``value``, ``log_ratio``, ``kl``
==========================  =============================================================

``valid`` may be absent, and then every step counts. A language model's batch may also have
``group``, which responses to one prompt share, and ``reference_log_prob``.

Where another policy than the learner's has acted, ``behaviour_log_prob`` is that policy's,
``old_log_prob`` the learner's as the update begins, and ``importance_weight`` their capped ratio.
``reused`` marks the rows that a transform has added from earlier rollouts.

A game's rows fill at their own pace, so its batch has two more. ``cut`` marks a step that is
``done`` only because its row stops there: the episode goes on in the next rollout. ``carried``
marks a move that was chosen in an earlier rollout, and whose outcome came in this one.
"""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ppo_lightning.errors import ContractError, SettingError

#: How many of the latest episodes a logged return is the mean of.
WINDOW = 100


def valid_steps(batch: TensorDictBase) -> Tensor:
    """Which steps count, as a boolean tensor of the batch's shape."""
    valid = batch.get("valid", None)
    return torch.ones_like(batch["done"]) if valid is None else valid


def episode_ends(batch: TensorDictBase) -> Tensor:
    """Where an episode is over. ``done``, at which sums stop, also marks a ``cut``."""
    cut = batch.get("cut", None)
    return batch["done"] if cut is None else batch["done"] & ~cut


def without_reused(batch: TensorDict) -> TensorDict:
    """The rollout's own rows, which come first."""
    reused = batch.get("reused", None)
    return batch if reused is None else batch[: int((~reused[:, 0]).sum())]


def team_steps(batch: TensorDictBase) -> list[Tensor]:
    """In a game with teams, which steps are each team's, valid or not. Otherwise it is empty."""
    if "teams" not in batch.keys() or ("observation", "team") not in batch.keys(True):
        return []
    return [batch["observation", "team"] == number for number in range(len(batch["teams"].keys()))]


def valid_rows(values: Tensor, batch: TensorDictBase) -> Tensor:
    """``values`` at the valid steps, along one dimension. Where all count, nothing is copied."""
    valid = batch.get("valid", None)
    return values.flatten(0, batch.ndim - 1) if valid is None else values[valid]


def by_team(values: Tensor, batch: TensorDictBase) -> list[Tensor]:
    """``valid_rows`` of each team apart. Without teams, there is one."""
    teams = [values[own & valid_steps(batch)] for own in team_steps(batch)]
    return teams or [valid_rows(values, batch)]


def valid_mean(values: Tensor, valid: Tensor | None) -> Tensor:
    """The mean over valid steps; 0 if there are none. A scalar passes through."""
    if not values.is_floating_point() or values.element_size() < 4:
        values = values.float()
    if valid is None or values.ndim == 0:
        return values.mean()
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)


def as_samples(batch: TensorDictBase, sequence_length: int) -> TensorDictBase:
    """Cut ``[B, T]`` into the units that are shuffled: ``[N]`` steps, or ``[N, L]`` sequences."""
    return batch.flatten() if sequence_length == 1 else batch.reshape(-1, sequence_length)


def minibatches(
    samples: TensorDictBase, minibatch_size: int, generator: torch.Generator | None
) -> tuple[Tensor, ...]:
    """One epoch's indices: every sample once, in a new order. The last group may be smaller."""
    steps_per_sample = samples.numel() // len(samples)
    order = torch.randperm(len(samples), generator=generator).to(samples["done"].device)
    return order.split(max(1, minibatch_size // steps_per_sample))


def select_rows(samples: Any, indices: Tensor) -> Any:
    """``samples[indices]``. Indexing copies number by number, and this copies whole rows."""
    if isinstance(samples, Tensor):
        return samples.index_select(0, indices.to(samples.device))
    if type(samples) is not TensorDict:
        return samples[indices]
    columns = {key: select_rows(column, indices) for key, column in samples.items()}
    return TensorDict(columns, [len(indices), *samples.batch_size[1:]], device=samples.device)


def require_whole_sequences(name: str, steps: int, sequence_length: int) -> None:
    if steps % sequence_length:
        nearest = max(1, steps // sequence_length) * sequence_length
        raise SettingError(
            f"{name}={steps} cannot be cut into sequences of {sequence_length} steps; "
            f"use a multiple of {sequence_length}, such as {nearest}"
        )


def require_keys(source: str, batch: object, keys: Iterable[str], shape: torch.Size) -> None:
    """Check that ``source`` returned a batch holding one number per step under each key."""
    if not isinstance(batch, TensorDictBase):
        raise ContractError(f"{source} must return the batch, but returned {type(batch).__name__}")
    for key in keys:
        value = batch.get(key, None)
        if value is None:
            raise ContractError(f"{source} did not write '{key}' into the batch")
        if value.shape != shape:
            raise ContractError(
                f"{source} wrote '{key}' with shape {list(value.shape)}; it must have the "
                f"batch's shape, {list(shape)}, with no trailing 1"
            )


def pack(
    entries: Mapping[str, Tensor], bare_name: str, shape: Iterable[int]
) -> Tensor | TensorDict:
    """A space's entries as the batch holds them: one tensor, or a ``TensorDict`` by entry name."""
    if list(entries) == [bare_name]:
        return entries[bare_name]
    return TensorDict(dict(entries), batch_size=list(shape))


def unpack(value: Tensor | TensorDictBase, bare_name: str) -> dict[str, Tensor]:
    """The inverse of ``pack``."""
    # Compiled code gets a set as a TensorDict of its padded parts, which is still one entry.
    if isinstance(value, Tensor) or "%part0" in value.keys():
        return {bare_name: cast(Tensor, value)}
    return dict(value.items())
