"""The logged quantity by which a report ranks runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from ppo_lightning.errors import SettingError
from ppo_lightning.reports.runs import RETURN, Run, latest


@dataclass(frozen=True)
class Metric:
    key: str = RETURN
    lower_is_better: bool = False

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    @property
    def name(self) -> str:
        name = "return" if self.key == RETURN else self.key
        return f"{name} (lower is better)" if self.lower_is_better else name

    def last(self, run: Run) -> float | None:
        return latest(run.metrics, self.key)

    def finals(self, runs: Sequence[Run]) -> list[float]:
        """The last value of each run that counts."""
        return [value for run in runs if run.ended and (value := self.last(run)) is not None]

    def require_in(self, runs: Sequence[Run]) -> None:
        logged = {
            key for run in runs for key in run.metrics if latest(run.metrics, key) is not None
        }
        if self.key not in logged:
            nearest = get_close_matches(self.key, logged, 5, 0)
            hint = f"; the nearest are {', '.join(nearest)}" if nearest else ""
            raise SettingError(f"no run has logged '{self.key}'{hint}")


BY_RETURN = Metric()
IN_SELF_PLAY = Metric("versus/fixed/return")


def usual_metric(runs: Sequence[Run]) -> Metric:
    """In self-play the return shows no progress, and the result against fixed opponents does."""
    logged = [IN_SELF_PLAY.last(run) for run in runs if run.final_return is not None]
    return IN_SELF_PLAY if logged and None not in logged else BY_RETURN
