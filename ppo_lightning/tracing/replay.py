"""Running a graph with no compiler: one call of torch for each operator, and nothing between."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

from torch import Tensor, fx

from ppo_lightning.tracing.bindings import quickest

Code = Callable[..., Sequence[Tensor]]


def replayed(graph: fx.Graph, held: Sequence[Tensor]) -> Code:
    """A function of the graph's inputs, but for the last ones, which are ``held``."""
    inputs = graph.find_nodes(op="placeholder")
    arguments = inputs[: len(inputs) - len(held)]
    known: dict[fx.Node, Any] = dict(zip(inputs[len(arguments) :], held, strict=True))
    _compute_ahead(graph, known)
    names: dict[str, Any] = {node.name: value for node, value in known.items()}

    def written(value: Any) -> str:
        if isinstance(value, fx.Node):
            return value.name
        if isinstance(value, list | tuple) and fx.node.map_arg(value, lambda _: None) != value:
            return f"[{', '.join(map(written, value))}]"
        name = f"constant_{len(names)}"
        names[name] = value
        return name

    steps = [node for node in graph.nodes if node.op == "call_function" and node not in known]
    last_use = {used: node for node in graph.nodes for used in node.all_input_nodes}
    lines = [f"def run({', '.join(node.name for node in arguments)}):"]
    for node in steps:
        given = [*map(written, node.args), *(f"{k}={written(v)}" for k, v in node.kwargs.items())]
        lines.append(f"{node.name} = {written(quickest(node.target))}({', '.join(given)})")
        # Memory that is freed at once is used again while it is in the CPU's cache.
        spent = [used for used in node.all_input_nodes if last_use[used] is node]
        lines += [f"del {used.name}" for used in spent if used not in known]
    lines.append(f"return {written(graph.output_node().args[0])}")
    exec("\n    ".join(lines), names)
    code: Code = names["run"]
    return code


def _compute_ahead(graph: fx.Graph, known: dict[fx.Node, Any]) -> None:
    """Add the nodes that are the same in each call: views of what is held, and constants."""
    constants: set[fx.Node] = set()
    for node in graph.nodes:
        sources = node.all_input_nodes
        if node.op != "call_function" or not known.keys() >= set(sources):
            continue
        is_constant = constants.issuperset(sources) and not node.is_impure()
        if _is_view(node) or (is_constant and not node.meta.get("is_fresh", True)):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
            if is_constant:
                constants.add(node)


def _is_view(node: fx.Node) -> bool:
    """Inference mode records ``reshape`` and ``to`` as such, and they may have made a copy."""
    target: Any = node.target
    if target is getitem or not target.is_view:
        return target is getitem
    values = (each.meta.get("value") for each in (node, *node.all_input_nodes))
    return len({value.memory for value in values if value}) <= 1
