"""A first ``fit`` command, by rules of thumb."""

import inspect
import shlex
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from ppo_lightning.checking.episodes import Episodes
from ppo_lightning.checking.naming import Data
from ppo_lightning.games.rollouts import PettingZooRollouts
from ppo_lightning.rollouts.making import is_atari
from ppo_lightning.runtime.capacity import usable_cores
from ppo_lightning.storage import secrets
from ppo_lightning.storage.recipes import class_path
from ppo_lightning.storage.yaml_text import dump_yaml

#: The steps that a discount looks ahead, 1 / (1 - gamma).
SHORTEST_HORIZON, USUAL_HORIZON, LONGEST_HORIZON = 10, 100, 1000
#: Below this many steps a second, the simulator costs more than talking to workers does.
SLOW = 1000


def discount(episodes: Episodes) -> float:
    """It should reach the next reward, and need not reach beyond the episode's end."""
    horizon: float = USUAL_HORIZON
    # Episodes that differ in length may be far longer under a better policy.
    if len(episodes.lengths) > 1 and len(set(episodes.lengths)) == 1:
        horizon = min(horizon, episodes.lengths[0])
    if episodes.lengths and episodes.rewarded_steps:
        between_rewards = episodes.steps / episodes.rewarded_steps
        horizon = max(horizon, min(between_rewards, fmean(episodes.lengths)))
    horizon = min(max(horizon, SHORTEST_HORIZON), LONGEST_HORIZON)
    return round(1 - float(f"{1 / horizon:.1g}"), 3)


def fit_command(data: Data, given: Mapping[str, Any], gamma: float, rate: float) -> str:
    """``given`` has the settings that the user chose."""
    words, backend = ["ppo-lightning", "fit"], data.backend
    if isinstance(data, PettingZooRollouts):
        words.append("--data=PettingZooRollouts")
        can_use_workers = not data.is_batched
    else:
        can_use_workers = True
        is_plain = not given.keys() & {"env_kwargs", "wrappers"} and backend in ("sync", "async")
        if is_plain and is_atari(str(data.env_id)):
            words += ["--config", "atari"]
        elif not any(entry.is_image for entry in data.spaces.observation):
            words += ["--config", "general"]
    if backend == "sync" and can_use_workers and rate < SLOW and usable_cores() > 1:
        backend = "async"
    settings = {"env_id": data.env_id, **given, "backend": backend}
    if backend == "sync":
        del settings["backend"]
    for name, value in secrets.without_secrets(_plain(settings)).items():
        text = value if isinstance(value, str) else dump_yaml(value, one_line=True)
        words.append(f"--data.{name}={shlex.quote(text)}")
    return " ".join([*words, f"--model.estimator.gamma={gamma}"])


def _plain(value: Any) -> Any:
    """An object from Python that has no path becomes a blank to fill in."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if inspect.isclass(value) and value.__module__ != "__main__" and "<" not in value.__qualname__:
        return class_path(value)
    return "FILL_IN"
