"""Peak memory at ten times the steps or the epochs, and the share of a run that checkpoints take.

python benchmarks/overheads.py
"""

import os
import resource
import subprocess
import sys
import tempfile
import time

from ppo_lightning.callbacks import RunCheckpoints
from ppo_lightning.cli import main

COMPILED = ["--data.total_steps=10000", "--model.compile=true", "--model.minibatch_size=64"]
CASES = [[f"--data.total_steps={steps}"] for steps in (10_000, 100_000)]
# The first of these may have to compile, so it is run twice.
CASES += [[*COMPILED, f"--model.update_epochs={epochs}"] for epochs in (10, 10, 100)]


def measure(flags: list[str]) -> None:
    """Runs in a process of its own, so that the peak is this run's alone."""
    save, seconds, elapsed = RunCheckpoints._save, [], []

    def timed(callback, trainer, module):
        began = time.perf_counter()
        save(callback, trainer, module)
        seconds.append(time.perf_counter() - began)
        elapsed.append(module.elapsed)

    RunCheckpoints._save = timed
    with tempfile.TemporaryDirectory() as scratch:
        main(["fit", f"--run_dir={scratch}/run", *flags])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    share = f"{len(seconds)} saves took {sum(seconds):.2f} s of {elapsed[-1]:.0f} s"
    print(f"{' '.join(flags)}: peak {peak:.0f} MB; {share} ({sum(seconds) / elapsed[-1]:.2%})")


if __name__ == "__main__":
    os.environ["WANDB_MODE"] = "offline"
    if sys.argv[1:]:
        measure(sys.argv[1:])
    else:
        for flags in CASES:
            command = [sys.executable, __file__, *flags]
            print(
                subprocess.run(
                    command, capture_output=True, text=True, check=True
                ).stdout.splitlines()[-1]
            )
