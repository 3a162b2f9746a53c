"""From what the user asks to search and to pin, to the search space."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ppo_lightning.errors import SettingError
from ppo_lightning.reports.identity import HOUSEKEEPING, MEASURING, PER_RUN
from ppo_lightning.storage.secrets import without_secrets
from ppo_lightning.tuning.ranges import Range, read_range
from ppo_lightning.tuning.settings import full_name, is_under, unknown

#: All trials share their length and the way that they are measured.
NOT_SEARCHED = [*HOUSEKEEPING, *MEASURING, *PER_RUN, "data.total_steps"]
#: The data's settings that say how it is collected. Any other may change what a return means.
COLLECTING = """
    data.num_envs data.rollout_steps data.drop data.use_masks data.opponents
    data.responses_per_prompt data.drop_equal_groups data.max_refills
""".split()  # noqa: SIM905
#: Returns are measured against these.
YARDSTICK = ["data.opponents.fixed"]


@dataclass(frozen=True)
class Request:
    ranges: dict[str, Range]
    fixed: list[str]
    uses_builtin: bool

    @property
    def record(self) -> dict[str, Any]:
        ranges = {name: str(each) for name, each in self.ranges.items()}
        return {"--search": ranges, "--fix": self.fixed, "--no_builtin": not self.uses_builtin}

    def space(self, builtin: Mapping[str, Range]) -> dict[str, Range]:
        """A component whose class is searched keeps none of its built-in ranges."""
        taken = [*self.fixed, *self.ranges]
        left = {name: each for name, each in builtin.items() if not is_under(name, taken)}
        space = (left if self.uses_builtin else {}) | self.ranges
        if not space:
            raise SettingError(
                "no setting is left to search; give a range, as in --search "
                "model.learning_rate=log:1e-4..1e-2"
            )
        return space

    def extremes(self) -> Iterator[dict[str, Any]]:
        """Each end and each choice of the user's, with what is searched above or below it."""
        for name, own in self.ranges.items():
            related = {
                other: each.extremes[0]
                for other, each in self.ranges.items()
                if is_under(other, [name]) or is_under(name, [other])
            }
            yield from (related | {name: value} for value in own.extremes)


def read_request(
    searched: Sequence[tuple[str, Any]],
    fixed: Sequence[str],
    uses_builtin: bool,
    start: Mapping[str, Any],
    has_own_metric: bool,
) -> Request:
    ranges: dict[str, Range] = {}
    for typed, written in searched:
        name = full_name(typed, start)
        if name in ranges:
            raise SettingError(f"{name} was given two ranges; keep one")
        ranges[name] = read_range(name, written, isinstance(start.get(name), float))
        _require_no_secret(name, ranges[name])
        _require_fair(name, has_own_metric)
    pinned = sorted({full_name(typed, start) for typed in fixed})
    for name in pinned:
        if not any(is_under(known, [name]) for known in start):
            raise unknown(name, start)
    for name in ranges:
        if is_under(name, pinned) or any(is_under(each, [name]) for each in pinned):
            raise SettingError(f"{name} is both searched and pinned by --fix; drop one")
    return Request(ranges, pinned, uses_builtin)


def _require_no_secret(name: str, own: Range) -> None:
    setting: Any = own.extremes
    for key in reversed(name.split(".")):
        setting = {key: setting}
    if without_secrets(setting) != setting:
        raise SettingError(
            f"the range of {name} holds a secret, and ranges are stored and shown; write it as "
            '"${env:NAME}"'
        )


def _require_fair(name: str, has_own_metric: bool) -> None:
    if is_under(name, NOT_SEARCHED):
        raise SettingError(
            f"{name} cannot be searched: all trials share their task, their length and how they "
            "are run and measured. Set it with its flag, or compare its values with study"
        )
    holds_yardstick = is_under(name, YARDSTICK) or is_under(YARDSTICK[0], [name])
    changes_task = is_under(name, ["data"]) and (holds_yardstick or not is_under(name, COLLECTING))
    if changes_task and not has_own_metric:
        raise SettingError(
            f"{name} may change the task or its reward, and the search would then pick the "
            "easiest. Name a logged figure that it cannot inflate, as in --metric=info/success; "
            "or --metric=episode/return, if the return is one"
        )
