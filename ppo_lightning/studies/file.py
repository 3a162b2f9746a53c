"""Reading a study file into variants, each a list of config layers."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import yaml

from ppo_lightning.errors import SettingError
from ppo_lightning.storage.config_files import file_at, find_config, read_config
from ppo_lightning.storage.secrets import without_secrets
from ppo_lightning.storage.settings import flatten
from ppo_lightning.storage.yaml_text import parse_yaml

KEYS = ("base", "envs", "seeds", "variants", "grid")
#: What the study itself sets for each run.
RESERVED = ("seed_everything", "run_dir", "resume", "ckpt_path", "variant")
MAX_RUNS = 10_000
Layers = list[dict[str, Any]]


@dataclass
class Study:
    name: str
    variants: dict[str, Layers]
    envs: list[str | None]  #: None leaves each variant's own environment
    seeds: list[int]

    def subset(self, variants: Sequence[str], envs: Sequence[str], seeds: Sequence[str]) -> "Study":
        """An empty choice keeps all. The name of a variant with a grid chooses the whole grid."""
        names = _chosen("variants", variants, list(self.variants))
        return Study(
            self.name,
            {name: self.variants[name] for name in names},
            _chosen("envs", envs, self.envs),
            _chosen("seeds", seeds, self.seeds),
        )


def read_study(
    name: str,
    has_runs: Callable[[str], bool] = lambda variant: False,
    kept: Mapping[str, dict[str, Any]] | None = None,
) -> Study:
    """The ``kept`` configs stand in for the shipped ones of their names."""
    path = find_config(name)
    file = read_config(str(path))
    for key in file.keys() - set(KEYS):
        raise SettingError(f"{path} has the key '{key}'; a study file takes {', '.join(KEYS)}")
    envs, seeds = _items(file, "envs", str, [None]), _items(file, "seeds", int, [0])
    for seed in seeds:
        if not 0 <= seed < 2**32:
            raise SettingError(f"seeds holds {seed}; a seed lies from 0 to {2**32 - 1}")
    written = file.get("variants") or ({"": {}} if file.get("grid") else None)
    if not isinstance(written, dict):
        raise SettingError(f"{path} needs 'variants', a map from names to settings, or a 'grid'")

    variants: dict[str, Layers] = {}
    for label, given in written.items():
        if not isinstance(given, dict | None):
            raise SettingError(f"variant '{label}' must hold settings, such as 'model: ...'")
        fragment = dict(given or {})
        bases = _items(fragment if "base" in fragment else file, "base", str, [])
        layers = [_read_base(path, base, kept or {}) for base in bases]
        grid = _grid(file) | _grid(fragment)
        fragment = {key: value for key, value in fragment.items() if key not in ("base", "grid")}
        if (len(variants) + prod(map(len, grid.values()))) * len(envs) * len(seeds) > MAX_RUNS:
            raise SettingError(
                f"{path} describes more than the {MAX_RUNS:,} runs of one study; split it"
            )
        for key in [*dict(flatten(fragment)), *grid]:
            if key in RESERVED or (key == "data.env_id" and envs != [None]):
                raise SettingError(
                    f"variant '{label}' sets {key}, which the study sets itself; leave it out"
                )
        for suffix, point in _points(grid):
            full = " ".join(filter(None, [str(label), *suffix]))
            former = " ".join([_as_number(str(label)), *suffix])
            if has_runs(former) and not has_runs(full) and _as_number(str(label)) not in written:
                full = former
            if not full or full in variants:
                raise SettingError(f"each variant needs a name of its own, and '{full}' is not")
            variants[full] = [*layers, fragment, *point]
    return Study(path.stem, variants, envs, seeds)


def _as_number(name: str) -> str:
    """The first release stored the runs of a variant named 0.10 under 0.1."""
    with suppress(yaml.YAMLError):
        if type(number := parse_yaml(name)) in (int, float):
            return str(number)
    return name


def _items(file: dict[str, Any], key: str, kind: type, default: list[Any]) -> list[Any]:
    if (value := file.get(key)) is None:
        return default
    values = value if isinstance(value, list) else [value]
    if not values or any(type(item) is not kind for item in values):
        wanted = "whole numbers" if kind is int else "names"
        raise SettingError(f"{key} must be a list of {wanted}, and is {value!r}")
    if len(set(values)) < len(values):
        raise SettingError(f"{key} names something twice: {value!r}; list each once")
    return values


def _read_base(study: Path, base: str, kept: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    if beside := file_at(study.parent, base):
        return read_config(str(beside))
    return kept.get(base) or read_config(str(find_config(base, shipped_only=True)))


def _grid(settings: dict[str, Any]) -> dict[str, list[Any]]:
    grid = dict(flatten(settings["grid"])) if settings.get("grid") else {}
    for key, values in grid.items():
        if not (key and values and isinstance(values, list)):
            raise SettingError(f"a grid maps settings to lists of values; got '{key}': {values!r}")
    return grid


def _points(grid: dict[str, list[Any]]) -> Iterator[tuple[list[str], Layers]]:
    ends = [key.rpartition(".")[2] for key in grid]
    labels = [end if ends.count(end) == 1 else key for end, key in zip(ends, grid, strict=True)]
    for values in product(*grid.values()):
        texts = [_as_name(key, value, grid[key]) for key, value in zip(grid, values, strict=True)]
        yield (
            [f"{label}={text}" for label, text in zip(labels, texts, strict=True)],
            [_nested(key, value) for key, value in zip(grid, values, strict=True)],
        )


def _as_name(key: str, value: Any, values: list[Any]) -> str:
    """One that holds a secret goes by its place in the list."""
    if (setting := _nested(key, value)) != without_secrets(setting):
        return f"#{values.index(value) + 1}"
    return value if isinstance(value, str) else json.dumps(value, default=repr)


def _nested(key: str, value: Any) -> Any:
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def _chosen(what: str, wanted: Sequence[str], values: list[Any]) -> list[Any]:
    def matches(name: str) -> list[Any]:
        exact = [value for value in values if str(value) == name]
        found = exact or [value for value in values if str(value).startswith(f"{name} ")]
        if not found and "," in name:
            return [
                value for part in name.strip("[]").split(",") for value in matches(part.strip())
            ]
        if not found:
            raise SettingError(
                f"--{what} names '{name}', which the study lacks; choose from {values}"
            )
        return found

    chosen = {value for name in wanted for value in matches(name)}
    return [value for value in values if value in chosen or not wanted]
