"""Reading a language model's sample responses from a run's folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ppo_lightning.errors import first_line, warn


class Sample(NamedTuple):
    env_steps: int
    prompt: str
    response: str
    reward: float | None  #: None if it was declined
    length: int | None  #: None in the first release's runs
    cut: bool


def read_samples(path: Path) -> list[Sample]:
    """Those of the first rollout and of the last that was kept; none if there is no file."""
    if not path.is_file():
        return []
    try:
        *lines, last = path.read_text(encoding="utf-8-sig").split("\n")
        if last.rstrip().endswith("}"):  # otherwise a kill has left half a line
            lines.append(last)
        samples = [_sample(json.loads(line)) for line in lines if line.strip()]
    except (OSError, ValueError, LookupError, TypeError) as error:
        warn(f"The report has no sample responses, since {path} is damaged ({first_line(error)}).")
        return []
    ends = {each.env_steps for each in samples[:1] + samples[-1:]}
    return [each for each in samples if each.env_steps in ends]


def _sample(row: dict[str, Any]) -> Sample:
    return Sample(
        int(row["env_steps"]),
        str(row["prompt"]),
        str(row["response"]),
        None if row["reward"] is None else float(row["reward"]),
        row.get("length"),
        not row.get("finished", True),
    )
