"""A loop inside a compiled program, beside one call of the program for each turn.

python benchmarks/loops.py

It takes the graphs of the tensor workload from a ``fit``, and puts each in a ``while_loop``, which
is what Inductor makes of a ``scan``. Both forms repeat the same inputs, and must end alike.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from speed import our_command
from timing import FIT
from torch import fx, nn

from ppo_lightning.cli import main
from ppo_lightning.tracing import private, store
from ppo_lightning.tracing.options import options_for

#: How often one rollout calls each.
TURNS = {"rollout": 32, "update": 16}
#: With a pool or the stack for a loop's intermediate results, torch 2.13's C++ does not compile.
PLAIN = {"memory_planning": False, "aot_inductor.allow_stack_allocation": False}
found, real_compiled = {}, store.compiled


def compiled(key, graph, inputs, name):
    program = real_compiled(key, graph, inputs, name)
    found[name] = program, graph, [each.clone() for each in inputs]
    return program


class Loop(nn.Module):
    """It drops the graph's results, which only favours the loop."""

    def __init__(self, graph: fx.Graph, inputs: list[torch.Tensor], turns: int) -> None:
        super().__init__()
        self.body, self.turns = fx.GraphModule({}, graph), turns
        copies = [each.clone() for each in inputs]
        self.body(*copies)
        self.written = ",".join(str(at) for at, each in enumerate(copies, 1) if each._version)

    def forward(self, *inputs):
        def goes_on(turn, *_):
            return turn < self.turns

        def take_turn(turn, *given):
            self.body(*given)
            return (turn + 1,)

        return torch.ops.higher_order.while_loop(
            goes_on, take_turn, (torch.tensor(0),), inputs, mutated_arg_indices=self.written
        )


def timed(program, calls: int, inputs: list[torch.Tensor]) -> tuple[float, list[torch.Tensor]]:
    own = [each.clone() for each in inputs]
    torch.manual_seed(0)
    start = time.thread_time()
    with private.without_autograd_or_casts():
        for _ in range(calls):
            program(list(own))
    return time.thread_time() - start, own


def compare(name: str, folder: Path) -> str:
    (program, graph, inputs), path = found[name], folder / f"{name}.pt2"
    options = options_for(graph) | PLAIN
    with torch.no_grad():
        example = tuple(each.clone() for each in inputs)
        exported = torch.export.export(Loop(graph, inputs, TURNS[name]), example)
        private.build_program(exported.module(), example, options, path)
    loop, seconds = private.load_program(path), []
    for _ in range(200):
        (apart, expected), (together, ended) = (
            timed(program, TURNS[name], inputs),
            timed(loop, 1, inputs),
        )
        seconds.append((apart, together))
    torch.testing.assert_close(ended, expected, equal_nan=True)
    apart, together = (1e3 * median(each) for each in zip(*seconds, strict=True))
    return f"{name}: {apart:.2f} ms in {TURNS[name]} calls, {together:.2f} ms in one"


if __name__ == "__main__":
    store.compiled = compiled
    with tempfile.TemporaryDirectory() as scratch:
        command = our_command("ours", "tensor", Path(scratch, "run"))[len(FIT) - 1 :]
        main([*command, "--data.total_steps=1024"])
        for name in TURNS:
            print(compare(name, Path(scratch)))
