"""Snapshots of a vector environment, and of the copies that it runs in other processes."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.backends import vector_making as making
from ppo_lightning.rollouts.backends.vector_adapters import setting
from ppo_lightning.rollouts.backends.vector_groups import is_group
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.rollouts.snapshots.in_place import InPlace

#: A group's attributes that are no state. Each step writes all of the shared ``observations``.
PLUMBING = ("env_fns", "worker", "parent_pipes", "processes", "error_queue", "observations")
#: The attribute of each copy in another process through which it is reached.
REMOTE = "ppo_lightning_snapshots"
#: One that brings each its own snapshot, since ``call`` gives all the same arguments.
GIVEN = "ppo_lightning_snapshot"


class VectorSnapshots:
    """A list: the snapshot of what is in this process, and then one from each other process."""

    def __init__(self, env: Any, make: EnvMaker) -> None:
        self.env, self.group = env, env.unwrapped
        remake = partial(making.make_vector, make, make.num_envs, make.info_keys)
        makers = [make.env_id, make.env_kwargs, *make.wrappers]
        with self._without_plumbing():
            self.local = InPlace(env, makers, None if making.is_vector(make.env_id) else remake)
        self.processes = self.group.num_envs if isinstance(self.group, AsyncVectorEnv) else 0
        if self.processes:
            self.group.set_attr(REMOTE, Remote())
            self.group.call(REMOTE, "open")

    def snapshot(self, own: Any, device: torch.device) -> list[Any]:
        remote = self._call("snapshot") if self.processes else []
        with self._without_plumbing():
            return [self.local.snapshot(own, device), *remote]

    def restore(self, snapshot: Any, device: torch.device) -> Any:
        if not isinstance(snapshot, list) or len(snapshot) != 1 + self.processes:
            raise CannotSnapshot("the checkpoint was saved by another kind of vector environment")
        if self.processes:
            self.group.set_attr(GIVEN, snapshot[1:])
            self._call("restore")
            if self.group.autoreset_mode is AutoresetMode.NEXT_STEP:
                self._restore_due_resets()
        with self._without_plumbing():
            return self.local.restore(snapshot[0], device)

    def _restore_due_resets(self) -> None:
        """A worker notes in a local variable that a reset is due, and only a step changes that."""
        actions = copy.deepcopy(self.group.action_space).sample()
        self._call("stand_in")
        for _ in range(2):
            self.group.step_async(actions)
            self.group.step_wait()
        self._call("stand_down")

    def _call(self, command: str) -> list[Any]:
        results = list(self.group.call(REMOTE, command))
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


class Remote:
    """Lives on one copy in its own process, where ``AsyncVectorEnv.call`` calls it."""

    def __call__(self, command: str) -> Any:
        # Gymnasium hands it nothing, and has no other way to the copy or to its due reset.
        worker = inspect.currentframe().f_back.f_locals  # type: ignore[union-attr]
        if not worker.keys() >= {"env", "autoreset"}:
            return CannotSnapshot("the AsyncVectorEnv has a worker function of its own")
        try:
            with setting(worker["env"], REMOTE, None):
                return getattr(self, command)(worker)
        except Exception as error:  # it would end the process
            return error if isinstance(error, CannotSnapshot) else CannotSnapshot(first_line(error))

    def open(self, worker: Mapping[str, Any]) -> None:
        make = worker.get("env_fn")
        self.copy = InPlace(worker["env"], [make], make)

    def snapshot(self, worker: Mapping[str, Any]) -> dict[str, Any]:
        return self.copy.snapshot(bool(worker["autoreset"]))

    def restore(self, worker: Mapping[str, Any]) -> None:
        self.reset_is_due = self.copy.restore(vars(worker["env"]).pop(GIVEN))

    def stand_in(self, worker: Mapping[str, Any]) -> None:
        """Answer two steps in the copy's place: the first clears the note, the second sets it."""
        env, endings = worker["env"], [False, self.reset_is_due]
        observation = copy.deepcopy(env.observation_space).sample()

        def step(action: Any) -> Any:
            return observation, 0.0, endings.pop(0), False, {}

        self.held = dict(vars(env))
        vars(env).update(step=step, reset=lambda: (step(None)[0], {}))

    def stand_down(self, worker: Mapping[str, Any]) -> None:
        vars(worker["env"]).clear()
        vars(worker["env"]).update(self.held)
