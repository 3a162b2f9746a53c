"""The ways to run a graph, and which of them the ``compile`` setting picks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, fx

from ppo_lightning.errors import first_line
from ppo_lightning.tracing import capture, private, rewrites, store
from ppo_lightning.tracing.replay import Code, replayed

log = logging.getLogger(__name__)
#: Operator by operator, as Inductor's code, or as a CUDA graph.
Mode = Literal["traced", "compiled", "captured"]
#: The ``compile`` setting.
Compile = bool | Literal["auto", "traced", "captured"]
MODES: dict[Compile, Mode | None] = {
    False: None,
    True: "compiled",
    "traced": "traced",
    "captured": "captured",
}
#: Runs a graph on each list of arguments in turn, and gives the results of each.
Loop = Callable[[list[list[Tensor]]], Iterable[Sequence[Tensor]]]
#: Beyond these, a run would spend more on compiling than it saves.
MOST_COMPILATIONS, MOST_OPERATORS = 8, 5000


def mode_for(wish: Compile, repays_compiling: bool) -> Mode | None:
    """None for no graph. ``auto`` traces even the shortest run, so that it can be extended."""
    if wish == "auto":
        return "compiled" if repays_compiling else "traced"
    return MODES[wish]


class Builder:
    """Makes one function's graphs into code. Where compiling fails, it goes on without."""

    def __init__(self, mode: Mode, name: str, is_quiet: bool) -> None:
        self.mode, self.name = mode, name
        self._say = log.debug if is_quiet else rank_zero_info
        self._compiled: dict[str, store.Compiled] = {}

    def loop(self, graph: fx.Graph, arguments: list[Tensor], held: list[Tensor]) -> Loop:
        if self.mode == "compiled" and any(node.op == "call_function" for node in graph.nodes):
            try:
                return self._compiled_loop(graph, arguments, held)
            except Exception as error:
                log.debug("compiling failed", exc_info=True)
                self.mode = "traced"
                self._say(f"The {self.name} is traced and not compiled ({first_line(error)}).")
        code = replayed(*rewrites.for_replay(graph, held))
        if self.mode == "captured" and any(each.is_cuda for each in (*arguments, *held)):
            code = capture.captured(code, arguments)
        return partial(_in_turn, code)

    def _compiled_loop(self, graph: fx.Graph, arguments: list[Tensor], held: list[Tensor]) -> Loop:
        if len(graph.nodes) > MOST_OPERATORS:
            raise RuntimeError(f"it has more than {MOST_OPERATORS:,} operators")
        rewritten = rewrites.for_compiler(graph, held)
        inputs = [*arguments, *rewritten.held, *rewritten.results]
        key = store.key_of(rewritten.graph, inputs)
        if key not in self._compiled:
            if len(self._compiled) >= MOST_COMPILATIONS:
                raise RuntimeError(f"its graph has changed {MOST_COMPILATIONS} times")
            self._compiled[key] = store.compiled(key, rewritten.graph, inputs, self.name)
        return partial(rewritten.run, self._compiled[key])


def _in_turn(code: Code, calls: list[list[Tensor]]) -> Iterator[Sequence[Tensor]]:
    bare = private.without_autograd_or_casts()  # the graph has both already
    for arguments in calls:
        with bare:
            results = code(*arguments)
        yield results
