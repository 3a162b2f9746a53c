"""Comparing two runs' settings, as ``config.yaml`` holds them."""

from collections.abc import Iterator
from typing import Any

#: Settings whose keys are the user's own, so that a new key is a change and not a new default.
OPEN_ENDED = ("env_kwargs", "extra_objectives", "encoders", "streams", "teams")


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under the name of its flag."""
    if not isinstance(value, dict) or not value:
        yield key, value
        return
    for name, inner in value.items():
        yield from flatten(inner, key if name == "init_args" else f"{key}.{name}".lstrip("."))


def changes(saved: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """The saved value of each setting that differs now. One that a later version added does not."""
    before, after = dict(flatten(saved)), dict(flatten(current))
    return {
        key: before.get(key)
        for key in sorted(before.keys() | after.keys())
        if (key in before and (key not in after or not _same(before[key], after[key])))
        or (key not in before and any(f".{name}." in key for name in OPEN_ENDED))
    }


def _same(first: Any, second: Any) -> bool:
    return first == second or repr(first) == repr(second)  # NaN differs from itself


def task_name(settings: dict[str, Any]) -> str:
    """The environment's id, or else the name of the data module's class."""
    flat = dict(flatten(settings))
    return str(flat.get("data.env_id") or flat.get("data.class_path", "").rpartition(".")[2])
