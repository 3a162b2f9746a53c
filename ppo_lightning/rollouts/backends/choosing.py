"""Which back end a setting names."""

from typing import Any, Literal, get_args

from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts.backends import vector_making
from ppo_lightning.rollouts.environments import Environments
from ppo_lightning.rollouts.tensor_env import TensorEnv
from ppo_lightning.storage.recipes import import_subclass

Backend = Literal["sync", "async", "vector", "tensor", "envpool", "torchrl"]


def backend_for(env_id: Any, backend: Any) -> Any:
    """A ``VectorEnv`` or a ``TensorEnv``'s class can have only one."""
    if backend not in get_args(Backend):
        users_backend(backend)
    if isinstance(env_id, TensorEnv):
        raise SettingError("give a TensorEnv's class, and its arguments as env_kwargs")
    if vector_making.is_vector(env_id):
        if backend not in ("sync", "vector"):
            raise SettingError(
                f"a VectorEnv needs backend=vector, not {backend}; leave backend out"
            )
        return "vector"
    is_tensor_env = isinstance(env_id, type) and issubclass(env_id, TensorEnv)
    return "tensor" if is_tensor_env and backend == "sync" else backend


def users_backend(backend: Any) -> type[Environments]:
    if isinstance(backend, str) and "." in backend:
        backend = import_subclass(backend, Environments)
    if not (isinstance(backend, type) and issubclass(backend, Environments)):
        raise SettingError(
            f"backend={backend!r} is not one of {get_args(Backend)}, nor the path of a subclass "
            "of Environments"
        )
    return backend
