"""Snapshots of a vector environment, and of the copies that it runs in other processes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from ppo_lightning.rollouts.backends import vector_making as making
from ppo_lightning.rollouts.backends.vector_adapters import setting
from ppo_lightning.rollouts.backends.vector_groups import all_have, is_group
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.rollouts.snapshots.in_place import InPlace

#: A group's attributes that are no state. Each step writes all of the shared ``observations``.
PLUMBING = ("env_fns", "worker", "parent_pipes", "processes", "error_queue", "observations")


class VectorSnapshots:
    """A list: the snapshot of what is in this process, and then one from each other process."""

    def __init__(self, env: Any, make: EnvMaker) -> None:
        self.env, self.group = env, env.unwrapped
        remake = partial(making.make_vector, make, make.num_envs, make.info_keys)
        makers = [make.env_id, make.env_kwargs, *make.wrappers]
        with self._without_plumbing():
            self.local = InPlace(env, makers, None if making.is_vector(make.env_id) else remake)
        self.processes = self.group.num_envs if isinstance(self.group, AsyncVectorEnv) else 0

    def snapshot(self, own: Any, device: torch.device) -> list[Any]:
        remote = self._call("snapshot_copy") if self.processes else []
        with self._without_plumbing():
            return [self.local.snapshot(own, device), *remote]

    def restore(self, snapshot: Any, device: torch.device) -> Any:
        if not isinstance(snapshot, list) or len(snapshot) != 1 + self.processes:
            raise CannotSnapshot("the checkpoint was saved by another kind of vector environment")
        if self.processes:
            self._require_reachable()
            self.group.reset()  # so that no worker has a reset due
            self.group.set_attr("given_snapshot", snapshot[1:])
            self._call("restore_copy")
        with self._without_plumbing():
            return self.local.restore(snapshot[0], device)

    def _require_reachable(self) -> None:
        if not all_have(self.env, "snapshot_copy"):
            raise CannotSnapshot(
                "Gymnasium gives no way into the processes of an AsyncVectorEnv that is made "
                "already; give its id with vectorization_mode=async, or use backend=async"
            )
        if self.group.autoreset_mode is AutoresetMode.NEXT_STEP and not self.group.shared_memory:
            raise CannotSnapshot("without shared_memory, a worker's due reset cannot be undone")

    def _call(self, method: str) -> list[Any]:
        self._require_reachable()
        results = list(self.group.call(method))
        for result in results:
            if isinstance(result, CannotSnapshot):
                raise result
        return results

    @contextmanager
    def _without_plumbing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in vars(self.group).keys() & PLUMBING if is_group(self.env) else ():
                stack.enter_context(setting(self.group, name, None))
            yield
