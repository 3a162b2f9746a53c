"""Sharing values among three real processes."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ppo_lightning.runtime import processes
from ppo_lightning.runtime.moments import pooled_moments


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_three_processes_gather_and_average():
    store = Path("store").absolute()

    def work(rank):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        minute = timedelta(minutes=1)
        dist.init_process_group("gloo", f"file://{store}", minute, world_size=3, rank=rank)
        assert processes.gather([None, [], {"rank": 2}][rank]) == [None, [], {"rank": 2}]
        assert processes.average_(torch.tensor([rank, 3.0 * rank])).tolist() == [1, 3]
        reported = {"all": rank} | ({"some": 4.0 * rank} if rank else {})
        assert processes.average_metrics(reported) == {"all": 1, "some": 6}
        # Ranks hold [], [1] and [2, 2].
        samples, mean, variance = pooled_moments(torch.full((rank,), float(rank)))
        assert (samples, float(mean), float(variance)) == pytest.approx((3, 5 / 3, 2 / 9))

    torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")
