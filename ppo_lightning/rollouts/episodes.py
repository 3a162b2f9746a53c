"""Episode accounting: returns, lengths, sums of signals, and the latest ``info``."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad

from ppo_lightning.rollouts import infos
from ppo_lightning.runtime import processes
from ppo_lightning.spaces.reading import as_array
from ppo_lightning.spaces.tensors import Tensors, choose

Ended = TypeVar("Ended", bound=tuple[Any, ...])


class EpisodeTotals:
    """Follows each row's episode from one rollout into the next.

    Args:
        info_keys: The ``info`` entries that the batch keeps.
        signals: Those of them that are summed. The others keep their latest value.
    """

    def __init__(self, info_keys: Sequence[str] = (), signals: Sequence[str] = ()) -> None:
        self.latest_keys = [key for key in info_keys if key not in signals]
        self.signals = list(signals)
        #: The signals that no step's ``info`` has had so far.
        self.unreported = set(signals)
        self.restart()

    def restart(self) -> None:
        #: ``return``, ``length`` and each signal, of each row's episode so far.
        self.totals: dict[str, Any] = {}
        self.latest: Tensors = {}

    def add(self, steps: dict[str, Any]) -> None:
        """Write ``episode_return``, ``episode_length``, ``episode_signals`` and ``info``.

        It takes out what a back end gave for this purpose: ``raw_reward``, ``game_over``, and its
        own ``score``, which is a return and a length on the last axis, or NaN.
        """
        reward = steps.pop("raw_reward", steps["reward"])
        over = steps.pop("game_over", steps["done"])
        reported = steps.pop("info", {})
        self.unreported -= reported.keys()
        signals = {name: reported.get(name, torch.zeros_like(reward)) for name in self.signals}
        counted = steps["valid"] if "valid" in steps else torch.ones_like(over)
        sums = self._sums({"return": reward, "length": counted} | signals, over)
        score = sums[..., :2]
        if "score" in steps:
            given = steps.pop("score")
            score = torch.where(given.isnan(), score, given)
        steps["episode_return"] = score[..., 0].float()
        steps["episode_length"] = score[..., 1].long()
        if signals:
            steps["episode_signals"] = dict(
                zip(signals, sums[..., 2:].float().unbind(-1), strict=True)
            )
        latest = {key: self._latest(key, reported.get(key), over) for key in self.latest_keys}
        if latest or signals:
            steps["info"] = latest | signals

    def _sums(self, terms: Tensors, over: Tensor) -> Tensor:
        """``[B, T, len(terms)]``: the totals on the steps that end an episode, and else 0."""
        # Float32 would lose a long episode's last digits, but only a CPU always has more.
        dtype = torch.float64 if over.is_cpu else torch.float32
        stacked = torch.stack([values.to(dtype) for values in terms.values()], -1)
        # Each step is added to its episode, and a row's episodes are numbered from 0.
        ended, rows = over.cumsum(1), torch.arange(len(over), device=over.device)
        episode = rows[:, None], ended - over.long()
        totals = stacked.new_zeros(len(over), over.shape[1] + 1, len(terms))
        for place, name in enumerate(terms):
            if name in self.totals:
                totals[:, 0, place] = torch.as_tensor(self.totals[name], dtype=dtype).to(
                    over.device
                )
        totals.index_put_(episode, stacked, accumulate=True)
        self.totals = dict(zip(terms, totals[rows, ended[:, -1]].unbind(-1), strict=True))
        return torch.where(over[..., None], totals[episode], 0)

    def _latest(self, key: str, reported: Tensor | None, over: Tensor) -> Tensor:
        """At each step, the episode's latest value; NaN before its first."""
        before = self.latest.get(key)
        if reported is None:
            shape = () if before is None else before.shape[1:]
            reported = torch.full((*over.shape, *shape), torch.nan, device=over.device)
        if before is not None and before.shape[1:] != reported.shape[2:]:
            if not before.isnan().all():
                raise infos.not_numbers(key)
            before = None
        blank = torch.full_like(reported[:, 0], torch.nan)
        values = torch.cat([(blank if before is None else before.to(blank))[:, None], reported], 1)
        ones = [1] * (values.ndim - 2)
        starts = pad(over[:, :-1], (2, 0)).reshape(len(over), -1, *ones)
        time = torch.arange(values.shape[1], device=over.device).reshape(-1, *ones)
        latest = values.gather(1, torch.where(starts | ~values.isnan(), time, 0).cummax(1).values)
        self.latest[key] = choose(over[:, -1], blank, latest[:, -1])
        return latest[:, 1:].contiguous()

    def state_dict(self) -> dict[str, Any]:
        return {
            # As lists, since a checkpoint may be loaded onto a device that has no float64.
            "totals": {name: as_array(total).tolist() for name, total in self.totals.items()},
            "latest": {key: values.cpu() for key, values in self.latest.items()},
            "reported": sorted(set(self.signals) - self.unreported),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.totals, self.latest = dict(state["totals"]), dict(state["latest"])
        self.unreported -= set(state["reported"])


def endings(rollout: TensorDict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """When each episode ended, in that order, and its last step's row and place in the row."""
    row, step = as_array(rollout["episode_length"]).nonzero()
    ended, valid = step, rollout.get("valid", None)
    if "ended_at" in rollout.keys():  # a game's rows fill at their own pace
        ended = as_array(rollout["ended_at"])[row, step]
    elif valid is not None:
        # Padded rows end together; by their step, a window would keep only the longest.
        padding = (~as_array(valid))[:, ::-1].cumprod(1).sum(1)
        ended = step + padding[row]
    order = ended.argsort(kind="stable")
    return ended[order], row[order], step[order]


def of_all_processes(own: list[Ended]) -> list[Ended]:
    """In the order that one process would give them. Each starts with its time and its row."""
    shares = processes.gather(sorted(own, key=lambda ended: ended[:2]))
    return sorted(chain(*shares), key=lambda ended: ended[0])
