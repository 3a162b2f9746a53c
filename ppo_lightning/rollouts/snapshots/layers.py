"""What an environment is made of: wrappers, a simulator, and the copies that a group steps."""

from collections.abc import Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torchrl.envs import EnvBase, SerialEnv, Transform, TransformedEnv

MOST_LAYERS = 1_000


def layers(env: Any) -> list[Any]:
    """The wrappers from the outermost, and then the simulator."""
    if isinstance(env, TransformedEnv):
        transforms = [each for each in env.transform.modules() if isinstance(each, Transform)]
        return [env, *transforms, *layers(env.base_env)]
    if isinstance(env, EnvBase):
        wrapped = vars(env).get("_env")  # where TorchRL keeps another library's simulator
        return [env] if wrapped is None else [env, *layers(wrapped)]
    found, innermost = [env], getattr(env, "unwrapped", env)
    while found[-1] is not innermost and len(found) < MOST_LAYERS:
        inside = getattr(found[-1], "__dict__", {})
        inner = inside.get("env", inside.get("aec_env"))
        found.append(innermost if inner is None else inner)
    return found


def simulator(env: Any) -> Any:
    return layers(env)[-1]


def is_group(env: Any) -> bool:
    return isinstance(simulator(env), SyncVectorEnv | AsyncVectorEnv | SerialEnv)


def copies(env: Any) -> list[Any]:
    """The single environments that a group steps in this process."""
    group = simulator(env)
    if isinstance(group, SerialEnv):
        return list(vars(group).get("_envs", ()))
    return list(group.envs) if isinstance(group, SyncVectorEnv) else []


def with_copies(envs: Sequence[Any]) -> list[Any]:
    return [each for env in envs for each in (*with_copies(copies(env)), env)]
