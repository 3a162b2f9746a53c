"""Finding and reading config files."""

import difflib
import re
from pathlib import Path
from typing import Any

import yaml

from ppo_lightning.errors import SettingError
from ppo_lightning.storage import secrets
from ppo_lightning.storage.migrations import migrate_config
from ppo_lightning.storage.yaml_text import parse_yaml

MAX_BYTES = 1_000_000
#: Slips that cannot be seen, or for which YAML blames another place.
SLIPS = {
    "\N{NO-BREAK SPACE}".encode(): "holds a no-break space, which YAML does not take for a space",
    rb"^```": "is a Markdown fence; delete it",
    rb"^ *\t": "is indented with a tab; use spaces",
    rb"""[{\[].*(?<!["'])\$\{env:""": 'needs quotes around "${env:NAME}", since it is in brackets',
}
_PACKAGE = Path(__file__).parents[1]
# The build copies configs/ into the package; in a checkout it lies beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def file_at(folder: Path, name: str) -> Path | None:
    try:
        path = folder / Path(name).expanduser()
        return path if path.exists() and not path.is_dir() else None
    except (OSError, RuntimeError):  # a name that is too long, or the home of no user
        return None


def find_config(name: str, shipped_only: bool = False) -> Path:
    own = None if shipped_only else file_at(Path(), name)
    if path := own or file_at(SHIPPED, f"{name}.yaml"):
        return path
    names = (path.relative_to(SHIPPED).with_suffix("") for path in SHIPPED.rglob("*.yaml"))
    shipped = sorted(each.as_posix() for each in names)
    nearest = ", ".join(difflib.get_close_matches(name[:200].lower(), shipped, n=5, cutoff=0))
    raise SettingError(
        f"the config '{name:.200}' is neither a file nor a shipped one; the nearest are {nearest}"
    )


def read_config(name: str) -> dict[str, Any]:
    path = find_config(name)
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
        if len(source) > MAX_BYTES:
            raise SettingError(
                f"{path} is larger than the {MAX_BYTES:,} bytes that a config may be; keep data in "
                "a file of its own"
            )
        config = parse_yaml(source)
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error}") from error
    except yaml.YAMLError as error:
        raise SettingError(f"cannot read {path}: {error}{_likely_cause(source)}") from error
    if not isinstance(config, dict):
        raise SettingError(
            f"{path} must hold settings such as 'model:' and 'data:', and holds none"
        )
    secrets.notice(config)
    return migrate_config(config)


def _likely_cause(source: bytes) -> str:
    for number, line in enumerate(source.splitlines(), 1):
        for slip, advice in SLIPS.items():
            if re.search(slip, line):
                return f"; line {number} {advice}"
    return ""
