"""What a vector environment leaves unsaid or gets wrong, and only its steps can show."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from ppo_lightning.errors import warn
from ppo_lightning.spaces.tensors import Tensors

#: Takes the description of a flaw, with its remedy.
Report = Callable[[str], None]
#: So many endings on the next episode's first observation, with none elsewhere, are no chance.
ENDINGS_TO_BLAME = 8
#: An entry that never changes settles nothing, so looking stops here.
ENDINGS_TO_CHECK = 100


class ModeGuess:
    """The autoreset mode of an environment that declares none, held against its first ending."""

    def __init__(self, gives_tensors: bool, report: Report) -> None:
        # Simulators in tensors reset in the same step, and Gymnasium's default is the next.
        self.mode = AutoresetMode.SAME_STEP if gives_tensors else AutoresetMode.NEXT_STEP
        self.report, self.is_settled = report, False
        #: Whether every row was paid on its first step, and whether any ended there.
        self.first_step: tuple[bool, bool] | None = None
        self.ended: Tensor | None = None

    def follow(self, reward: Tensor, done: Tensor, has_final_observation: bool) -> None:
        pays = reward != 0
        if self.first_step is None:
            self.first_step = bool(pays.all()), bool(done.any())
        if self.ended is not None:
            self.is_settled = True
            if not self._fits(pays[self.ended], done[self.ended], *self.first_step):
                self.report(
                    "the vector environment does not say when it resets, and its steps do not "
                    'settle it; set its metadata["autoreset_mode"] to a '
                    "gymnasium.vector.AutoresetMode"
                )
        elif done.any():
            self.ended = done
            if has_final_observation:
                self.mode, self.is_settled = AutoresetMode.SAME_STEP, True

    def _fits(self, pays: Tensor, done: Tensor, first_pays: bool, first_ends: bool) -> bool:
        """By the step after the ending. One that only resets pays nothing, and ends nothing."""
        only_resets = first_pays and not (pays | done).any()
        if self.mode is AutoresetMode.NEXT_STEP:
            return only_resets
        never_resets = bool(done.all()) and not first_ends
        return not (only_resets or never_resets)


class FinalObservations:
    """In same-step mode, the final observation may be missing, or the reset's in its place."""

    def __init__(self, names: Sequence[str], gives_tensors: bool, report: Report) -> None:
        self.gives_tensors, self.report = gives_tensors, report
        self.endings, self.told_of_missing = 0, False
        #: For each entry that has never been seen to differ from the reset's, how often it jumped.
        self.suspect = dict.fromkeys(names, 0)

    def check(
        self, seen: Tensors, final: Tensors, latest: Tensors, truncated: Tensor, missing: Tensor
    ) -> None:
        """From a rollout's ``[B, T, ...]`` values, and the observation that follows them."""
        counts = [missing.sum(), truncated.sum()]
        for name in self.suspect:
            following = torch.cat([seen[name][:, 1:], latest[name][:, None]], 1)
            counts += [(truncated & _differ(final[name], x)).sum() for x in (following, seen[name])]
        absent, endings, *by_entry = torch.stack(counts).tolist()  # one read from the device
        if absent and not self.told_of_missing:
            self._tell_of_missing()
        for name, own, moved in zip(list(self.suspect), by_entry[::2], by_entry[1::2], strict=True):
            self.suspect[name] += moved
            if own:
                del self.suspect[name]
            elif self.suspect[name] >= ENDINGS_TO_BLAME:
                self.report(
                    f"each final '{name}' is the next episode's first, so the reset has written "
                    "over it. Return a new array from each step, or use the next-step mode"
                )
        self.endings += endings
        if self.endings >= ENDINGS_TO_CHECK:
            self.suspect = {}

    def _tell_of_missing(self) -> None:
        """Gymnasium's same-step mode promises one. Many simulators in tensors have none to give."""
        if self.gives_tensors:
            warn(
                'The simulator gives no final observation in info["final_obs"], so a time limit is '
                "bootstrapped from the observation one step earlier."
            )
        else:
            self.report(
                'the simulator met its time limit and gave no info["final_obs"], from which the '
                "value is bootstrapped. Give it; or, to make do with the observation one step "
                "earlier, add the wrapper ppo_lightning.rollouts.wrappers.LastSeenAsFinal"
            )
        self.told_of_missing = True


def _differ(these: Tensor, others: Tensor) -> Tensor:
    return (these != others).reshape(*these.shape[:2], -1).any(-1)


class InfoTypes:
    """A group in other processes has cut each ``info`` value to the type of the first row's."""

    def __init__(self, keys: Sequence[str], report: Report) -> None:
        self.report = report
        #: For each key, the types that one row has forced on others, and a value of each kind.
        self.forced: dict[str, set[np.dtype[Any]]] = {key: set() for key in keys}
        self.examples: dict[str, dict[bool, float]] = {key: {} for key in keys}

    def follow(self, info: Mapping[str, Any]) -> None:
        for key in self.forced.keys() & info.keys():
            values, examples = np.asarray(info[key]), self.examples[key]
            if values.dtype.kind in "biu" and np.sum(info.get(f"_{key}", 0)) > 1:
                self.forced[key].add(values.dtype)
            if values.dtype.kind in "iuf":
                for value in values[np.isfinite(values) & (values != 0) & (values != 1)][:8]:
                    examples[float(value).is_integer()] = value.item()
            for dtype in self.forced[key]:
                for value in examples.values():
                    if np.array(value).astype(dtype) != value:
                        self.report(
                            f"info['{key}'] has values such as {value:g}, and Gymnasium has cut "
                            f"some to {dtype}, the type of the first environment's. Always report "
                            "a float, or use backend=async"
                        )
        if "final_info" in info:
            self.follow(info["final_info"])
