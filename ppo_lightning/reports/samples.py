"""Reading a language model's sample responses from a run's folder."""

import json
from pathlib import Path
from typing import NamedTuple

from ppo_lightning.errors import warn


class Sample(NamedTuple):
    env_steps: int
    prompt: str
    response: str
    reward: float | None  #: None if it was declined
    length: int | None  #: None in the first release's runs
    cut: bool


def read_samples(path: Path) -> list[Sample]:
    """Those of the first rollout and of the last that was kept; none if there is no file."""
    try:
        lines = read_lines(path) if path.is_file() else []
    except OSError as error:
        warn(f"The report has no sample responses, since {path} cannot be read ({error.strerror}).")
        return []
    samples = [sample for _, sample in lines if sample is not None]
    if damaged := len(lines) - len(samples):
        warn(f"{path} is damaged, and the report leaves out {damaged} of its lines.")
    ends = {each.env_steps for each in samples[:1] + samples[-1:]}
    return [each for each in samples if each.env_steps in ends]


def read_lines(path: Path) -> list[tuple[bytes, Sample | None]]:
    """Each line with its sample, or with None if it is damaged. A kill's half line is left out."""
    lines = [(line, _sample(line)) for line in path.read_bytes().splitlines(True) if line.strip()]
    return [(line.strip(), each) for line, each in lines if each or line.endswith(b"\n")]


def _sample(line: bytes) -> Sample | None:
    try:
        row = json.loads(line)  # of bytes, so it passes over a byte order mark
        return Sample(
            int(row["env_steps"]),
            str(row["prompt"]),
            str(row["response"]),
            None if row["reward"] is None else float(row["reward"]),
            row.get("length"),
            not row.get("finished", True),
        )
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
