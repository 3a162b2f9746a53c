"""How large a rollout is: its rows, where an environment brings its own number, and its memory."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ppo_lightning.rollouts.backends.vector_adapters import find
from ppo_lightning.rollouts.backends.vector_making import is_vector
from ppo_lightning.runtime.capacity import require_memory
from ppo_lightning.spaces import Spaces

SMALLEST_ENVIRONMENT_BYTES = 4_000
Constructor = TypeVar("Constructor", bound=Callable[..., None])


def sized_by_a_vector_env(constructor: Constructor) -> Constructor:
    """Fill in ``num_envs``. Inside the constructor, one that is given looks like the default."""

    @functools.wraps(constructor)
    def sized(self: Any, *given: Any, **settings: Any) -> None:
        env = given[0] if given else settings.get("env_id")
        if is_vector(env):
            settings.setdefault("num_envs", find(env, "num_envs"))
        constructor(self, *given, **settings)

    return cast(Constructor, sized)


def require_room(
    spaces: Spaces, num_envs: int, steps: int, processes: int, keeps_next_images: bool
) -> None:
    """``processes`` share this machine."""
    # Observations now and next, an action with its distribution, and a dozen scalars.
    step = sum(12 * entry.size for entry in spaces.action) + 5 * spaces.mask_size + 64
    for entry in spaces.observation:
        copies = 1 if entry.is_image and not keeps_next_images else 2
        step += copies * entry.size * entry.stored_dtype.itemsize
    what, remedy = f"a rollout of num_envs={num_envs} x rollout_steps={steps}", "lower either"
    if processes > 1:
        what += f" in each of {processes} processes"
    if spaces.mask_size > 10_000:
        remedy += f", or the action's {spaces.mask_size:,} choices"
    require_memory(processes * num_envs * (steps * step + SMALLEST_ENVIRONMENT_BYTES), what, remedy)
