"""Reading the numbers that a simulator reports in ``info``."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.errors import SettingError, SimulatorError
from ppo_lightning.spaces.reading import as_array
from ppo_lightning.spaces.tensors import Tensors, as_tensor, choose, per_row


def signal_names(signals: Sequence[str], info_keys: Sequence[str]) -> list[str]:
    """A signal is an entry that counts at each step, as a reward does."""
    names = list(dict.fromkeys([signals] if isinstance(signals, str) else signals))
    for name in names:
        if name in ("return", "length"):
            raise SettingError(f"a signal named '{name}' would replace episode/{name}; rename it")
        if name in info_keys:
            raise SettingError(
                f"'{name}' is in both signals, which are summed, and info_keys, which keep their "
                "latest value; leave it out of one"
            )
    return names


def require_one_number(signal: str, shape: Sequence[int]) -> None:
    if any(side != 1 for side in shape):
        raise SimulatorError(
            f"the signal info['{signal}'] must be one number, not shape {list(shape)}; sum it, or "
            "report each part under a name of its own"
        )


def not_numbers(key: str) -> SimulatorError:
    return SimulatorError(
        f"info['{key}'] must be numbers of one shape; convert or pad it, or leave it out of "
        "info_keys"
    )


def blank(info: Tensors, signals: Container[str]) -> Tensors:
    """What stands for each of these where it was not reported."""
    return {
        key: torch.full_like(values, 0 if key in signals else torch.nan)
        for key, values in info.items()
    }


def as_column(values: Tensor) -> Tensor:
    """From TorchRL's layout, which gives a number a last axis of 1."""
    values = values.to(torch.float32, copy=True)
    return values.squeeze(-1) if values.ndim > 1 else values


def write(
    arrays: dict[str, np.ndarray], key: str, value: Any, is_signal: bool, shape: Any, at: Any
) -> None:
    """Put one step's value into its array, which is made with ``shape`` when first needed."""
    own, missing = np.shape(value), np.nan
    if is_signal:
        require_one_number(key, own)
        value, own, missing = np.reshape(value, ()), (), 0
    if key not in arrays:
        arrays[key] = np.full((*shape, *own), missing, np.float32)
    elif math.prod(own) != math.prod(arrays[key].shape[len(shape) :]):  # NumPy would broadcast it
        raise not_numbers(key)
    try:
        arrays[key][at] = value
    except (TypeError, ValueError) as error:
        raise not_numbers(key) from error


def read_batched(
    info: Mapping[str, Any], keys: Sequence[str], signals: Container[str], like: Tensor
) -> Tensors:
    """These keys of a batched ``info`` of Gymnasium's, with the rows and the device of ``like``."""
    reported = {}
    for key in (key for key in keys if key in info):
        value = _read_numbers(key, info[key]).to(like.device)
        value = value if value.ndim else value.expand(len(like))
        if f"_{key}" in info:
            given = per_row(f"info['_{key}']", info[f"_{key}"], len(like), torch.bool)
            value = choose(given.to(like.device), value, blank({key: value}, signals)[key])
        reported[key] = value
    return reported


def by_key(infos: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """An ``info`` for each row, as Gymnasium batches them: ``_key`` marks the rows with it."""
    batched: dict[str, np.ndarray] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        batched[key] = np.fromiter((info.get(key) for info in infos), object)
        batched[f"_{key}"] = np.array([key in info for info in infos])
    return batched


def _read_numbers(key: str, value: Any) -> Tensor:
    try:
        if isinstance(value, np.ndarray) and value.dtype == object:  # None where not reported
            given = [None if row is None else as_array(row).astype(float) for row in value]
            blank = np.nan * next((row for row in given if row is not None), np.zeros(()))
            value = [blank if row is None else row for row in given]
        return as_tensor(value).float()
    except (TypeError, ValueError) as error:
        raise not_numbers(key) from error
