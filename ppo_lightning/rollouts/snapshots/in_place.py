"""Snapshots of one batched simulator, which stays the object that it is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchrl.envs import ParallelEnv

from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.snapshots import contents, loading, own_code, pickling
from ppo_lightning.rollouts.snapshots.layers import layers, with_copies
from ppo_lightning.rollouts.snapshots.parts import Parts

#: Their physics runs outside Python, so pickling would copy gigabytes only to fail, or to miss it.
ENGINES = {
    "isaaclab": "Isaac Lab",
    "mani_skill": "ManiSkill",
    "envpool": "EnvPool",
    "ale_py.vector_env": "ALE's vector environment",
}


class InPlace:
    """Make it before the simulator first steps.

    Args:
        makers: What made it, and may have shared its own objects with it.
        remake: Makes another, which shows the arguments that are drawn at random.
    """

    def __init__(
        self, env: Any, makers: Sequence[Any] = (), remake: Callable[[], Any] | None = None
    ) -> None:
        self.env, self.obstacle = env, None
        try:
            self.obstacle = _obstacle(env)
            if self.obstacle is None:
                self.parts = Parts([env], makers, remake)
        except Exception as error:  # it can still be trained on
            self.obstacle = first_line(error)

    def snapshot(self, own: Any, device: torch.device = pickling.CPU) -> dict[str, Any]:
        """With ``own``, the back end's state, and the global generator of ``device``."""
        if self.obstacle is not None:
            raise CannotSnapshot(self.obstacle)
        return pickling.dump([self.env], own, self.parts, device)

    def restore(self, snapshot: Any, device: torch.device = pickling.CPU) -> Any:
        """Returns the back end's state."""
        if self.obstacle is not None:
            raise CannotSnapshot(self.obstacle)
        envs, own = loading.load(snapshot, [self.env], self.parts, device)
        if len(envs) != 1 or envs[0] is not self.env:
            raise CannotSnapshot("they had another class or other wrappers; make them as they were")
        return own


def _obstacle(env: Any) -> str | None:
    for layer in (layer for each in with_copies([env]) for layer in layers(each)):
        if isinstance(layer, ParallelEnv):
            return "a ParallelEnv's processes cannot be reached; a SerialEnv can be saved"
        modules = [own_code.module_of(cls) for cls in type(layer).__mro__]
        for package, name in ENGINES.items():
            if any(f"{module}.".startswith(f"{package}.") for module in modules):
                return f"{name} keeps its state outside Python"
    for layer in layers(env):
        if contents.kind_of(layer) is None:
            return f"a {type(layer).__name__} has __slots__ or __reduce__, so it loads as a copy"
    return None
