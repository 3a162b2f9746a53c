"""Statistics of the latest finished episodes, over all processes."""

import math
from collections import deque
from itertools import chain, filterfalse
from statistics import fmean

from tensordict import TensorDict

from ppo_lightning.batch import WINDOW
from ppo_lightning.rollouts.episodes import endings, of_all_processes
from ppo_lightning.spaces.reading import as_array


class Episodes:
    def __init__(self, latest: list[dict[str, float]] | None = None) -> None:
        self.latest = deque(latest or ())

    def add(self, rollout: TensorDict) -> None:
        """A game's rollout also has its own ``window``, and ``unplayed`` episodes with no step."""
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
        ended, env, step = (each[-window:] for each in endings(rollout))
        rows = zip(*(as_array(each)[env, step].tolist() for each in columns.values()), strict=True)
        figures = [dict(zip(columns, row, strict=True)) for row in rows]
        own = list(zip(ended.tolist(), env.tolist(), figures, strict=True))
        for at, row, total in rollout.get_non_tensor("unplayed", ()):
            own.append((at, row, {"episode/return": total}))
        self.latest = deque(self.latest, window)
        self.latest.extend(episode for _, _, episode in of_all_processes(own))

    def means(self) -> dict[str, float]:
        """Empty before the first episode. An ``info`` entry counts where an episode reported it."""
        means = {}
        for key in dict.fromkeys(chain.from_iterable(self.latest)):
            values = [episode.get(key, math.nan) for episode in self.latest]
            if reported := list(filterfalse(math.isnan, values)):
                means[key] = fmean(reported)
        return means
