"""Gymnasium environments in worker processes, several to a worker."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from ppo_lightning.errors import PPOError, SettingError, SimulatorError, first_line
from ppo_lightning.rollouts import making
from ppo_lightning.rollouts.backends.in_process import Copies, InProcess
from ppo_lightning.rollouts.environments import (
    CannotSnapshot,
    Ending,
    Environments,
    one_each,
    require_another,
)
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.rollouts.migrations import Counted
from ppo_lightning.runtime import signals, slurm
from ppo_lightning.runtime.capacity import usable_cores
from ppo_lightning.runtime.randomness import seed_globals
from ppo_lightning.spaces import Arrays, Spaces

STARTUP_SECONDS = 300
CLOSING_SECONDS = 5
# Importing TorchRL makes spawn the default, under which each worker imports torch anew and lacks
# the environments that the user's script has registered.
CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


@dataclass
class Worker:
    process: multiprocessing.Process
    pipe: Connection
    rows: slice

    def __str__(self) -> str:
        return f"{self.process.name} (environments {self.rows.start} to {self.rows.stop - 1})"


@dataclass
class Failure:
    message: str
    trace: str


class Workers(Environments):
    def __init__(
        self,
        make: EnvMaker,
        spaces: Spaces,
        num_envs: int,
        info_keys: Sequence[str],
        local: Callable[..., Any] = InProcess,
        rows_each: int = 1,
    ) -> None:
        """Each worker runs a ``local``, whose environments may each fill several rows."""
        super().__init__(spaces, num_envs * rows_each, info_keys)
        self.rows_each = rows_each
        self.timeout, num_workers = make.worker_timeout, make.num_workers or usable_cores()
        self.workers: list[Worker] = []
        # At exit, multiprocessing waits for its children.
        self.stop = Finalize(self, _stop, (self.workers,), exitpriority=0)
        for number, rows in enumerate(np.array_split(range(num_envs), min(num_workers, num_envs))):
            first, (ours, theirs) = int(rows[0]), multiprocessing.Pipe()
            arguments: Any = (local, make, spaces, len(rows), info_keys, first)
            if CONTEXT.get_start_method() != "fork":  # pickling would copy the script's classes
                arguments = cloudpickle.dumps(arguments)
            # Not a daemon, which could have no children of its own.
            process = CONTEXT.Process(
                target=_serve, args=(theirs, arguments), name=f"worker {number}"
            )
            process.start()
            theirs.close()
            self.workers.append(Worker(process, ours, slice(first, first + len(rows))))
        self._receive(max(self.timeout, STARTUP_SECONDS))

    @classmethod
    def read_spaces(cls, make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
        return making.read_spaces(make, drop, use_masks)

    @classmethod
    def open(
        cls, make: EnvMaker, spaces: Spaces, num_envs: int, info_keys: Sequence[str]
    ) -> "Workers":
        return cls(make, spaces, num_envs, info_keys)

    @classmethod
    def open_for_evaluation(cls, make: EnvMaker, spaces: Spaces, episodes: int) -> InProcess:
        return InProcess(make, spaces, 1)

    @classmethod
    def filming(cls, make: EnvMaker, path: Path) -> EnvMaker:
        return InProcess.filming(make, path)

    def require_evaluable(self, make: EnvMaker) -> None:
        require_another(make, lambda _: False)

    def reset(self, seed: int) -> None:
        self._call("reset", [seed] * len(self.workers))

    def step(self, actions: Arrays) -> list[Ending]:
        shares = [
            {name: value[self._rows(w)] for name, value in actions.items()} for w in self.workers
        ]
        return [ending for endings in self._call("step", shares) for ending in endings]

    def snapshot(self) -> list[Any]:
        return self._call("snapshot", [None] * len(self.workers))

    def restore(self, snapshot: Any) -> Counted | None:
        if not isinstance(snapshot, list) or len(snapshot) != len(self.workers):
            raise CannotSnapshot(
                "the checkpoint was saved by another back end or number of workers"
            )
        return Counted.joined(self._call("restore", snapshot))

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        request = _pickled(name, (name, args, kwargs))
        shares = self._call("call", [request] * len(self.workers))
        return [result for share in shares for result in pickle.loads(share)]

    def set_attr(self, name: str, values: Any) -> None:
        each = one_each(values, self.num_envs // self.rows_each)
        self._call("set_attr", [_pickled(name, (name, each[w.rows])) for w in self.workers])

    def close(self) -> None:
        self.stop()
        self.workers = []

    def _rows(self, worker: Worker) -> slice:
        return slice(worker.rows.start * self.rows_each, worker.rows.stop * self.rows_each)

    def _call(self, command: str, arguments: Sequence[Any]) -> list[Any]:
        for worker, argument in zip(self.workers, arguments, strict=True):
            with suppress(OSError):  # a dead worker is reported when its reply is due
                worker.pipe.send_bytes(pickle.dumps((command, argument), 5))
        return self._receive(self.timeout)

    def _receive(self, timeout: float) -> list[Any]:
        try:
            results = [self._reply(worker, timeout) for worker in self.workers]
        except SimulatorError:
            self.close()
            raise
        for worker, result in zip(self.workers, results, strict=True):
            if isinstance(result, CannotSnapshot | SettingError):
                raise result
            if isinstance(result, Failure):
                raise SimulatorError(f"{worker}: {result.message}") from RuntimeError(result.trace)
        return results

    def _reply(self, worker: Worker, timeout: float) -> Any:
        if not worker.pipe.poll(timeout):
            worker.process.kill()
            raise SimulatorError(
                f"{worker} gave no answer in {timeout:g} s. If a step can take that long, raise "
                "--data.worker_timeout"
            )
        try:
            result, arrays = pickle.loads(worker.pipe.recv_bytes())
        except (EOFError, OSError):
            worker.process.join(2)
            raise SimulatorError(
                f"{worker} exited with code {worker.process.exitcode}; backend=sync shows a "
                "simulator's own error, and code -9 often means too little memory"
            ) from None
        if arrays is None:
            message, trace = result
            raise SimulatorError(f"{worker}: {message}") from RuntimeError(trace)
        rows = self._rows(worker)
        observation, mask, self.reward[rows], self.info[rows] = arrays
        for name, values in observation.items():
            self.observation[name][rows] = values
        if self.mask is not None:
            self.mask[rows] = mask
        return result


def _stop(workers: list[Worker]) -> None:
    for worker in workers:
        with suppress(OSError):
            worker.pipe.send(("close", None))
    for worker in workers:
        worker.process.join(CLOSING_SECONDS)
        _kill_group(worker.process.pid)
        worker.process.kill()
        worker.process.join()
        worker.pipe.close()


def _kill_group(leader: int | None) -> None:
    """A worker, and whatever its simulators have started and left."""
    if hasattr(os, "killpg") and leader is not None:
        with suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def _serve(pipe: Connection, arguments: Any) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
        os.register_at_fork(after_in_child=pipe.close)  # or a worker's death would look like a hang
    # SLURM signals every process, and the parent needs its workers to finish the rollout.
    for number in slurm.STOP_SIGNALS:
        signals.handle(number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        local, *arguments = pickle.loads(arguments) if isinstance(arguments, bytes) else arguments
        with closing(local(*arguments)) as envs:
            result = None
            while True:
                arrays = (envs.observation, envs.mask, envs.reward, envs.info)
                pipe.send_bytes(pickle.dumps((result, arrays), 5))
                command, argument = pipe.recv()
                if command == "close":
                    break
                result = _obey(envs, command, argument)
    except Exception as error:
        message = str(error) if isinstance(error, PPOError) else first_line(error)
        with suppress(OSError):
            pipe.send(((message, traceback.format_exc()), None))


def _obey(envs: Copies, command: str, argument: Any) -> Any:
    if command == "reset":
        # Forked workers would otherwise all draw the same numbers from the global generators.
        seed_globals(argument + envs.first)
    try:
        if command in ("call", "set_attr"):
            name, *rest = pickle.loads(argument)
            return _pickled(name, getattr(envs, command)(name, *rest))
        return envs.snapshot() if command == "snapshot" else getattr(envs, command)(argument)
    except (CannotSnapshot, SettingError) as error:
        return error
    except SimulatorError as error:  # the worker lives on, since a snapshot's trial may fail so
        return Failure(str(error), traceback.format_exc())


def _pickled(name: str, value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise SettingError(
            f"'{name}' has a value that cannot pass between processes ({first_line(error)}); pass "
            "plain data, or use backend=sync"
        ) from error


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        _kill_group(os.getpid())
        os._exit(1)
