"""Collectors' states as the first two releases stored them."""

from collections import OrderedDict
from itertools import chain
from typing import Any, NamedTuple

from ppo_lightning.rollouts.snapshots import tensors


class Counted(NamedTuple):
    """Each row's episode so far. Gymnasium's back ends had it in their snapshots."""

    returns: list[float]
    lengths: list[int]

    @classmethod
    def joined(cls, shares: list[Any]) -> "Counted | None":
        if not all(isinstance(share, cls) for share in shares):
            return None
        returns, lengths = zip(*shares, strict=True)
        return cls(list(chain(*returns)), list(chain(*lengths)))


def upgraded(state: OrderedDict[str, Any]) -> OrderedDict[str, Any]:
    """A ``TensorEnv``'s collector stored its simulator, and the agent's memory, as one."""
    if "tensor_env" not in state:
        return state
    now = dict(state["tensor_env"]["now"])
    memory = now.pop("memory")
    simulator = {"now": now, "buffers": state["tensor_env"]["buffers"]}
    simulator |= {key: state[key] for key in state.keys() & {"own", "attributes", "unsaved"}}
    is_init = now["elapsed"] == 0
    return state | {"simulators": tensors.dump(simulator), "memory": memory, "is_init": is_init}


def episodes(state: OrderedDict[str, Any], restored: Any) -> Any:
    """The state of an ``EpisodeTotals``. ``restored`` is what the back end's ``restore`` gave."""
    if "episodes" in state:
        return state["episodes"]
    totals: dict[str, Any] = {}
    if "tensor_env" in state:
        totals["return"], totals["length"] = state["tensor_env"]["totals"]
    elif isinstance(restored, Counted):
        totals["return"], totals["length"] = restored
    signals = state.get("signals") or {"names": [], "totals": None, "unreported": []}
    if signals["totals"] is not None:
        totals |= zip(signals["names"], signals["totals"], strict=True)
    reported = [name for name in signals["names"] if name not in signals["unreported"]]
    return {"totals": totals, "latest": state.get("info", {}), "reported": reported}
