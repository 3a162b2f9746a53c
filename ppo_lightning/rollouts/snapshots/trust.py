"""Marking the snapshots of a checkpoint that the user trusts."""

from typing import Any

from ppo_lightning.rollouts.environments import CannotSnapshot


class Trusted(bytes):
    """Bytes that may run code. No file that loads with ``weights_only=True`` can hold them."""


class NeedsTrust(CannotSnapshot):
    """The snapshot is more than data."""


def trusted(state: dict[str, Any]) -> dict[str, Any]:
    """A collector's loaded state, with its snapshots allowed to run code."""
    marked = state.copy()
    for key in state.keys() & {"simulators", "trial"}:
        marked[key] = as_bytes(state[key], Trusted)
    return marked


def as_bytes(saved: Any, kind: type[bytes] = bytes) -> Any:
    """Lists and dicts of tensors as those of bytes. What is trusted stays so."""
    if isinstance(saved, list):
        return [as_bytes(part, kind) for part in saved]
    if isinstance(saved, dict):
        return {key: as_bytes(part, kind) for key, part in saved.items()}
    if isinstance(saved, kind):
        return saved
    return kind(saved if isinstance(saved, bytes) else saved.cpu().numpy().tobytes())


def needs_trust(what: str) -> NeedsTrust:
    return NeedsTrust(f"the snapshot {what}; if you trust the file, resume with --trust")
