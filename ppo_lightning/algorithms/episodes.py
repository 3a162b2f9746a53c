"""Statistics of the latest finished episodes, over all processes."""

import math
from collections import deque
from itertools import chain, filterfalse
from statistics import fmean

from tensordict import TensorDict

from ppo_lightning.batch import WINDOW
from ppo_lightning.runtime import processes


class Episodes:
    def __init__(self, latest: list[dict[str, float]] | None = None) -> None:
        self.latest = deque(latest or ())

    def add(self, rollout: TensorDict) -> None:
        """A game's rollout also has its own ``window``, and ``ended_at`` orders its episodes."""
        window = rollout.get_non_tensor("window", WINDOW)
        columns = {
            "episode/return": rollout["episode_return"],
            "episode/length": rollout["episode_length"],
        }
        signals = dict(rollout.get("episode_signals", {}).items())
        columns |= {f"episode/{name}": sums for name, sums in signals.items()}
        for key, values in rollout.get("info", {}).items():
            if values.shape == rollout.batch_size and key not in signals:
                columns[f"info/{key}"] = values
        env, step = rollout["episode_length"].nonzero(as_tuple=True)
        ended, valid = step, rollout.get("valid", None)
        if "ended_at" in rollout.keys():
            ended = rollout["ended_at"][env, step]
        elif valid is not None:
            # Padded rows end together; by their step, the window would keep only the longest.
            padding = (~valid).flip(1).cumprod(1).sum(1)
            ended = step + padding[env]
        latest = ended.argsort(stable=True)[-window:]
        env, step, ended = env[latest], step[latest], ended[latest]
        rows = zip(*(values[env, step].tolist() for values in columns.values()), strict=True)
        own = [
            (at, dict(zip(columns, row, strict=True)))
            for at, row in zip(ended.tolist(), rows, strict=True)
        ]
        finished = [episode for episodes in processes.gather(own) for episode in episodes]
        self.latest = deque(self.latest, window)
        self.latest.extend(episode for _, episode in sorted(finished, key=lambda pair: pair[0]))

    def means(self) -> dict[str, float]:
        """Empty before the first episode. An ``info`` entry counts where an episode reported it."""
        means = {}
        for key in dict.fromkeys(chain.from_iterable(self.latest)):
            values = [episode.get(key, math.nan) for episode in self.latest]
            if reported := list(filterfalse(math.isnan, values)):
                means[key] = fmean(reported)
        return means
