"""Finding each part's state among another run's weights, by its name and its class."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from ppo_lightning.algorithms.run_state import component_classes

Weights = dict[str, Any]
IN_A_LIST = re.compile(r"\btransforms\.\d+")


def in_new_places(model: nn.Module, weights: Weights, classes: dict[str, str]) -> Weights:
    """``weights`` under the names that ``model`` has for them. ``classes`` are of their parts."""
    own, stored = component_classes(model), _parts_among(weights, classes)
    # Where no part was stored in a slot, whatever lies there goes with the part that holds it.
    named = {_without_positions(name) for name in stored}
    own = {name: kind for name, kind in own.items() if _without_positions(name) in named}
    new_names = {"": ""}
    for name, kind in own.items():  # outer parts come first
        outer = _owner(name, own)
        for old in stored:
            same_slot = _without_positions(old) == _without_positions(name)
            same_place = same_slot and new_names.get(_owner(old, stored)) == outer
            if old in new_names or not same_place:
                continue
            # Where a checkpoint does not name the class, the names of its state must do.
            same_keys = _keys(weights, old) == _keys(model.get_submodule(name).state_dict(), "")
            if classes.get(old, kind if same_keys else None) == kind:
                new_names[old] = name
                break
    renamed = {}
    for key, value in weights.items():
        part = _owner(key, stored)
        if part in new_names:
            renamed[new_names[part] + key.removeprefix(part)] = value
    return renamed


def _parts_among(weights: Weights, classes: dict[str, str]) -> list[str]:
    """Earlier releases name the classes of the algorithm's own transforms at most."""
    listed = (key[: found.end()] for key in weights for found in IN_A_LIST.finditer(key))
    return list(dict.fromkeys([*classes, *listed]))


def _owner(name: str, parts: Iterable[str]) -> str:
    return max((part for part in parts if name.startswith(f"{part}.")), key=len, default="")


def _without_positions(name: str) -> str:
    return IN_A_LIST.sub("transforms", name)


def _keys(weights: Weights, part: str) -> set[str]:
    prefix = f"{part}." if part else ""
    return {key.removeprefix(prefix) for key in weights if key.startswith(prefix)}
