"""Whether a run learned, as its record says."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """What ``fit``'s last lines and the report say. ``run.json`` holds it.

    Attributes:
        outcome: ``learned``, ``beyond_limit``, ``no_better``, ``worse`` or ``unknown``.
        finding: That outcome in words, with its evidence.
        advice: What to do about it.
        command: One that the advice leads up to.
    """

    outcome: str
    finding: str
    advice: str = ""
    command: str = ""
