"""What a whole iteration in one call could save of the Python between the graphs.

python benchmarks/one_call.py

Within one ``fit`` of the tensor workload, real iterations take turns with stand-ins. A stand-in
calls the same compiled code on the last real iteration's inputs, with nothing in between. It keeps
what any iteration needs: schedules, one check for changes, episodes, a logged row and callbacks.
"""

import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from speed import our_command
from timing import FIT

from ppo_lightning import PPO
from ppo_lightning.cli import main
from ppo_lightning.rollouts.collector import ArrayCollector
from ppo_lightning.tracing.program import Trace

#: Rollouts in a turn.
TURN = 25
starts, calls, latest = [], [], {}
real_rollout, real_step, real_run = ArrayCollector.rollout, PPO.training_step, Trace.run


def is_stand_in() -> bool:
    return (len(starts) - 1) // TURN % 2 == 1


def run(trace, shared, rows):
    calls.append((trace, [[[*shared, *row][at] for at in trace.reads] for row in rows]))
    return real_run(trace, shared, rows)


def rollout(collector):
    starts.append(time.thread_time())
    if not is_stand_in():
        calls.clear()
        latest["rollout"] = real_rollout(collector)
        latest["stepper"] = collector.stepper
    return latest["rollout"]


def training_step(model, batch, batch_idx):
    if not is_stand_in():
        real_step(model, batch, batch_idx)
        latest["metrics"] = dict(model.metrics)
        return
    model.set_learning_rate()
    model.apply_schedules()
    calls[len(calls) // 2][0].is_current()  # the update's, which watches the most
    latest["stepper"].places.remainder_(len(latest["stepper"].places))
    for trace, inputs in calls:
        trace.loop(inputs)
    model.env_steps += batch.numel()
    model.episodes.add(batch)
    model.record(latest["metrics"] | model.episodes.means() | {"env_steps": model.env_steps})
    model.finish_rollout()


if __name__ == "__main__":
    ArrayCollector.rollout, PPO.training_step, Trace.run = rollout, training_step, run
    with tempfile.TemporaryDirectory() as scratch:
        main(our_command("ours", "tensor", Path(scratch, "run"))[len(FIT) - 1 :])
    turns = [(end - start) / TURN for start, end in pairwise(starts[2 * TURN :: TURN])]
    real, stand_in = median(turns[::2]), median(turns[1::2])
    print(
        f"real {1e3 * real:.1f} ms, stand-in {1e3 * stand_in:.1f} ms, {real / stand_in:.2f} times"
    )
