"""Atari's sticky action, which the emulator repeats at random and leaves out of its state.

Nothing reads it, so it is found by its effect: a few frames are played, and taken back.
"""

import math
from typing import Any

import numpy as np

from ppo_lightning.rollouts.snapshots.layers import simulator

#: How often it may outlast those frames.
RISK = 1e-6


def read(env: Any) -> int | None:
    """The place of an action that has the same effect; None where none is held, or can be found."""
    ale: Any = getattr(simulator(env), "ale", None)
    if not _frames(ale) or is_lost(env):
        return None
    state, memory = ale.cloneState(include_rng=True), ale.getRAM().copy()
    effect, actions = _played(ale, 0), ale.getLegalActionSet()
    for place in range(len(actions)):
        if place:  # the first is held already
            _hold(ale, place, state)
        ale.restoreState(state)
        if _played(ale, 0) == effect:
            break
    if place:
        _hold(ale, place, state)
    ale.restoreState(state)
    for address in np.flatnonzero(ale.getRAM() != memory):  # an older ALE shows the last frame's
        ale.setRAM(int(address), int(memory[address]))
    return place


def write(env: Any, place: int | None) -> None:
    if place is not None:
        ale = simulator(env).ale
        state = ale.cloneState(include_rng=True)
        _hold(ale, place, state)
        ale.restoreState(state)


def is_lost(env: Any) -> bool:
    """A continuous action also has a strength, for which there is no list to search."""
    game = simulator(env)
    return bool(_frames(getattr(game, "ale", None)) and getattr(game, "continuous", False))


def _frames(ale: Any) -> int:
    if type(ale).__name__ != "ALEInterface":
        return 0
    chance = ale.getFloat("repeat_action_probability")
    return math.ceil(math.log(RISK, chance)) if 0 < chance < 1 else 0


def _hold(ale: Any, place: int, state: Any) -> None:
    ale.restoreState(state)
    _played(ale, place)


def _played(ale: Any, place: int) -> list[Any]:
    action, seen = ale.getLegalActionSet()[place], []
    for _ in range(_frames(ale)):
        ale.act(action)
        seen.append(ale.getRAM().tobytes())
    return [*seen, ale.cloneState()]
