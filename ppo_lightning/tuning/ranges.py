"""The values that one setting may take. A sampler knows each of them by a number, its position."""

import math
import re
from dataclasses import dataclass
from typing import Any

import yaml
from optuna import distributions

from ppo_lightning.errors import SettingError
from ppo_lightning.storage.yaml_text import dump_yaml, parse_yaml

NUMBER = r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
INTERVAL = re.compile(rf"(log:)? *({NUMBER}) *\.\. *({NUMBER})")
FORMS = "write 0.1..0.3, log:1e-4..1e-2, or choices such as [tanh, relu]"


@dataclass(frozen=True)
class Interval:
    """Whole numbers, if its ends are."""

    low: float
    high: float
    log: bool = False

    def __str__(self) -> str:
        return f"{'log:' if self.log else ''}{self.low}..{self.high}"

    @property
    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    @property
    def distribution(self) -> distributions.BaseDistribution:
        if isinstance(self.low, int):
            return distributions.IntDistribution(self.low, int(self.high), self.log)
        return distributions.FloatDistribution(self.low, self.high, self.log)

    def value(self, position: float) -> float:
        """With no more digits than could matter."""
        width = self.high - self.low
        digits = 2 - math.floor(math.log10(min(position, width) if self.log else width))
        rounded = position if isinstance(self.low, int) else round(position, digits)
        return min(max(rounded, self.low), self.high)

    def position(self, value: Any) -> float | None:
        fits = type(value) is int or (type(value) is float and isinstance(self.low, float))
        return value if fits and self.low <= value <= self.high else None


@dataclass(frozen=True)
class Choices:
    values: list[Any]  #: in order, if all are numbers

    def __str__(self) -> str:
        return dump_yaml(self.values, one_line=True)

    @property
    def extremes(self) -> list[Any]:
        return self.values

    @property
    def is_ordered(self) -> bool:
        return all(map(is_number, self.values))

    @property
    def distribution(self) -> distributions.BaseDistribution:
        if self.is_ordered:  # so that a good value speaks for its neighbours
            return distributions.IntDistribution(0, len(self.values) - 1)
        return distributions.CategoricalDistribution(range(len(self.values)))

    def value(self, position: float) -> Any:
        return self.values[int(position)]

    def position(self, value: Any) -> float | None:
        return self.values.index(value) if value in self.values else None


Range = Interval | Choices


def read_range(name: str, written: Any, is_float: bool = False) -> Range:
    """From text, or from a list. With ``is_float``, 0..1 is not just two whole numbers."""
    if isinstance(written, str):
        if found := INTERVAL.fullmatch(written.strip()):
            return _interval(name, found, is_float)
        try:
            written = parse_yaml(written)
        except yaml.YAMLError as error:
            raise SettingError(f"cannot read the range of {name}: {error}; {FORMS}") from error
    if not isinstance(written, list):
        raise SettingError(f"{name} was given no range to search; {FORMS}")
    values = [value for place, value in enumerate(written) if value not in written[:place]]
    if len(values) < 2:
        raise SettingError(f"{name} needs two choices or more; to pin it, use --fix {name}=VALUE")
    return Choices(sorted(values) if all(map(is_number, values)) else values)


def _interval(name: str, found: re.Match[str], is_float: bool) -> Interval:
    log, low, high = bool(found[1]), float(found[2]), float(found[3])
    if not -math.inf < low < high < math.inf:
        raise SettingError(f"the range {found[0]} of {name} must go from a number to a higher one")
    if log and low <= 0:
        raise SettingError(f"the log range {found[0]} of {name} must start above 0")
    has_point = "." in found[2] + found[3]
    if is_float or has_point or not (low.is_integer() and high.is_integer()):
        return Interval(low, high, log)
    return Interval(int(low), int(high), log)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def as_typed(value: Any) -> str:
    return f"{value:.10g}" if type(value) is float else dump_yaml(value, one_line=True)
