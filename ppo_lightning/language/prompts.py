"""Reading prompts from a text, JSON Lines or CSV file, or from a list or a table."""

import csv
import io
import json
import os
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ppo_lightning.errors import SettingError
from ppo_lightning.storage.config_files import SHIPPED

MAX_BYTES = 500_000_000
Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Prompt:
    content: str | Messages  #: plain text, or a conversation of ``role`` and ``content``
    columns: dict[str, Any] = field(default_factory=dict)  #: the rest of its row, such as an answer
    place: str = "the prompt"  #: its file and line, for messages

    @property
    def text(self) -> str:
        """The text, or what was said last in the conversation."""
        return self.content if isinstance(self.content, str) else self.content[-1]["content"]

    @property
    def messages(self) -> Messages:
        if isinstance(self.content, str):
            return [{"role": "user", "content": self.content}]
        return self.content

    def with_text(self, text: str) -> "Prompt":
        if isinstance(self.content, str):
            return replace(self, content=text)
        return replace(self, content=[*self.content[:-1], self.content[-1] | {"content": text}])


def load_prompts(source: Any, name: str = "prompts") -> list[Prompt]:
    """From a file's path, a list, or a ``datasets`` or pandas table. Messages call it ``name``."""
    if isinstance(source, str | os.PathLike):
        return read_prompts(str(source))
    if hasattr(source, "iloc") and hasattr(source, "columns"):  # it iterates over columns' names
        source = source.to_dict("records")
    if isinstance(source, Mapping):
        raise SettingError(
            f"{name} has the parts {list(source)[:10]}; give one split, or a list of rows"
        )
    if not (isinstance(source, Sized) and hasattr(source, "__getitem__")):
        raise SettingError(
            f"{name} is a {type(source).__name__}; give a file's path, a list or a table"
        )
    rows: Any = source
    prompts = [as_prompt(row, f"{name}[{number}]") for number, row in enumerate(rows)]
    if not prompts:
        raise SettingError(f"{name} holds no prompt")
    return prompts


def read_prompts(name: str) -> list[Prompt]:
    """Blank lines are skipped. ``name`` is a path, or one under the shipped configs."""
    found = [path for path in (Path(name).expanduser(), SHIPPED / name) if path.is_file()]
    if not found:
        raise SettingError(f"there is no file of prompts at {name}")
    path = found[0]
    readers = {".txt": _text_rows, ".jsonl": _json_rows, ".csv": _csv_rows}
    if path.suffix.lower() not in readers:
        raise SettingError(f"{path} must end in one of {', '.join(readers)}")
    rows = readers[path.suffix.lower()](io.StringIO(_read(path)), path)
    prompts = [as_prompt(row, f"{path}, line {line}") for line, row in rows]
    if not prompts:
        raise SettingError(f"{path} holds no prompt; one is expected from line 1 on")
    return prompts


def as_prompt(row: Any, place: str = "the prompt") -> Prompt:
    """From text, a conversation, or a row that has one under ``prompt`` or ``messages``."""
    columns = dict(row) if isinstance(row, Mapping) else {"prompt": row}
    key = next((key for key in ("prompt", "messages") if key in columns), None)
    if key is None:
        raise SettingError(f"{place} has no 'prompt'; it has {list(columns)[:10]}")
    content = columns.pop(key)
    if not (isinstance(content, str) or _is_conversation(content)):
        raise SettingError(
            f"{place}: a prompt is text, or a list of messages that each have 'role' and 'content'"
        )
    prompt = Prompt(content, columns, place)
    if not prompt.text.strip():
        raise SettingError(f"{place}: the prompt is empty")
    return prompt


def _is_conversation(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(
            isinstance(message, dict) and isinstance(message.get(key), str)
            for message in content
            for key in ("role", "content")
        )
    )


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SettingError(f"{path} is larger than the {MAX_BYTES:,} bytes that prompts may be")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SettingError(f"{path}, line {line}: a NUL byte is not text; save it as UTF-8")
    return text


def _text_rows(lines: io.StringIO, path: Path) -> Iterator[tuple[int, Any]]:
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _json_rows(lines: io.StringIO, path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in _text_rows(lines, path):
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it nests too deeply, or holds too long a number")
            raise SettingError(
                f"{path}, line {number}: not JSON ({reason}); write one object on each line"
            ) from error


def _csv_rows(lines: io.StringIO, path: Path) -> Iterator[tuple[int, Any]]:
    first = next((text for text in lines if text.strip()), "")
    lines.seek(0)
    # Spreadsheets save with any of these. The header tells which, since it holds no prose.
    separator = max(",;\t", key=first.count)
    reader, line = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True), 1
    header: list[str] = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and not header:
                header = ["prompt" if cell.lower() == "prompt" else cell for cell in cells]
                if header.count("prompt") != 1:
                    raise csv.Error(f"the header needs one 'prompt' column, and has {header[:10]}")
            elif any(cells):
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise csv.Error(
                        f"{len(cells)} cells under {len(header)} columns; put a cell that holds "
                        f"{separator!r} in double quotes"
                    )
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = reader.line_num + 1
    except csv.Error as error:
        raise SettingError(f"{path}, line {line}: {error}") from error
