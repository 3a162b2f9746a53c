"""A back end's snapshots on their way into a checkpoint, and out of it."""

import json
import weakref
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
    names = ", ".join(sorted({name for notes in _notes(snapshot) for name in notes["left_out"]}))
    if names and envs not in _announced:
        _announced.add(envs)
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
        lost = _lost_globals(envs, snapshot)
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
    if lost:
        return record, (
            f"the simulators use {', '.join(lost)}, which changed during the run and which no "
            "snapshot holds; keep such state in an attribute of the environment"
        )
    if any(notes["sticky_is_lost"] for notes in _notes(snapshot)):
        return record, (
            "Atari does not save the continuous action that it repeats; give "
            "repeat_action_probability=0 for an exact resume"
        )
    return record, None


def as_tensors(snapshot: Any) -> Any:
    # torch.save would write bytes as escaped text, half as large again and slow to parse.
    if isinstance(snapshot, list):
        return [as_tensors(part) for part in snapshot]
    if isinstance(snapshot, dict):
        return {key: as_tensors(part) for key, part in snapshot.items()}
    return torch.frombuffer(bytearray(snapshot), dtype=torch.uint8)


def _notes(snapshot: Any) -> list[dict[str, Any]]:
    return [json.loads(share["notes"]) for share in trial.shares(snapshot)]


def _lost_globals(envs: Environments, snapshot: Any) -> list[str]:
    """Those that had changed during the run, and that nothing else has put back."""
    saved = _notes(snapshot)
    if not any(notes["changed"] for notes in saved):
        return []
    lost = set()
    for then, now in zip(saved, _notes(envs.snapshot()), strict=True):
        lost |= {n for n in then["changed"] if now["globals"].get(n) != then["globals"][n]}
    return sorted(lost)
