"""What this machine has: memory that settings must fit in, and cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil
import torch

from ppo_lightning.errors import SettingError

OWN_GROUPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")


@contextmanager
def same_threads() -> Iterator[None]:
    """TorchRL adds threads when it closes a batch of environments, which changes how sums round."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def require_memory(needed: float, what: str, remedy: str) -> None:
    machine = psutil.virtual_memory().total
    limit = min([machine, *_memory_limits()])
    if needed > limit:
        owner = "this machine has" if limit == machine else "this container or job is limited to"
        raise SettingError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {owner} "
            f"{limit / 1e9:,.1f} GB; {remedy}"
        )


def _memory_limits() -> Iterator[int]:
    """Of this process's control group and each one above it, which psutil does not read."""
    try:
        lines = OWN_GROUPS.read_text().splitlines()
    except OSError:
        return
    for _, controllers, own in (line.split(":", 2) for line in lines):
        if not controllers:  # version 2
            root, name = GROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = GROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may see its own group as the root, whatever path is given for it.
        group = PurePosixPath(own.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no limit reads "max"
                yield int((root / folder / name).read_text())


def usable_cores() -> int:
    """A cluster job may use only some of its node's cores."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
