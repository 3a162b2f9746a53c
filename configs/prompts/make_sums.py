"""Writes sums.csv and sums_held_out.csv beside itself: every sum of two numbers from 1 to 29."""

import csv
import random
from itertools import combinations_with_replacement
from pathlib import Path

LARGEST, HELD_OUT = 29, 0.25


def write(path: Path, pairs: list[tuple[int, int]]) -> None:
    """Both orders of a pair go in one file, so that no held-out sum is trained on in reverse."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["prompt", "answer"])
        for a, b in sorted({*pairs, *(pair[::-1] for pair in pairs)}):
            writer.writerow([f"What is {a} + {b}?", a + b])


def main(folder: Path) -> None:
    pairs = list(combinations_with_replacement(range(1, LARGEST + 1), 2))
    random.Random(0).shuffle(pairs)
    count = round(HELD_OUT * len(pairs))
    write(folder / "sums_held_out.csv", pairs[:count])
    write(folder / "sums.csv", pairs[count:])


if __name__ == "__main__":
    main(Path(__file__).parent)
