"""A back end's snapshots on their way into a checkpoint, and out of it."""

import json
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.rollouts.environments import CannotSnapshot, Environments
from ppo_lightning.rollouts.snapshots import trial
from ppo_lightning.rollouts.snapshots.trust import Trusted, as_bytes

_announced: weakref.WeakSet[Environments] = weakref.WeakSet()


def save(envs: Environments) -> Any:
    """Their snapshot, in tensors."""
    snapshot = envs.snapshot()
    if _noted(snapshot, "left_out") and envs not in _announced:
        _announced.add(envs)
        names = ", ".join(_noted(snapshot, "left_out"))
        rank_zero_info(f"Checkpoints leave out the secrets that the simulators hold: {names}.")
    return as_tensors(snapshot)


def restore(envs: Environments, saved: Any, record: Any) -> tuple[Any, str | None]:
    """Test the snapshots with the trial's record, if there is one, and go on from ``saved``.

    Returns the record for later checkpoints, and why the resume is not exact, if it is not.
    After ``CannotSnapshot``, the environments are as they were.
    """
    snapshot, record, before, whole = as_bytes(saved), record and as_bytes(record), None, True
    with suppress(CannotSnapshot):
        before = as_bytes(envs.snapshot(), Trusted)
    try:
        if record:
            record, whole = trial.replay(envs, record)
        envs.restore(snapshot)
    except CannotSnapshot:
        if before is not None:
            with suppress(CannotSnapshot):
                envs.restore(before)
        raise
    if not whole:
        return record, (
            "a restored copy of the simulators did not step as the original had; they depend "
            "on something outside them, such as a global variable, a clock or a file"
        )
    if outside := ", ".join(_noted(snapshot, "outside")):
        return record, (
            f"the simulators use {outside}, which changed during the run and which no snapshot "
            "holds; keep such state in an attribute of the environment"
        )
    return record, None


def as_tensors(snapshot: Any) -> Any:
    # torch.save would write bytes as escaped text, half as large again and slow to parse.
    if isinstance(snapshot, list):
        return [as_tensors(part) for part in snapshot]
    if isinstance(snapshot, dict):
        return {key: as_tensors(part) for key, part in snapshot.items()}
    return torch.frombuffer(bytearray(snapshot), dtype=torch.uint8)


def _noted(snapshot: Any, key: str) -> list[str]:
    return sorted({name for notes in _notes(snapshot) for name in notes.get(key, ())})


def _notes(snapshot: Any) -> Iterator[dict[str, Any]]:
    """Workers give a snapshot each, and a user's back end may give any bytes."""
    if isinstance(snapshot, list):
        for part in snapshot:
            yield from _notes(part)
    elif isinstance(snapshot, dict) and snapshot.keys() >= {"stream", "large", "notes"}:
        yield json.loads(snapshot["notes"])
