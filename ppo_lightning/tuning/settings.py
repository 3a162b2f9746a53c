"""A config's settings by name. They go by their flags, and those inside a list by their class."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

from ppo_lightning.errors import SettingError
from ppo_lightning.storage.settings import flatten
from ppo_lightning.storage.yaml_text import dump_yaml


def by_name(settings: dict[str, Any]) -> dict[str, Any]:
    """Each value. That of a component is the bare name of its class."""
    named: dict[str, Any] = {}
    for name, value in [*flatten(settings), *_inside_lists(settings)]:
        if name.endswith(".class_path"):
            name, value = name.removesuffix(".class_path"), _bare(value)
        named.setdefault(name, value)
    return named


def full_name(typed: str, known: Iterable[str]) -> str:
    """``gamma`` stands for ``model.estimator.gamma``, unless another name ends so too."""
    name, known = typed.lstrip("-").replace(".init_args", ""), list(known)
    if name in known or is_under(name, ["model", "data", "trainer"]):
        return name
    found = [each for each in known if each.endswith(f".{name}")]
    # A schedule is named after the setting that it moves, which is the one that is meant.
    found = [each for each in found if each != f"model.schedules.{name}"] or found
    if len(found) > 1:
        raise SettingError(f"{name} may be {' or '.join(found)}; give its whole name")
    if not found:
        raise unknown(name, known)
    return found[0]


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Each one's last word, or its last two where one says too little."""
    ends = {name: name.rpartition(".")[2] for name in names}
    vague = {"weight", *(end for end in ends.values() if list(ends.values()).count(end) > 1)}
    short = {
        name: ".".join(name.split(".")[-2:]) if end in vague else end for name, end in ends.items()
    }
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def unknown(name: str, known: Iterable[str]) -> SettingError:
    ends = {each.rpartition(".")[2]: each for each in list(known)[::-1]}
    nearest = get_close_matches(name.rpartition(".")[2], ends, 3, 0)
    return SettingError(
        f"the starting config has no setting '{name}'; the nearest are "
        f"{', '.join(ends[end] for end in nearest)}"
    )


def is_under(name: str, others: Iterable[str]) -> bool:
    return any(name == other or name.startswith(f"{other}.") for other in others)


def as_overrides(values: Mapping[str, Any], settings: dict[str, Any]) -> list[str]:
    """The flags that give these values. No flag reaches into a list, so it is given whole."""
    flags, settings = {}, deepcopy(settings)
    for name, value in sorted(values.items()):  # a component's class comes before its arguments
        for owner, items, prefix, item in _listed_components(settings):
            if name.startswith(f"{prefix}."):
                _put(item, name.removeprefix(f"{prefix}.").split("."), value)
                name, value = owner, items
                break
        flags[name] = value
    return [f"--{name}={dump_yaml(value, one_line=True)}" for name, value in flags.items()]


def _listed_components(settings: dict[str, Any]) -> Iterator[tuple[str, list[Any], str, Any]]:
    """The name of each one's list, that list, its own name, and itself."""
    for owner, items in flatten(settings):
        if isinstance(items, list):
            classes = [isinstance(item, dict) and _bare(item.get("class_path")) for item in items]
            for place, (item, label) in enumerate(zip(items, classes, strict=True)):
                if label:
                    is_alone = classes.count(label) == 1
                    yield owner, items, f"{owner}.{label if is_alone else place}", item


def _inside_lists(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for _, _, prefix, item in _listed_components(settings):
        yield from flatten(item, prefix)


def _put(place: dict[str, Any], path: list[str], value: Any) -> None:
    if "class_path" in place:
        place = place.setdefault("init_args", {})
    if len(path) == 1:
        place[path[0]] = value
        return
    if not isinstance(place.get(path[0]), dict):
        place[path[0]] = {}
    _put(place[path[0]], path[1:], value)


def _bare(class_path: Any) -> str:
    return str(class_path or "").rpartition(".")[2]
