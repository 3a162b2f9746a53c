"""What a check gives back."""

import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

from ppo_lightning.reports.summary import number

#: The chance of an error that each statistical test allows itself.
ALPHA = 1e-3
#: Fewer steps than this are not judged by statistics.
FEWEST_STEPS = 2_000


class Finding(NamedTuple):
    """A fault. ``message`` gives the evidence, and what to try."""

    code: str
    message: str


@dataclass
class Diagnosis:
    """What ``check`` found. It prints as the command does."""

    findings: list[Finding] = field(default_factory=list)
    #: What could not be judged, and what is worth knowing but is no fault.
    notes: list[str] = field(default_factory=list)
    #: How many the random policy took and finished. In a game, each agent's count.
    steps: int = 0
    episodes: int = 0
    #: Of raw returns, as a run logs them. None if no episode ended.
    mean_return: float | None = None
    std_return: float | None = None
    mean_length: float | None = None
    steps_per_second: float | None = None
    fit_command: str | None = None

    def add(self, result: Finding | str | None) -> None:
        """A test's finding or note. Of each code, the first finding is kept."""
        if isinstance(result, Finding):
            if all(found.code != result.code for found in self.findings):
                self.findings.append(result)
        elif result is not None and result not in self.notes:
            self.notes.append(result)

    def __str__(self) -> str:
        told = [f"{code}: {message}" for code, message in self.findings] or ["No findings."]
        told += [f"note: {note}" for note in self.notes]
        wrapper = textwrap.TextWrapper(
            100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return "\n\n".join([*map(wrapper.fill, told), self._figures()]).strip()

    def _figures(self) -> str:
        if not self.steps:
            return ""
        lines = [f"A random policy took {self.steps:,} steps."]
        if self.episodes:
            mean, deviation = number(self.mean_return), number(self.std_return)
            lines.append(f"  return: {mean} (deviation {deviation}; episodes {self.episodes:,})")
            lines.append(f"  length: {self.mean_length:,.1f} steps")
        lines.append(f"  rate:   {self.steps_per_second:,.1f} steps a second")
        lines.append(f"  train:  {self.fit_command}")
        return "\n".join(lines)
