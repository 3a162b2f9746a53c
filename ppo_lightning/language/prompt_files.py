"""The rows of a text, JSON Lines or CSV file of prompts, each with the number of its line."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ppo_lightning.errors import SettingError

MAX_BYTES = 500_000_000
#: What a spreadsheet calls a last row that sums up the others.
TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|average):?", re.IGNORECASE)
#: A row or a conversation that was written out as text.
STRUCTURE = re.compile(r"""\[?\s*\{\s*["'](role|content|prompt|messages)["']\s*:""")
Rows = Iterator[tuple[int, Any]]


def read_rows(path: Path) -> Rows:
    readers = {".txt": _text_rows, ".jsonl": _json_rows, ".csv": _csv_rows}
    if path.suffix.lower() not in readers:
        raise SettingError(f"{path} must end in one of {', '.join(readers)}")
    return readers[path.suffix.lower()](io.StringIO(_read(path)), path)


def repeated(names: Iterable[Any]) -> list[Any]:
    return [name for name, count in Counter(names).items() if count > 1]


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SettingError(
                f"{path} is larger than the {MAX_BYTES:,} bytes that prompts may be; give a part "
                "of it"
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingError(
            f"cannot read {path} ({error.strerror}); give a readable copy"
        ) from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SettingError(f"{path}, line {line}: a NUL byte is not text; save it as UTF-8")
    return text


def _filled(lines: io.StringIO) -> Rows:
    # Files that were joined have a byte order mark where each began.
    stripped = (line.removeprefix("\ufeff").strip() for line in lines)
    return ((number, line) for number, line in enumerate(stripped, 1) if line)


def _text_rows(lines: io.StringIO, path: Path) -> Rows:
    for number, line in _filled(lines):
        _require_text(line, f"{path}, line {number}")
        yield number, line


def _require_text(prompt: str, place: str) -> None:
    if STRUCTURE.match(prompt):
        raise SettingError(
            f"{place}: the model would read {prompt[:30]!r} as it stands, brackets and all. Put "
            "conversations, and prompts that really begin so, in a .jsonl file"
        )


def _json_rows(lines: io.StringIO, path: Path) -> Rows:
    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        row = dict(pairs)
        if len(row) < len(pairs):
            twice = repeated(key for key, _ in pairs)[0]
            raise SettingError(f"{path}, line {number}: '{twice}' is given twice; keep one")
        return row

    decoder = json.JSONDecoder(object_pairs_hook=as_dict)
    for number, line in _filled(lines):
        try:
            yield number, decoder.decode(line)
        except SettingError:
            raise
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it nests too deeply, or holds too long a number")
            raise SettingError(
                f"{path}, line {number}: not JSON ({reason}); write one object on each line"
            ) from error


def _csv_rows(lines: io.StringIO, path: Path) -> Rows:
    first = next((text for text in lines if text.strip()), "")
    lines.seek(0)
    # Spreadsheets save with any of these. The header tells which, since it holds no prose.
    separator = max(",;\t", key=first.count)
    records = list(_records(lines, separator, path))
    if not records:
        return
    (line, names), *body = records
    header = _header(names, f"{path}, line {line}")
    for line, cells in body:
        place = f"{path}, line {line}"
        if cells == names:  # two files were joined
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise SettingError(
                f"{place}: {len(cells)} cells under {len(header)} columns; give each column a "
                f"cell, and put one that holds {separator!r} in double quotes"
            )
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        _require_text(row["prompt"], place)
        if line == body[-1][0] and TOTAL.fullmatch(row["prompt"]):
            raise SettingError(
                f"{place}: '{row['prompt']}' looks like a spreadsheet's summary; delete the row, "
                "or move it up if it is a prompt"
            )
        yield line, row


def _records(lines: io.StringIO, separator: str, path: Path) -> Rows:
    reader, line = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True), 1
    usual_limit = csv.field_size_limit(MAX_BYTES)  # a prompt may hold a whole document
    try:
        for cells in reader:
            cells = [cell.removeprefix("\ufeff").strip() for cell in cells]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise SettingError(
            f"{path}, line {line}: {error}; close each quoted cell, and double any quote in it"
        ) from error
    finally:
        csv.field_size_limit(usual_limit)


def _header(names: list[str], place: str) -> list[str]:
    header = ["prompt" if name.lower() == "prompt" else name for name in names]
    if "prompt" not in header:
        raise SettingError(
            f"{place}: the header needs a 'prompt' column, and has {header[:10]}; rename one, or "
            "delete any lines above the header"
        )
    if twice := repeated(filter(None, header)):
        raise SettingError(f"{place}: two columns are named '{twice[0]}'; rename or delete one")
    return header
