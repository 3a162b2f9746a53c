"""Writing and reading CSV files that hold users' names."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ppo_lightning.errors import SettingError
from ppo_lightning.storage.files import write_atomically

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.startswith(FORMULA_STARTS) else name


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    def write(partial: Path) -> None:
        with partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows)

    write_atomically(path, write)


def read_table(path: Path, needed: str) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of a table of numbers. An empty cell is "", and no file is empty."""
    if not (path.is_file() and path.stat().st_size):
        return [], []
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise SettingError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    reader, rows = csv.reader(io.StringIO(text)), []
    unended_line = 0 if text.endswith("\n") else text.count("\n") + 1
    try:
        header = [from_text(name.strip()) for name in next(reader, [])]
        if needed not in header:
            raise ValueError(f"no {needed} column; its cells must be separated by commas")
        for cells in filter(any, reader):
            row = [cell.strip() for cell in cells]
            if reader.line_num == unended_line and (len(row) < len(header) or _text_in(row)):
                break  # a kill can leave half a row
            if words := _text_in(row):
                raise ValueError(f"{words[0]!r} is not a number; correct or delete that line")
            if any(row[len(header) :]):
                raise ValueError("more cells than columns; write numbers with a decimal point")
            rows.append((row + [""] * len(header))[: len(header)])
    except (ValueError, csv.Error) as error:
        raise SettingError(f"{path}, line {reader.line_num}: {error}") from error
    return header, rows


def _text_in(row: list[str]) -> list[str]:
    for cell in filter(None, row):
        try:
            float(cell)
        except ValueError:
            return [cell]
    return []
