"""Sharing values among three real processes, through sockets of their own or through gloo."""

import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ppo_lightning import processes
from ppo_lightning.errors import PPOError
from ppo_lightning.moments import pooled_moments

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sockets are for Linux")
MINUTE = timedelta(minutes=1)


def in_three_processes(work):
    store = Path("store").absolute()

    def join(rank):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{store}", MINUTE, world_size=3, rank=rank)
        work(rank)

    torch.multiprocessing.start_processes(join, nprocs=3, start_method="fork")


def check_short_values(rank):
    assert processes.gather({"rank": rank}) == [{"rank": 0}, {"rank": 1}, {"rank": 2}]
    assert processes.gather([None, [], 0][rank]) == [None, [], 0]
    assert processes.average_(torch.tensor([rank, 3.0 * rank])).tolist() == [1, 3]
    # Ranks hold [], [1] and [2, 2].
    samples, mean, variance = pooled_moments(torch.full((rank,), float(rank)))
    assert (samples, float(mean), float(variance)) == pytest.approx((3, 5 / 3, 2 / 9))


def test_short_values_are_shared_without_gloo():
    def work(rank):
        processes.connect(MINUTE)
        with mock.patch.multiple(dist, all_reduce=None, all_gather_object=None):
            check_short_values(rank)
            # A process that added the two large numbers first would get 1.
            assert processes.average_(torch.tensor([[1e9, 3.0, -1e9][rank]])).item() == 0

    in_three_processes(work)


def test_values_of_any_size_arrive_whole_and_in_step():
    def work(rank):
        processes.connect(MINUTE)
        draw = np.random.default_rng(0)
        # The longest message lies between 212,992 and 256,000 bytes, by the kernel's settings.
        edges = [[size + more] * 3 for size in (212_992, 256_000) for more in range(-40, 8, 4)]
        for sizes in [*edges, *(10 ** draw.uniform(0, 6.3, (30, 3))).astype(int).tolist()]:
            values = [draw.bytes(size) for size in sizes]
            assert processes.gather(values[rank]) == values
            numbers = draw.normal(size=(3, sizes[0] // 4 + 1)).astype(np.float32)
            mean = processes.average_(torch.tensor(numbers[rank]))
            np.testing.assert_allclose(mean, numbers.mean(0), atol=1e-6)

    in_three_processes(work)


@pytest.mark.parametrize("unreachable", [0, 1])
def test_all_use_gloo_if_one_cannot_be_reached(unreachable):
    def work(rank):
        if rank == unreachable:
            tempfile.tempdir = tempfile.mkdtemp("too long for a socket" * 6, dir=".")
        processes.connect(MINUTE)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            check_short_values(rank)
        all_reduce.assert_called_once()

    in_three_processes(work)


def test_a_process_that_has_gone_is_named():
    def work(rank):
        processes.connect(MINUTE)
        if rank == 2:
            processes.disconnect()
        dist.barrier()
        if rank != 2:
            with pytest.raises(PPOError, match="process 2 has stopped"):
                processes.gather(rank)
        dist.barrier()

    in_three_processes(work)


def test_a_silent_process_is_named_after_the_timeout():
    def work(rank):
        processes.connect(timedelta(seconds=0.2))
        if rank != 0:
            with pytest.raises(PPOError, match=r"process 0 gave no answer in 0\.2 s"):
                processes.gather(rank)
        dist.barrier()

    in_three_processes(work)


def test_gloos_threads_do_not_push_the_training_thread_off_its_core():
    def work(rank):
        processes.connect(MINUTE)
        policies = {
            (task / "comm").read_text().strip(): os.sched_getscheduler(int(task.name))
            for task in Path("/proc/self/task").iterdir()
        }
        assert policies["gloo_tcp_loop"] == os.SCHED_BATCH
        assert os.sched_getscheduler(0) == os.SCHED_OTHER

    in_three_processes(work)
