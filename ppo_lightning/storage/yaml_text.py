"""YAML 1.2 as people really type it, and a writer whose text reads back as the same values."""

import math
import re
from collections.abc import Hashable
from copy import deepcopy
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar

import yaml
from ruamel.yaml import YAML, composer, error, nodes, reader
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

MAX_DEPTH = 32
MAX_VALUES = 100_000
SCIENTIFIC = re.compile(r"^[-+]?(\d[\d_]*(\.\d*)?|\.\d+)[eE][-+]?\d+$")
#: How a sweep writes values that YAML spells otherwise.
PYTHON_WORDS = {"None": None, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}
TEXT_TAG = "tag:yaml.org,2002:str"
_WORD = re.compile(r"[A-Za-z_]([A-Za-z0-9_./:=-]*[A-Za-z0-9_])?")
_KEYWORDS = {"true", "false", "yes", "no", "on", "off", "null", "none", "inf", "nan"}
#: Names and paths, however much they look like numbers.
_AS_TYPED = {("variant",), ("run_dir",), ("ckpt_path",), ("init_from",)}
#: Settings that are handed on with no types, which would say whether "off" is a word or a switch.
_UNTYPED = re.compile(r"(kwargs|\bwrappers)\b")


class AmbiguousValue(yaml.YAMLError):
    """Well-formed YAML, which may not mean what its writer meant."""

    def __init__(self, node: Any, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")
        self.problem = problem


def is_word(text: str) -> bool:
    """Whether every reader takes it for this text, without quotes."""
    return bool(_WORD.fullmatch(text)) and text.lower() not in _KEYWORDS


class Loader(SafeConstructor):
    """A key with no value is as if it were not there, and a variant's name is text as typed."""

    #: Tried on unquoted values, ahead of YAML's own rules.
    yaml_implicit_resolvers: ClassVar = {
        "!number": SCIENTIFIC,  # 2.5e6 may be a count
        "!switch": re.compile(r"(yes|no|on|off)$", re.IGNORECASE),
        TEXT_TAG: re.compile(r"\d{4}-\d\d?-\d|=$"),
    }

    def construct_document(self, node: Any) -> Any:
        self.values = 0
        self.tidy(node, ())
        return super().construct_document(node)

    def tidy(self, node: Any, place: tuple[str, ...]) -> None:
        self.values += 1  # as aliases expand them
        if len(place) > MAX_DEPTH or self.values > MAX_VALUES:
            raise _too_large()
        if isinstance(node, nodes.MappingNode):
            self.tidy_mapping(node, place)
        elif isinstance(node, nodes.SequenceNode):
            _require_whole_numbers(node.value)
            node.value = [item for item in node.value if self.is_kept(item, (*place, ""))]
        elif place in _AS_TYPED and not node.tag.endswith("null"):
            node.tag = TEXT_TAG
        elif node.tag == "!switch" and _UNTYPED.search(".".join(place)):
            meant = str(self.construct_yaml_bool(node)).lower()
            raise AmbiguousValue(
                node,
                f"{node.value} may be a switch or a word; write {meant}, or "
                f'"{node.value}" in quotes',
            )

    def tidy_mapping(self, node: Any, place: tuple[str, ...]) -> None:
        names_variants = place == ("variants",)
        kept, seen = [], set()
        for key, value in node.value:
            if not isinstance(key, nodes.ScalarNode):
                raise AmbiguousValue(key, "a list or a map stands for a key; put text in quotes")
            is_merge = str(key.tag).endswith("merge")
            if key.tag == "!switch" or (names_variants and not is_merge):
                key.tag = TEXT_TAG
            name: Hashable = key if is_merge else self.construct_object(key)
            if name in seen:
                raise AmbiguousValue(key, f"'{key.value}' is given twice; delete one")
            seen.add(name)
            if node.flow_style and _is_empty(value) and not names_variants:
                raise AmbiguousValue(
                    key,
                    f"'{key.value}' has no value; write {{name: value}} with a space "
                    "after the colon, numbers with no commas, and text in quotes",
                )
            if self.is_kept(value, (*place, key.value)) or names_variants:
                kept.append((key, value))
        node.value = kept

    def is_kept(self, node: Any, place: tuple[str, ...]) -> bool:
        """Not if it is empty, or if all that it held was."""
        had_content = bool(node.value)
        self.tidy(node, place)
        return bool(node.value) if had_content else not _is_empty(node)

    def construct_text(self, node: Any) -> str:
        # JSON, which is YAML too, writes an emoji as two halves.
        halves = self.construct_scalar(node).encode("utf-16", "surrogatepass")
        return str(halves.decode("utf-16", "surrogatepass"))

    def construct_number(self, node: Any) -> int | float:
        number = float(node.value.replace("_", ""))
        return int(number) if number.is_integer() and abs(number) < 2**53 else number


Loader.add_constructor("!number", Loader.construct_number)
Loader.add_constructor("!switch", Loader.construct_yaml_bool)
Loader.add_constructor(TEXT_TAG, Loader.construct_text)


class Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is nodes.ScalarNode and implicit[0]:
            for tag, pattern in self.loadumper.Constructor.yaml_implicit_resolvers.items():
                if pattern.match(value):
                    return Tag(suffix=tag)
        return super().resolve(kind, value, implicit)


class Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar(TEXT_TAG, "".join(text), None if is_word(text) else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


Dumper.add_representer(str, Dumper.represent_text)
Dumper.add_multi_representer(str, Dumper.represent_text)


def parse_yaml(source: str | bytes, loader: type[Loader] = Loader) -> Any:
    """Raises ``yaml.YAMLError``, which quotes no line, since a line may hold a secret."""
    if isinstance(source, bytes) and source.isascii():
        source = source.decode()  # a resume reads one text from its checkpoint and from a file
    return deepcopy(_parsed(source, loader))  # type: ignore[arg-type]  # a class is hashable


# The reader is pure Python, and a fit reads its config five times and each value dozens of times.
@lru_cache(maxsize=256, typed=True)
def _parsed(source: str | bytes, loader: type[Loader]) -> Any:
    parser = YAML(typ="safe", pure=True)
    parser.Constructor, parser.Resolver, parser.max_depth = loader, Resolver, MAX_DEPTH + 1
    try:
        return parser.load(source)
    except reader.ReaderError as problem:
        raise yaml.YAMLError(
            f"it is not UTF-8 text (at byte {problem.position}); save it as UTF-8"
        ) from None
    except composer.MaxDepthExceededError:
        raise _too_large() from None
    except error.MarkedYAMLError as problem:
        told = [(problem.context, problem.context_mark), (problem.problem, problem.problem_mark)]
        clauses = (words + _at(mark) for words, mark in told if words)
        raise yaml.YAMLError(", ".join(clauses)) from None
    except (ValueError, LookupError, AttributeError, TypeError, AssertionError):
        # ruamel.yaml lets these through from a value such as 0x_ or !!bool maybe.
        raise yaml.YAMLError("a value is not of the kind that it looks like; quote it") from None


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


def _is_empty(node: Any) -> bool:
    return node.value == "" and node.tag.endswith("null")


def _require_whole_numbers(items: list[Any]) -> None:
    for before, item in pairwise(items):
        touches = item.start_mark.index == before.end_mark.index + 1
        is_number = before.tag.endswith("int") and item.tag.endswith(("int", "float"))
        if touches and is_number and re.match(r"0\d", item.value):
            raise AmbiguousValue(
                item,
                f"{before.value},{item.value} may be one number or two; write a "
                "number with no comma, and put a space between two",
            )


def _too_large() -> yaml.YAMLError:
    return yaml.YAMLError(
        f"it nests over {MAX_DEPTH} levels or holds over {MAX_VALUES:,} values; keep data in a "
        "file of its own"
    )


def _at(mark: Any) -> str:
    return f" (line {mark.line + 1}, column {mark.column + 1})" if mark else ""
