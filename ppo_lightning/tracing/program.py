"""A function of tensors that is traced once, and then run as a graph."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lightning.errors import first_line
from ppo_lightning.runtime import randomness
from ppo_lightning.tracing import nests, private, rewrites
from ppo_lightning.tracing.modes import Builder, Loop, Mode
from ppo_lightning.tracing.recorder import IMPOSSIBLE, Recorder, is_tracing
from ppo_lightning.tracing.watch import Watch

log = logging.getLogger(__name__)
#: Each holds on to what it read, so old ones are let go.
MOST_TRACES = 16
_type_of = attrgetter("shape", "dtype")


class Trace(NamedTuple):
    loop: Loop
    #: The places of the arguments' tensors that the graph reads.
    reads: list[int]
    #: What makes the result, and the place of each of its tensors among those and the graph's.
    build: nests.Build
    sources: list[int]
    #: All else that it has read: Python's values, and tensors with their addresses.
    watch: Watch
    found: list[Tensor]
    addresses: list[int]

    def is_current(self) -> bool:
        is_in_place = list(map(Tensor.data_ptr, self.found)) == self.addresses
        return is_in_place and self.watch.is_unchanged()

    def run(self, shared: list[Tensor], rows: Iterable[Sequence[Tensor]]) -> Iterator[Any]:
        given = [[*shared, *map(Tensor.contiguous, row)] for row in rows]
        calls = [[each[at] for at in self.reads] for each in given]
        for known, made in zip(given, self.loop(calls), strict=True):
            known += made
            yield self.build(map(known.__getitem__, self.sources))


class Program:
    """Gives what ``function`` would, from a graph that is traced again whenever Python changes.

    Arguments and results may be nests of ``TensorDict``, dict, tuple and list. Their tensors are
    the graph's inputs and outputs. The function may write into tensors that it finds in other
    objects, such as weights. One that a graph cannot stand in for is run as it is, from then on.

    Args:
        name: What messages call it.
        on_obstacle: Is told why it will be run as it is, and whether no graph could ever do.
            Without it, the program does not say when it falls back.

    Attributes:
        obstacle: Why it is run as it is, if it is.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        mode: Mode,
        name: str,
        on_obstacle: Callable[[str, bool], None] | None = None,
    ) -> None:
        self.function, self.on_obstacle = function, on_obstacle
        self.builder = Builder(mode, name, is_quiet=on_obstacle is None)
        self.obstacle: str | None = None
        self._traces: dict[Hashable, Trace] = {}

    @property
    def mode(self) -> Mode:
        return self.builder.mode

    def __call__(self, *arguments: Any) -> Any:
        (result,) = self.each(arguments, [()])
        return result

    def each(self, shared: Sequence[Any], rows: Iterable[Sequence[Tensor]]) -> Iterator[Any]:
        """Yields ``function(*shared, *row)`` for each row in turn, with one check for changes."""
        if self.obstacle or is_tracing():
            for row in rows:
                yield self.function(*shared, *row)
            return
        given: list[Tensor] = []
        outline = nests.flatten(tuple(shared), given)
        form = outline, private.casts(), torch.is_grad_enabled(), *_types(given)
        given = list(map(Tensor.contiguous, given))
        for kind, (first, *rest) in groupby(rows, _types):
            trace, result = self._trace_for((form, *kind), (*shared, *first))
            if trace is None:
                yield result
                yield from self.each(shared, rest)
            else:
                yield from trace.run(given, [first, *rest])

    def _trace_for(self, key: Hashable, arguments: tuple[Any, ...]) -> tuple[Trace | None, Any]:
        """A current trace; or else None, and the result of a call as it is."""
        if self.obstacle:
            return None, self.function(*arguments)
        trace, result = self._traces.get(key), None
        if trace is None or not trace.is_current():
            trace, result = self._trace(arguments)
            if trace is not None:
                self._traces = dict([*self._traces.items(), (key, trace)][-MOST_TRACES:])
        return trace, result

    def _trace(self, arguments: tuple[Any, ...]) -> tuple[Trace | None, Any]:
        """The call that is recorded is a real one. It is undone, unless it cannot be traced."""
        given: list[Tensor] = []
        outline = nests.flatten(arguments, given)
        watch = Watch(self.function, *private.GLOBAL_HOOKS, *nests.constants(outline))
        if watch.obstacle:
            self._give_up(watch.obstacle, is_certain=False)
            return None, self.function(*arguments)
        given = [each.detach().contiguous() for each in given]  # and no two are one object
        recorder, undo_draws = Recorder(given), randomness.marked()
        failure = None
        try:
            with recorder.recording():
                result = self.function(*nests.builder(outline)(iter(given)))
        except Exception as error:  # it may be the recording that it cannot bear
            recorder.undo()
            undo_draws()
            failure = first_line(error)
        if failure is not None:
            result = self.function(*arguments)
            self._give_up(f"tracing failed ({failure})", is_certain=False)
            return None, result
        if obstacle := recorder.obstacle or _effect(watch, recorder) or _hiding(result, outline):
            self._give_up(f"a component {obstacle}", obstacle in IMPOSSIBLE)
            return None, result
        recorder.undo()
        undo_draws()

        returned: list[Tensor] = []
        outline = nests.flatten(result, returned)
        places = {id(each): at for at, each in enumerate(given)}
        made = list({id(each): each for each in returned if id(each) not in places}.values())
        places |= {id(each): at for at, each in enumerate(made, len(given))}
        recorder.finish(made)
        reads, held = rewrites.prune(recorder.graph, len(given), recorder.held)
        loop = self.builder.loop(recorder.graph, [given[at] for at in reads], held)
        sources, found = [places[id(each)] for each in returned], recorder.found
        addresses = list(map(Tensor.data_ptr, found))
        return Trace(loop, reads, nests.builder(outline), sources, watch, found, addresses), None

    def _give_up(self, obstacle: str, is_certain: bool) -> None:
        log.debug("The %s runs eagerly, since %s.", self.builder.name, obstacle)
        self.obstacle, self._traces = obstacle, {}
        if self.on_obstacle is not None:
            self.on_obstacle(obstacle, is_certain)


def _types(tensors: Iterable[Tensor]) -> list[Hashable]:
    return list(map(_type_of, tensors))


def _hiding(result: Any, given: Hashable) -> str | None:
    is_seen_through = nests.objects(nests.flatten(result, [])) <= nests.objects(given)
    return None if is_seen_through else "returns an object that is neither a tensor nor a nest"


def _effect(watch: Watch, recorder: Recorder) -> str | None:
    if not watch.is_unchanged():
        return "changes Python's state"
    if recorder.sets_a_generator:
        return "sets the state of torch's generator"
    if any(id(tensor) not in watch.tensors for tensor in recorder.found):
        return "reads a tensor that it does not keep in an attribute"
    return None
