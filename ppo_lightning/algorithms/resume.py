"""What each process holds beside the weights, so that a run can continue as if never stopped."""

import hashlib
from collections import OrderedDict
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.algorithms.parts import transforms
from ppo_lightning.rollouts.environments import CannotSnapshot, PartlyRestored
from ppo_lightning.runtime import processes, randomness


class Resume:
    def __init__(self) -> None:
        #: This library's part of the checkpoint that the next fit continues.
        self.saved: dict[str, Any] | None = None
        #: For a ``save_checkpoint`` call after fit, when the environments are closed.
        self.final_states: list[dict[str, Any]] = []

    def states(self, module: Any) -> list[dict[str, Any]]:
        """Every process's own state. None is saved from a rollout that an error has cut short."""
        if module.data.collector is None:
            return self.final_states
        if module.data.in_progress:
            return []
        seen: dict[bytes, torch.Tensor] = {}
        return [_stored_once(state, seen) for state in processes.gather(_own_state(module))]

    def restore(self, module: Any) -> None:
        """Put back what can be, and say whether the run continues exactly."""
        saved, self.saved = self.saved, None
        if saved is None:
            return
        failures = processes.gather(_restore(module, saved["processes"]))
        reasons = [reason for reason in failures if reason]
        how = "exactly"
        if reasons:
            restarts = not isinstance(reasons[0], PartlyRestored)
            how = f"not exactly: {'episodes restart, since ' if restarts else ''}{reasons[0]}"
        elif module.trainer.ckpt_path is None:
            how = "not exactly: the optimiser starts anew, since fit was given no ckpt_path"
        elif module.device.type != "cpu":
            how = "with all of its state; only a CPU is promised to repeat a run bit for bit"
        rank_zero_info(f"Resuming at {module.env_steps:,} steps, {how}.")


def _own_state(module: Any) -> dict[str, Any]:
    return {
        "device": module.device.type,
        "num_envs": module.data.num_envs,
        "collector": module.data.collector.state_dict(),
        "shuffling": module.shuffling.get_state(),
        "generators": randomness.global_state(module.device),
        "parts": [
            {key: value.cpu() for key, value in part.local_state.items()}
            for part in (module.agent, *transforms(module))
        ],
    }


def _stored_once(value: Any, seen: dict[bytes, torch.Tensor]) -> Any:
    """Equal bytes become one tensor, which ``torch.save`` writes once."""
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _stored_once(item, seen)) for key, item in value.items())
    if type(value) is list:
        return [_stored_once(item, seen) for item in value]
    if torch.is_tensor(value) and value.dtype == torch.uint8 and value.ndim == 1:
        return seen.setdefault(hashlib.sha256(value.cpu().numpy().data).digest(), value)
    return value


def _restore(module: Any, states: list[dict[str, Any]]) -> str | PartlyRestored | None:
    """Put back this process's own state, or say why that cannot be done."""
    if not states:
        return "the checkpoint was not saved between two rollouts"
    if len(states) != module.trainer.world_size:
        return f"the process count was {len(states)} and is now {module.trainer.world_size}"
    own, parts = states[module.global_rank], (module.agent, *transforms(module))
    for key, now in (("device", module.device.type), ("num_envs", module.data.num_envs)):
        if own[key] != now:
            return f"{key} was {own[key]} and is now {now}"
    if len(own["parts"]) != len(parts):
        return "the transforms have changed"
    module.shuffling.set_state(own["shuffling"])
    flaw = None
    try:
        module.data.collector.load_state_dict(own["collector"])
    except PartlyRestored as reason:
        flaw = reason
    except CannotSnapshot as reason:
        return f"the simulators could not be saved ({reason})"
    randomness.restore_global_state(own["generators"], module.device)
    for part, state in zip(parts, own["parts"], strict=True):
        part.local_state = {key: value.to(module.device) for key, value in state.items()}
    return flaw
