"""Finding wrappers that learn statistics, which a saved policy would have to do without."""

import re
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym

from ppo_lightning.runtime import randomness
from ppo_lightning.spaces.reading import as_array

MOMENT = re.compile(r"_?((obs?|observation|state|running)_)?(mean|var|std)")
#: Where Gymnasium's ``NormalizeReward`` and its copies keep their statistics.
RETURN_MOMENTS = ("return_rms", "ret_rms")


def learns_observations(name: str) -> str:
    return (
        f"{name} learns statistics of the observations, and a saved policy would not have them. "
        "Leave it out: the agent normalises observations itself, and saves how"
    )


def hides_the_score(name: str) -> str:
    return (
        f"{name} rescales rewards where the raw ones cannot be read, so logged returns would mean "
        "nothing. Leave it out, and use the transform ScaleRewards"
    )


def flaws(wrappers: Sequence[Any], reset: Callable[[int], Any]) -> list[str]:
    """Moments that are learned remember earlier episodes, so one seed does not give them twice."""

    def after_resets(*seeds: int) -> list[list[str]]:
        with randomness.undisturbed():
            for seed in seeds:
                reset(seed)
        return [list(_moments(wrapper)) for wrapper in wrappers]

    if not any(any(_moments(wrapper)) for wrapper in wrappers):
        return []
    compared = zip(wrappers, after_resets(0), after_resets(1, 0), strict=True)
    learning = (type(wrapper).__name__ for wrapper, first, second in compared if first != second)
    return [learns_observations(name) for name in dict.fromkeys(learning)]


def reward_scaler(wrappers: Sequence[Any]) -> Any:
    """The last of these that scales rewards by what it has learned, or None."""
    scalers = [each for each in wrappers if vars(each).keys() & RETURN_MOMENTS]
    return scalers[-1] if scalers else None


def _moments(holder: Any, depth: int = 2) -> Iterator[str]:
    named = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    for name, value in named.items():
        if isinstance(name, str) and MOMENT.fullmatch(name):
            yield repr(value if isinstance(value, dict) else as_array(value).tolist())
        elif depth and not isinstance(value, gym.Env | gym.vector.VectorEnv | ModuleType | type):
            yield from _moments(value, depth - 1)
