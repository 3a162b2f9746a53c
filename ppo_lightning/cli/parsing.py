"""A parser that reads numbers as people type them, and whose errors fit in a line or two."""

import re
from typing import Any, NoReturn

import jsonargparse
import yaml
from lightning.pytorch.cli import LightningArgumentParser

from ppo_lightning.cli.config_files import parse_yaml
from ppo_lightning.errors import SettingError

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

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
        text = " ".join(line[:300] for line in lines if line and not NOISE.search(line))
        raise SettingError(text.removeprefix("Parser key ")[:700] or message) from ex
