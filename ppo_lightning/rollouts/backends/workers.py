"""Gymnasium environments in worker processes, several to a worker."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
import numpy as np

from ppo_lightning.errors import PPOError, SimulatorError, first_line
from ppo_lightning.rollouts.backends.in_process import InProcess
from ppo_lightning.rollouts.environments import CannotSnapshot, Ending, Environments
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.runtime.randomness import seed_globals
from ppo_lightning.spaces import Arrays, Spaces

STARTUP_SECONDS = 300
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


class Workers(Environments):
    def __init__(
        self,
        make: EnvMaker,
        spaces: Spaces,
        num_envs: int,
        info_keys: Sequence[str],
        num_workers: int,
        timeout: float,
    ) -> None:
        super().__init__(spaces, num_envs, info_keys)
        self.timeout = timeout
        self.workers: list[Worker] = []
        for number, rows in enumerate(np.array_split(range(num_envs), min(num_workers, num_envs))):
            first, (ours, theirs) = int(rows[0]), multiprocessing.Pipe()
            arguments = cloudpickle.dumps((make, spaces, len(rows), info_keys, first))
            process = CONTEXT.Process(
                target=_serve, args=(theirs, arguments), name=f"worker {number}", daemon=True
            )
            process.start()
            theirs.close()
            self.workers.append(Worker(process, ours, slice(first, first + len(rows))))
        # At exit, multiprocessing sends its children SIGTERM, which these ignore, and waits.
        self.stop = Finalize(self, _stop, (self.workers,), exitpriority=0)
        self._receive(max(timeout, STARTUP_SECONDS))

    def reset(self, seed: int) -> None:
        self._call("reset", [seed] * len(self.workers))

    def step(self, actions: Arrays) -> list[Ending]:
        shares = [{name: value[w.rows] for name, value in actions.items()} for w in self.workers]
        return [ending for endings in self._call("step", shares) for ending in endings]

    def snapshot(self) -> list[bytes]:
        return self._call("snapshot", [None] * len(self.workers))

    def restore(self, snapshot: Any) -> None:
        if not isinstance(snapshot, list) or len(snapshot) != len(self.workers):
            raise CannotSnapshot(
                "the checkpoint was saved by another back end or number of workers"
            )
        self._call("restore", snapshot)

    def close(self) -> None:
        self.stop()
        self.workers = []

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
        for result in results:
            if isinstance(result, CannotSnapshot):
                raise result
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
            raise SimulatorError(f"{worker} exited with code {worker.process.exitcode}") from None
        if arrays is None:
            message, trace = result
            raise SimulatorError(f"{worker}: {message}") from RuntimeError(trace)
        observation, mask, self.reward[worker.rows], self.info[worker.rows] = arrays
        for name, values in observation.items():
            self.observation[name][worker.rows] = values
        if self.mask is not None:
            self.mask[worker.rows] = mask
        return result


def _stop(workers: list[Worker]) -> None:
    for worker in workers:
        with suppress(OSError):
            worker.pipe.send(("close", None))
    for worker in workers:
        worker.process.join(2)
        worker.process.kill()
        worker.process.join()
        worker.pipe.close()


def _serve(pipe: Connection, arguments: bytes) -> None:
    # Signals reach the whole process group, and the parent needs its workers to finish the rollout.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        envs, result = InProcess(*pickle.loads(arguments)), None
        while True:
            pipe.send_bytes(
                pickle.dumps((result, (envs.observation, envs.mask, envs.reward, envs.info)), 5)
            )
            command, argument = pipe.recv()
            if command == "close":
                envs.close()
                break
            result = _obey(envs, command, argument)
    except Exception as error:
        message = str(error) if isinstance(error, PPOError) else first_line(error)
        with suppress(OSError):
            pipe.send(((message, traceback.format_exc()), None))


def _obey(envs: InProcess, command: str, argument: Any) -> Any:
    if command == "reset":
        # Forked workers would otherwise all draw the same numbers from the global generators.
        seed_globals(argument + envs.first)
    try:
        return envs.snapshot() if command == "snapshot" else getattr(envs, command)(argument)
    except CannotSnapshot as error:
        return error


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
