"""YAML as people really write it, and a writer whose text reads back as the same values."""

import math
import re
from typing import Any

import yaml

MAX_DEPTH = 32
MAX_VALUES = 100_000
SCIENTIFIC = re.compile(r"^[-+]?(\d[\d_]*(\.\d*)?|\.\d+)[eE][-+]?\d+$")
#: Numbers that YAML 1.1 takes for text, such as -.5 and 08.
LOOSE_NUMBER = re.compile(r"^[-+]?(\.[0-9]+|0[0-7]*[89][0-9]*)$")
#: How a sweep writes values that YAML spells otherwise.
PYTHON_WORDS = {"None": None, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}
TEXT_TAG = "tag:yaml.org,2002:str"
_WORD = re.compile(r"[A-Za-z_]([A-Za-z0-9_./:=-]*[A-Za-z0-9_])?")
_KEYWORDS = {"true", "false", "yes", "no", "on", "off", "null", "none", "inf", "nan"}


def is_word(text: str) -> bool:
    """Whether every reader takes it for this text, without quotes."""
    return bool(_WORD.fullmatch(text)) and text.lower() not in _KEYWORDS


class Loader(yaml.SafeLoader):
    """Reads 1e-4 and 1e6 as numbers and names as typed, and refuses a key that is given twice."""

    def construct_document(self, node: yaml.Node) -> Any:
        for key, value in _pairs(node):
            if key.value == "variant" and not value.tag.endswith("null"):
                _keep_as_typed(value)
            for name, _ in _pairs(value) if key.value == "variants" else ():
                _keep_as_typed(name)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in _pairs(node):
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith("merge"):
                if (meant := self.construct_object(key)) in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(meant)
        return super().construct_mapping(node, deep)

    def construct_text(self, node: Any) -> str:
        # JSON, which is YAML too, writes an emoji as two halves.
        halves = self.construct_scalar(node).encode("utf-16", "surrogatepass")
        return halves.decode("utf-16", "surrogatepass")

    def construct_number(self, node: Any) -> int | float:
        number = float(node.value.replace("_", ""))
        return int(number) if number.is_integer() and abs(number) < 2**53 else number


# Ahead of YAML's own float rule, which would take 2.5e+6 for a float and so refuse it as a count.
Loader.yaml_implicit_resolvers = {
    first: [
        ("!number", SCIENTIFIC),
        *(rule for rule in rules if not rule[0].endswith(("timestamp", "value"))),
        ("!number", LOOSE_NUMBER),
    ]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
Loader.add_constructor("!number", Loader.construct_number)
Loader.add_constructor(TEXT_TAG, Loader.construct_text)


class Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar(TEXT_TAG, "".join(text), None if is_word(text) else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


Dumper.add_representer(str, Dumper.represent_text)
Dumper.add_multi_representer(str, Dumper.represent_text)


def parse_yaml(source: str | bytes, loader: type[Loader] = Loader) -> Any:
    _require_small(source)
    try:
        return yaml.load(source, loader)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        # PyYAML lets these through from a value such as 0x_ or !!bool maybe.
        raise yaml.YAMLError(f"a value is not of the kind that it looks like ({error})") from error


def dump_yaml(value: Any, one_line: bool = False) -> str:
    text = yaml.dump(
        value,
        Dumper=Dumper,
        default_flow_style=one_line,
        sort_keys=False,
        allow_unicode=True,
        width=math.inf,
    )
    return text.removesuffix("...\n").rstrip("\n") if one_line else text


def _pairs(node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    return node.value if isinstance(node, yaml.MappingNode) else []


def _keep_as_typed(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith("merge"):
        node.tag = TEXT_TAG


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
