"""A back end's snapshots on their way into a checkpoint, and out of it."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.rollouts.environments import Backend, CannotSnapshot, PartlyRestored
from ppo_lightning.rollouts.snapshots import trial
from ppo_lightning.rollouts.snapshots.trust import Trusted, as_bytes


class Snapshots:
    """Saves and restores one back end's simulators, with a trial that shows if they are whole."""

    def __init__(self, envs: Backend) -> None:
        self.envs = envs
        #: Whether the next rollout records a trial.
        self.needs_trial = False
        self.trial_record: dict[str, Any] | None = None
        self.told_of_secrets = False

    @contextmanager
    def stepping(self, rollout_steps: int) -> Iterator[Callable[[Any], Any]]:
        """What steps the simulators through one rollout."""
        if not self.needs_trial:
            yield self.envs.step
            return
        tried = trial.Trial(self.envs, rollout_steps)
        yield tried.step
        self.trial_record, self.needs_trial = tried.record(), False

    def state_dict(self) -> dict[str, Any]:
        state = {} if self.trial_record is None else {"trial": as_tensors(self.trial_record)}
        try:
            snapshot = self.envs.snapshot()
        except CannotSnapshot as reason:
            return state | {"unsaved_because": str(reason)}
        names = sorted({name for notes in _notes(snapshot) for name in notes["left_out"]})
        if names and not self.told_of_secrets:
            self.told_of_secrets = True
            rank_zero_info(
                f"Checkpoints leave out the secrets that the simulators hold: {', '.join(names)}."
            )
        return state | {"simulators": as_tensors(snapshot)}

    def load_state_dict(self, state: Mapping[str, Any]) -> tuple[Any, str | None]:
        """Returns what the back end's ``restore`` gave, and why it is not exact, if it is not.

        After ``CannotSnapshot``, the simulators are as they were.
        """
        if "simulators" not in state:
            raise CannotSnapshot(state.get("unsaved_because", "the checkpoint does not hold them"))
        envs, snapshot, record = self.envs, as_bytes(state["simulators"]), state.get("trial")
        before, restored, whole = None, None, True
        with suppress(CannotSnapshot):
            before = as_bytes(envs.snapshot(), Trusted)
        try:
            if record:
                record, whole = trial.replay(envs, as_bytes(record))
            restored = envs.restore(snapshot)
            flaw = _flaw(envs, snapshot, whole)
        except PartlyRestored as reason:
            flaw = str(reason)
        except CannotSnapshot:
            if before is not None:
                with suppress(CannotSnapshot):
                    envs.restore(before)
            raise
        self.trial_record, self.needs_trial = record, self.needs_trial and record is None
        return restored, flaw


def _flaw(envs: Backend, snapshot: Any, whole: bool) -> str | None:
    if not whole:
        return (
            "a restored copy of the simulators did not step as the original had; they depend "
            "on something outside them, such as a global variable, a clock or a file"
        )
    if lost := _lost_globals(envs, snapshot):
        return (
            f"the simulators use {', '.join(lost)}, which changed during the run and which no "
            "snapshot holds; keep such state in an attribute of the environment"
        )
    if any(notes["sticky_is_lost"] for notes in _notes(snapshot)):
        return (
            "Atari does not save the continuous action that it repeats; give "
            "repeat_action_probability=0 for an exact resume"
        )
    return None


def as_tensors(snapshot: Any) -> Any:
    # torch.save would write bytes as escaped text, half as large again and slow to parse.
    if isinstance(snapshot, list):
        return [as_tensors(part) for part in snapshot]
    if isinstance(snapshot, dict):
        return {key: as_tensors(part) for key, part in snapshot.items()}
    return torch.frombuffer(bytearray(snapshot), dtype=torch.uint8)


def _notes(snapshot: Any) -> list[dict[str, Any]]:
    return [json.loads(share["notes"]) for share in trial.shares(snapshot)]


def _lost_globals(envs: Backend, snapshot: Any) -> list[str]:
    """Those that had changed during the run, and that nothing else has put back."""
    saved = _notes(snapshot)
    if not any(notes["changed"] for notes in saved):
        return []
    lost = set()
    for then, now in zip(saved, _notes(envs.snapshot()), strict=True):
        lost |= {n for n in then["changed"] if now["globals"].get(n) != then["globals"][n]}
    return sorted(lost)
