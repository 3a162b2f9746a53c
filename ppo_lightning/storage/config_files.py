"""Finding and reading config files, and YAML as people really write it."""

import re
from pathlib import Path
from typing import Any

import yaml

from ppo_lightning.errors import SettingError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
SCIENTIFIC = re.compile(r"^[-+]?(\d[\d_]*(\.\d*)?|\.\d+)[eE][-+]?\d+$")
_PACKAGE = Path(__file__).parents[1]
# The build copies configs/ into the package; in a checkout it lies beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class Loader(yaml.SafeLoader):
    """Reads 1e-4 and 1e6 as numbers, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _scientific(loader: Loader, node: Any) -> int | float:
    number = float(node.value.replace("_", ""))
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


# Ahead of YAML's own float rule, which would take 2.5e+6 for a float and so refuse it as a count.
Loader.yaml_implicit_resolvers = {
    first: [
        ("!scientific", SCIENTIFIC),
        *(rule for rule in rules if not rule[0].endswith("timestamp")),
    ]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
Loader.add_constructor("!scientific", _scientific)


def parse_yaml(source: str | bytes) -> Any:
    _require_small(source)
    return yaml.load(source, Loader)


def _require_small(source: str | bytes) -> None:
    """Count values as aliases would expand them, before anything is built."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    values = 0
    for event in yaml.parse(source, Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            raise yaml.YAMLError(
                f"it nests over {MAX_DEPTH} levels or holds over {MAX_VALUES:,} values"
            )


def find_config(name: str, shipped_only: bool = False) -> Path:
    places = [SHIPPED / f"{name}.yaml"]
    if not shipped_only:
        places.insert(0, Path(name).expanduser())
    for path in places:
        if path.exists() and not path.is_dir():
            return path
    names = (path.relative_to(SHIPPED).with_suffix("") for path in SHIPPED.rglob("*.yaml"))
    shipped = ", ".join(sorted(name.as_posix() for name in names))
    raise SettingError(f"the config '{name}' is neither a file nor one of: {shipped}")


def read_config(name: str) -> dict[str, Any]:
    path = find_config(name)
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
        if len(source) > MAX_BYTES:
            raise SettingError(
                f"{path} is larger than the {MAX_BYTES:,} bytes that a config may be"
            )
        config = parse_yaml(source)
    except yaml.reader.ReaderError as error:
        raise SettingError(
            f"{path} is not UTF-8 text (at byte {error.position}); save it as UTF-8"
        ) from error
    except (OSError, yaml.YAMLError) as error:
        raise SettingError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise SettingError(
            f"{path} must hold settings such as 'model:' and 'data:', and holds none"
        )
    return config
