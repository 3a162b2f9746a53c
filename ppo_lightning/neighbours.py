"""Sockets straight between the DDP processes of one machine, for short messages.

Gloo hands each message through three threads, which takes about half as long as a small network's
optimiser step. Here the training thread writes and reads for itself.
"""

import pickle
import socket
import tempfile
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ppo_lightning.errors import PPOError

LONGEST_MESSAGE_BYTES = 256_000


class Neighbours:
    def __init__(self, sockets: dict[int, socket.socket], longest: int, timeout: float) -> None:
        self.sockets = sockets
        #: Everyone writes before reading, so a message must fit in a socket's buffer.
        self.longest = longest
        self.timeout = timeout
        for connection in sockets.values():
            connection.settimeout(timeout)
            _widen(connection)
        self.readers = {rank: connection.makefile("rb") for rank, connection in sockets.items()}

    def gather(self, value: Any) -> list[Any] | None:
        """Every process's value, in rank order. None, in all of them, if any is too long."""
        message = pickle.dumps([value], 5)
        fits = len(message) <= self.longest
        values = [[value] if fits else []] * (len(self.sockets) + 1)
        try:
            for rank in self.sockets:
                self.sockets[rank].sendall(message if fits else pickle.dumps([]))
            for rank in self.readers:
                values[rank] = pickle.load(self.readers[rank])
        except TimeoutError:
            raise PPOError(f"process {rank} gave no answer in {self.timeout:g} s") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise PPOError(f"process {rank} has stopped, so this one stops too") from None
        return [value for (value,) in values] if all(values) else None

    def close(self) -> None:
        for rank, connection in self.sockets.items():
            self.readers[rank].close()
            connection.close()


def meet(timeout: float) -> Neighbours | None:
    """Connect each pair of processes. None, in all of them, if any two cannot reach each other."""
    rank, count = dist.get_rank(), dist.get_world_size()
    # Only this user can enter the folder, which matters because messages are pickles.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        with suppress(OSError):  # such as a path that is too long; connecting then fails too
            listener.bind(f"{folder}/socket")
            listener.listen(count)
        paths = from_all(f"{folder}/socket")
        sockets = {other: socket.socket(socket.AF_UNIX) for other in range(rank)}
        longest = _widen(listener)
        try:
            for other, connection in sockets.items():
                connection.connect(paths[other])
                connection.sendall(bytes([rank]))
        except OSError:  # it is on another machine
            longest = 0
        if not (longest := min(from_all(longest))):
            for connection in sockets.values():
                connection.close()
            return None
        for _ in range(rank + 1, count):
            connection, _ = listener.accept()
            sockets[connection.recv(1)[0]] = connection
    return Neighbours(sockets, longest, timeout)


def from_all(value: Any) -> list[Any]:
    """As :meth:`Neighbours.gather`, through the process group: slower, but for any size."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _widen(end: socket.socket) -> int:
    """How many bytes can now be written before any is read. Linux reports twice that."""
    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, LONGEST_MESSAGE_BYTES)
    return end.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2
