"""The episodes that ended in a rollout, over all processes."""

import numpy as np
from tensordict import TensorDict

from ppo_lightning.batch import valid_steps
from ppo_lightning.reports.measure import RETURN
from ppo_lightning.runtime import processes

LENGTH = "episode/length"


def read_episodes(played: TensorDict) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """Over all processes: each ended episode's row, its totals, and the rows that play on.

    It works in NumPy, where a small rollout costs a fraction of what it does in torch.
    """
    ends = played.get("episode_length").numpy(force=True) > 0
    signals = played.get("episode_signals", {})
    sums = {f"episode/{name}": each for name, each in signals.items()}
    sums[RETURN], sums[LENGTH] = played.get("episode_return"), played.get("episode_length")
    totals = {key: each.numpy(force=True)[ends].astype(float) for key, each in sums.items()}
    is_over = ends | played.get("terminated").numpy(force=True)
    if (valid := played.get("valid", None)) is None:
        goes_on = ~is_over[:, -1]
    else:
        place = np.arange(1, ends.shape[1] + 1)
        goes_on = (place * valid.numpy(force=True)).max(1) > (place * is_over).max(1)

    counts = ends.sum(1)
    if len(shares := processes.gather((counts, totals, goes_on))) > 1:
        counts = np.concatenate([each for each, _, _ in shares])
        totals = {key: np.concatenate([each[key] for _, each, _ in shares]) for key in totals}
        goes_on = np.concatenate([each for _, _, each in shares])
    return np.arange(len(counts)).repeat(counts), totals, goes_on


def all_begin(played: TensorDict) -> bool:
    """Whether no process goes on with an earlier episode."""
    begins = played["is_init"][:, 0] | ~valid_steps(played)[:, 0]
    return all(processes.gather(bool(begins.all())))
