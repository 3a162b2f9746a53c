"""The logged quantity by which a report ranks runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from ppo_lightning.errors import SettingError
from ppo_lightning.reports.measure import EVALUATED, RETURN, VERSUS
from ppo_lightning.reports.runs import Run, latest


@dataclass(frozen=True)
class Metric:
    key: str = RETURN
    lower_is_better: bool = False
    within_limits: bool = True  #: a run that ends beyond its limits ranks below those that do not

    @property
    def is_return(self) -> bool:
        """Whether an untrained policy's return is a floor for it."""
        return self.key in (RETURN, EVALUATED) and not self.lower_is_better

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    @property
    def name(self) -> str:
        name = "return" if self.key == RETURN else self.key
        return f"{name} (lower is better)" if self.lower_is_better else name

    def last(self, run: Run) -> float | None:
        return latest(run.metrics, self.key)

    def excess(self, run: Run) -> float:
        return run.excess if self.within_limits else 0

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
            raise SettingError(f"no run has logged '{self.key}', so choose another --metric{hint}")


BY_RETURN = Metric()


def usual_metric(runs: Sequence[Run]) -> Metric:
    """The runs' own measure. If their keys differ, the first that all of them have logged."""
    begun = [run for run in runs if run.final_return is not None or run.final_score is not None]
    keys = {run.measure.key for run in begun}
    if len(keys) == 1 and any(run.final_score is not None for run in begun):
        return Metric(keys.pop())
    for key in (EVALUATED, VERSUS):
        if begun and all(latest(run.metrics, key) is not None for run in begun):
            return Metric(key)
    return BY_RETURN
