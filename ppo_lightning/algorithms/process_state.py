"""What each process of a run holds for itself: its environments, generators and attributes."""

import hashlib
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import torch

from ppo_lightning.algorithms import continuing
from ppo_lightning.algorithms.components import Components
from ppo_lightning.algorithms.continuing import attributes_of
from ppo_lightning.rollouts.environments import CannotSnapshot, PartlyRestored
from ppo_lightning.rollouts.snapshots.trust import trusted
from ppo_lightning.runtime import processes, randomness, shards
from ppo_lightning.spaces.ragged import Ragged
from ppo_lightning.storage import digests
from ppo_lightning.transforms import Transform

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy


def capture(module: "OnPolicy") -> list[dict[str, Any]]:
    """Every process's. None is saved from a rollout that an error has cut short."""
    if module.data.in_progress:
        return []
    seen: dict[bytes, torch.Tensor] = {}
    return [_stored_once(state, seen) for state in processes.gather(_own_state(module))]


def restore_attributes(module: "OnPolicy", saved: dict[str, Any], data: Any = None) -> list[str]:
    """A process that the saved run did not have takes another's."""
    states, attributes = saved.get("processes"), saved.get("attributes", {})
    if states:
        attributes = states[module.global_rank % len(states)].get("attributes", {})
    return attributes_of(module, data).restore(attributes, module.device)


def _own_state(module: "OnPolicy") -> dict[str, Any]:
    assert module.data.collector is not None
    return {
        "device": module.device.type,
        "num_envs": module.data.num_envs,
        "num_actors": module.data.num_actors,
        "collector": module.data.collector.state_dict(),
        "set_attr": module.data.set_attr_calls.state_dict(),
        "shuffling": module.shuffling.get_state(),
        "generators": randomness.global_state(module.device),
        "attributes": attributes_of(module, module.data).capture(),
        "own_weights": _own_weights(module),
        "local": {
            name: {key: _stored(value) for key, value in owner.local_state.items()}
            for name, owner in module.components.with_local_state()
            if owner.local_state
        },
    }


def _stored(value: torch.Tensor) -> Any:
    return value.to_plain() if isinstance(value, Ragged) else value.cpu()


def _restored(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else Ragged.from_plain(value)


def _own_weights(module: "OnPolicy") -> dict[str, torch.Tensor]:
    """Those that differ from the first process's, as a user's own optimiser may leave them."""
    if processes.count() == 1:
        return {}
    weights = {key: each for key, each in module.state_dict().items() if torch.is_tensor(each)}
    weights = {key: each for key, each in weights.items() if not shards.is_sharded(each)}
    own = {key: digests.of_tensors([each]) for key, each in weights.items()}
    first = processes.gather(own)[0]
    return {key: weights[key].cpu() for key in own if own[key] != first.get(key)}


def _stored_once(value: Any, seen: dict[bytes, torch.Tensor]) -> Any:
    """Equal bytes become one tensor, which ``torch.save`` writes once."""
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _stored_once(item, seen)) for key, item in value.items())
    if type(value) is list:
        return [_stored_once(item, seen) for item in value]
    if torch.is_tensor(value) and value.dtype == torch.uint8 and value.ndim == 1:
        return seen.setdefault(hashlib.sha256(value.cpu().numpy().data).digest(), value)
    return value


def restore(module: "OnPolicy", states: list[dict[str, Any]], changes: list[str]) -> str | None:
    """Put back this process's environments, or say why that cannot be done."""
    if obstacle := _obstacle(module, states, changes):
        return f"episodes restart, since {obstacle}"
    own, flaw = states[module.global_rank], None
    if any(state.get("own_weights") for state in states):  # all take part if weights are sharded
        module.load_state_dict(module.state_dict() | own["own_weights"])
    module.shuffling.set_state(own["shuffling"])
    assert module.data.collector is not None
    collector: Any = trusted(own["collector"]) if module.trust else own["collector"]
    try:
        module.data.collector.load_state_dict(collector)
    except PartlyRestored as reason:
        flaw = str(reason)
    except CannotSnapshot as reason:
        return f"episodes restart, since the simulators could not be restored ({reason})"
    # Earlier releases kept no record of these calls.
    if "set_attr" in own and (changed := module.data.set_attr_calls.resume(own["set_attr"])):
        flaw = "; ".join(filter(None, [flaw, f"set_attr has changed {', '.join(changed)}"]))
    randomness.restore_global_state(own["generators"], module.device)
    local = own["local"] if "local" in own else _by_name(module.components, own["parts"])
    for name, owner in module.components.with_local_state():
        saved = local.get(name, {}).items()
        owner.local_state = {key: _restored(value).to(module.device) for key, value in saved}
    return flaw


def _by_name(components: Components, states: list[Any]) -> dict[str, Any]:
    """Earlier releases listed the agent's state, and then each transform's."""
    names = [name for name, component in components if isinstance(component, Transform)]
    return dict(zip(["agent", *names], states, strict=False))


def _obstacle(module: "OnPolicy", states: list[dict[str, Any]], changes: list[str]) -> str | None:
    if not states:
        return "the checkpoint was not saved between two rollouts"
    if len(states) != module.trainer.world_size:
        return f"the process count was {len(states)} and is now {module.trainer.world_size}"
    own = states[module.global_rank]
    if (actors := own.get("num_actors", 0)) != module.data.num_actors:
        return f"the number of Ray actors was {actors} and is now {module.data.num_actors}"
    for key, now in (("device", module.device.type), ("num_envs", module.data.num_envs)):
        if own[key] != now:
            return f"{key} was {own[key]} and is now {now}"
    if any(map(continuing.changes_environments, changes)):
        return f"there is a change in {', '.join(changes)}"
    return None
