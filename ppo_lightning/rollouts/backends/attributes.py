"""Attributes of one object that stands for many environments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.envs import TransformedEnv

from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts.environments import no_attribute


def call(
    owner: Any, rows: int, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """One result for each row: its own if the result has a row for each, or else the whole."""
    if not hasattr(owner, name):
        raise no_attribute(name)
    value = getattr(owner, name)
    value = value(*args, **kwargs) if callable(value) else value
    if isinstance(value, torch.Tensor | np.ndarray):
        value = value.clone() if isinstance(value, torch.Tensor) else value.copy()
        if value.shape[:1] == (rows,):
            return list(value)
    return [value] * rows


def set_attr(owner: Any, rows: int, name: str, values: Any) -> None:
    """An array or a tensor is filled in place, so that compiled code need not change."""
    if not hasattr(owner, name):
        raise no_attribute(name)
    held, spread = getattr(owner, name), isinstance(values, list | tuple)
    is_array = isinstance(held, torch.Tensor | np.ndarray)
    if spread and not (is_array and held.shape[:1] == (rows,)):
        raise SettingError(
            f"all of a batched simulator's environments share '{name}', so it takes one value; "
            "for a value each, keep it in an array with a row for each"
        )
    if isinstance(held, torch.Tensor):
        given = [torch.as_tensor(value) for value in (values if spread else [values])]
        new = torch.stack(given) if spread else given[0]
        if not torch.can_cast(new.dtype, held.dtype):
            raise SettingError(
                f"'{name}' holds {held.dtype}, which {values} does not fit; give it that "
                "type, or make the attribute a tensor of floats"
            )
        held.detach().copy_(new)
    elif is_array:
        np.copyto(held, values)
    else:
        setattr(owner, name, values)


def torchrl_owner(env: Any, name: str) -> Any:
    """TorchRL's wrappers pass a read on to what they wrap, and would keep a write."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    if any(name in vars(holder) for holder in (env, *type(env).__mro__)) or (
        name in dict(env.named_buffers()) | dict(env.named_parameters())
    ):
        return env
    raise SettingError(
        f"{type(env).__name__} has no attribute '{name}' of its own, and what a TorchRL "
        "environment wraps cannot be reached; pass it in env_kwargs, or use backend=sync"
    )
