"""A parser that reads values as people type them, and whose errors fit in a line or two."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import jsonargparse
import yaml
from lightning.pytorch.cli import LightningArgumentParser

from ppo_lightning.errors import SettingError
from ppo_lightning.storage.config_files import SCIENTIFIC, parse_yaml

MODE = "ppo_lightning"
jsonargparse.set_loader(MODE, parse_yaml, exceptions=(yaml.YAMLError,))
# Lines in which jsonargparse only lists the alternatives that it tried.
NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value type|Expected a <class 'NoneType'>"
    r"|Problem with given class_path|^Validation failed:$"
)


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "parser_mode": MODE})

    def get_defaults(self, *args: Any, **kwargs: Any) -> Any:
        # A slot's default class comes with its own defaults filled in, and another class would
        # inherit them: AdamW would get Adam's weight_decay. Parsing fills them in later anyway.
        defaults = super().get_defaults(*args, **kwargs)
        for action in self._actions:
            filled = defaults.get(action.dest)
            if isinstance(filled, jsonargparse.Namespace) and "class_path" in filled:
                declared = action.default if isinstance(action.default, dict | type(filled)) else {}
                filled["init_args"] = jsonargparse.Namespace(
                    **dict(declared.get("init_args", {}).items())
                )
        return defaults

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
        text = " ".join(line[:300] for line in lines if line and not NOISE.search(line))
        if unknown := re.search(r"Expected a dot import path string: (\S+)", text):
            where = "".join(re.findall(r'^(?:"[^"]+": )+', text.removeprefix("Parser key ")))
            text = f"{where}no class is named '{unknown[1]}'; give your own as file.Class"
        raise SettingError(text.removeprefix("Parser key ")[:700] or message) from ex


def as_meant(args: list[str]) -> list[str]:
    """Respell the two kinds of flag that jsonargparse misreads."""
    return [_respell(arg) for arg in _joined(args)]


def _joined(args: list[str]) -> Iterator[str]:
    rest = args[::-1]
    while rest:
        arg = rest.pop()
        takes_next = arg.startswith("--") and "=" not in arg and rest
        if takes_next and (rest[-1] == "null" or SCIENTIFIC.match(rest[-1])):
            arg = f"{arg}={rest.pop()}"
        yield arg


def _respell(arg: str) -> str:
    flag, _, value = arg.partition("=")
    if SCIENTIFIC.match(value):  # it takes 1e6 for a float, and refuses that as a count
        return f"{flag}={parse_yaml(value)}"
    path = flag.replace(".init_args.", ".").split(".")
    if value == "null" and path[0] == "--model" and len(path) > 2:
        # Two classes deep, it turns null into the text "None".
        nested: Any = None
        for key in reversed(path[2:]):
            nested = {key: nested}
        return f"--model.{path[1]}={json.dumps(nested)}"
    return arg
