"""Rewrites of a recorded graph. Each gives the same results, up to rounding."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from ppo_lightning.tracing import kernels, private, products
from ppo_lightning.tracing.recorder import draws, size_of

aten = torch.ops.aten
#: The operators whose second operand may be a number, each with its form for a tensor.
ARITHMETIC = {op.Scalar: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div, aten.rsub)}
ARITHMETIC |= {op: op for op in ARITHMETIC.values()}
#: Each takes a second or two to compile, and a recurrent layer has some for every step.
MOST_TILED = 16
#: Storing a scalar costs about as much as computing it for this many numbers.
MANY = 2048
Rewritten = tuple[fx.Graph, list[Tensor]]


class InPlace(NamedTuple):
    """A graph that returns nothing. Its inputs are the arguments, ``held``, and ``results``."""

    graph: fx.Graph
    held: list[Tensor]
    #: Those of ``held`` that need new uniform draws for each call.
    drawn: list[Tensor]
    results: list[Tensor]

    def run(self, code: Callable[..., Any], calls: list[list[Tensor]]) -> list[list[Tensor]]:
        """All results are made first. Between the calls, they would split the heap."""
        results = [list(map(torch.empty_like, self.results)) for _ in calls]
        # Tensors are cheaper to make in inference mode, and none that the code makes is kept.
        with private.without_autograd_or_casts(), torch.inference_mode():
            for arguments, own in zip(calls, results, strict=True):
                for numbers in self.drawn:
                    numbers.uniform_()
                code([*arguments, *self.held, *own])
        return results


def prune(
    graph: fx.Graph, arguments: int, held: Sequence[Tensor]
) -> tuple[list[int], list[Tensor]]:
    """Drop what no result needs. Return the places of the arguments left, and what is held."""
    for node in list(graph.nodes):
        if _changes_nothing(node):
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.t.default and node.all_input_nodes[0].target is aten.t.default:
            node.replace_all_uses_with(node.all_input_nodes[0].args[0])
        elif node.target is aten.ones_like.default and not node.meta["value"].shape:
            # A backward pass begins with this, and its first steps are then constants too.
            value = node.meta["value"]
            node.target, node.args = aten.ones.default, ([],)
            node.kwargs = {"dtype": value.dtype, "device": value.device}
    graph.eliminate_dead_code()
    used = []
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        if node.users:
            used.append(place)
        else:
            graph.erase_node(node)
    return [at for at in used if at < arguments], [
        held[at - arguments] for at in used if at >= arguments
    ]


def for_replay(graph: fx.Graph, held: list[Tensor]) -> Rewritten:
    """Torch makes a tensor of a number at each call, which costs as much as a small sum."""
    graph = _copy(graph)
    _replace(graph, products.for_replay)
    return graph, held + _lift_numbers(graph, (int, float))


def for_compiler(graph: fx.Graph, held: list[Tensor]) -> InPlace:
    """With its floats as an input, one program serves every discount and every weight."""
    graph = _copy(graph)
    held = held + _lift_numbers(graph, (float,))
    drawn, results = _lift_draws(graph), _lift_results(graph)
    _store_scalars(graph)
    for node in graph.nodes:
        node.meta["is_product"] = node.target in products.PRODUCTS
    if sum(map(products.is_tiled, graph.nodes)) <= MOST_TILED:
        _replace(graph, products.as_kernels)
    _replace(graph, products.for_compiler)
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        node.name = node.target = f"given_{place}"  # so that unread arguments make no new program
    return InPlace(graph, held + drawn, drawn, results)


def _copy(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _changes_nothing(node: fx.Node) -> bool:
    if node.target in (aten.detach.default, aten.alias.default):
        return True
    is_reshape = node.target in (aten.view.default, aten.expand.default, aten._unsafe_view.default)
    return is_reshape and node.meta["value"].shape == node.all_input_nodes[0].meta["value"].shape


def _replace(graph: fx.Graph, rule: Callable[..., fx.Proxy | None]) -> None:
    """``rule`` gets each node and its operands, and may compute its result in another way."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    for node in list(graph.nodes):
        value = node.meta.get("value")
        if value and value.device.type == "cpu" and value.dtype == torch.float32:
            operands: Any = fx.map_arg(node.args, lambda each: fx.Proxy(each, tracer))  # type: ignore[arg-type,return-value]
            with graph.inserting_before(node):
                other = None if node.kwargs else rule(node, *operands)
            if other is not None:
                other.node.meta = node.meta
                node.replace_all_uses_with(other.node)
                graph.erase_node(node)
    graph.eliminate_dead_code()


def _lift_numbers(graph: fx.Graph, kinds: tuple[type, ...]) -> list[Tensor]:
    """Read the numbers in float32 arithmetic from one more input, which is returned."""
    nodes = [
        node
        for node in graph.nodes
        if node.target in ARITHMETIC and len(node.args) == 2  # a tensor's alpha is a keyword
        if type(node.args[1]) in kinds and _is_cpu_float32(node)
    ]
    if not nodes:
        return []
    numbers = torch.tensor([node.args[1] for node in nodes], dtype=torch.float32)
    with graph.inserting_before(_first_operator(graph)):
        source = graph.placeholder("numbers")
    for place, node in enumerate(nodes):
        with graph.inserting_before(node):
            node.update_arg(1, graph.call_function(aten.select.int, (source, 0, place)))
        node.target = ARITHMETIC[node.target]
    return [numbers]


def _store_scalars(graph: fx.Graph) -> None:
    """Inductor would compute a scalar again for each vector that it is applied to."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    for node in [each for each in graph.nodes if _is_pointwise(each) and size_of(each) >= MANY]:
        for scalar in filter(_is_computed_scalar, node.all_input_nodes):
            with graph.inserting_before(node):  # no earlier, as a view may yet be written into
                stored = kernels.stored_scalar(fx.Proxy(scalar, tracer), scalar.meta["value"].shape)
            stored.node.meta = scalar.meta
            node.replace_input_with(scalar, stored.node)


def _is_computed_scalar(node: fx.Node) -> bool:
    source = node
    while source.target is getitem or getattr(source.target, "is_view", False):
        source = source.all_input_nodes[0]
    return size_of(node) == 1 and _is_cpu_float32(node) and _is_pointwise(source)


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _lift_results(graph: fx.Graph) -> list[Tensor]:
    """Write results into further inputs, and return a blank tensor for each.

    AOTInductor would return a result from the stack in memory that the next call writes over.
    """
    output, blanks = graph.output_node(), []
    for result in cast(list[fx.Node], output.args[0]):
        value = result.meta["value"]
        blanks.append(torch.empty(value.shape, dtype=value.dtype, device=value.device))
        with graph.inserting_before(_first_operator(graph)):
            blank = graph.placeholder("result")
        with graph.inserting_before(output):
            graph.call_function(aten.copy_.default, (blank, result))
    output.args = ([],)
    return blanks


def _lift_draws(graph: fx.Graph) -> list[Tensor]:
    """Read uniform draws from one more input, since each would cut a fused kernel in two.

    A CPU's generator gives one long draw the numbers of several short ones.
    """
    nodes = [node for node in graph.nodes if draws(node.target)]
    if not nodes or not all(n.target is aten.rand.default and _is_cpu_float32(n) for n in nodes):
        return []
    sizes = list(map(size_of, nodes))
    with graph.inserting_before(_first_operator(graph)):
        whole = graph.placeholder("drawn")
    start = 0
    for node, size in zip(nodes, sizes, strict=True):
        with graph.inserting_before(node):
            part = graph.call_function(aten.slice.Tensor, (whole, 0, start, start + size))
        node.target, node.args, node.kwargs = aten.view.default, (part, node.args[0]), {}
        start += size
    return [torch.empty(sum(sizes), dtype=torch.float32, device="cpu")]


def _first_operator(graph: fx.Graph) -> fx.Node:
    first: fx.Node = next(node for node in graph.nodes if node.op != "placeholder")
    return first


def _is_cpu_float32(node: fx.Node) -> bool:
    value = node.meta.get("value")
    return bool(value and value.device.type == "cpu" and value.dtype == torch.float32)
