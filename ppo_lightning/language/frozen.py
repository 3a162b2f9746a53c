"""Keeping frozen weights out of checkpoints: they are loaded again by the model's name."""

import math
from typing import Any

import torch
from torch import nn

from ppo_lightning.errors import warn

CHECKSUM = "frozen_checksum"


def leave_frozen_weights_out(module: nn.Module, parts: tuple[str, ...], source: str) -> None:
    """Under ``parts``, the state dict keeps each trained parameter once, and nothing else."""
    trained = {name for name, value in module.named_parameters() if value.requires_grad}
    left_out = {name for name in module.state_dict() if name.startswith(parts)} - trained
    actor = [v for v in module.get_submodule(parts[0][:-1]).parameters() if not v.requires_grad]
    own = sum(float(value.detach().cpu().abs().sum(dtype=torch.float64)) for value in actor)

    def drop(_: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        for name in left_out:
            del state[prefix + name]

    def note(_: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        # Not a buffer, which would follow the model to a device that has no float64.
        state[prefix + CHECKSUM] = torch.tensor(own, dtype=torch.float64)

    def fill(loading: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        saved = float(state.pop(prefix + CHECKSUM, own))
        if not math.isclose(saved, own, rel_tol=1e-6):
            warn(
                f"The weights of '{source}' are not those that this run's adapters were trained "
                "on, so the policy may no longer act as it did."
            )
        present: dict[str, Any] = dict(loading.named_parameters(remove_duplicate=False))
        present |= dict(loading.named_buffers(remove_duplicate=False))
        for name in left_out:  # copying a tensor onto itself does nothing
            state.setdefault(prefix + name, present[name])

    module.register_state_dict_post_hook(drop)
    module.register_state_dict_post_hook(note)
    module.register_load_state_dict_pre_hook(fill)
