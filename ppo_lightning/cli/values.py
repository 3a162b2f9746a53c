"""Carrying values through jsonargparse unchanged.

It reads every string as YAML once more, and hands a flag's value to a part by way of ``str``.
So text that would not survive that is a ``Text`` until the parts are made, and the loader
understands what ``str`` writes.
"""

import re
from typing import Any, ClassVar

import jsonargparse.typing
import yaml

from ppo_lightning.storage import secrets, trust, yaml_text
from ppo_lightning.storage.recipes import class_path


class Text(str):
    """Text that is not to be read again: jsonargparse does that only to a plain ``str``."""

    def __repr__(self) -> str:
        return yaml_text.dump_yaml(self, one_line=True)

    def read(self, size: int) -> str:
        """Where a number is wanted, PyYAML's C reader gets it, and takes it for a stream."""
        raise yaml.YAMLError("it is text")


jsonargparse.typing.register_type(Text, serializer=Text)


class ValueLoader(yaml_text.Loader):
    yaml_implicit_resolvers: ClassVar = yaml_text.Loader.yaml_implicit_resolvers | {
        "!python": re.compile(r"(None|-?inf|nan)$")
    }

    def is_kept(self, node: Any, place: tuple[str, ...]) -> bool:
        if not super().is_kept(node, place):  # such as "Answer:", which is then left as it is
            raise yaml.YAMLError("it is text")
        return True

    def construct_document(self, node: Any) -> Any:
        value = super().construct_document(node)
        if isinstance(value, str):  # alone, it is text for good only if it was quoted
            return Text(value) if node.style else as_plain(value)
        return value

    def construct_text(self, node: Any) -> str:
        text = super().construct_text(node)
        return text if yaml_text.is_word(text) else Text(text)


ValueLoader.add_constructor(yaml_text.TEXT_TAG, ValueLoader.construct_text)
ValueLoader.add_constructor("!python", lambda _, node: yaml_text.PYTHON_WORDS[node.value])


def parse_value(text: str) -> Any:
    return yaml_text.parse_yaml(text, ValueLoader)


def as_plain(value: Any) -> Any:
    """With each ``Text`` a ``str`` again."""
    if isinstance(value, Text):
        return "".join(value)
    if type(value) is dict:
        return {as_plain(key): as_plain(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(as_plain(item) for item in value)
    return value


def make_part(cls: Any, *args: Any, **kwargs: Any) -> Any:
    trust.require_fit_to_call(cls, class_path(cls))
    return cls(*args, **secrets.with_secrets(as_plain(kwargs)))
