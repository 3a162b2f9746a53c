"""Small linear layers, written as the products that a CPU computes fastest for their shapes."""

from typing import Any, cast

import torch
from torch import fx

from ppo_lightning.runtime.graph import Graph

FEW_OUTPUTS = 8
FEW_INPUTS = 32
OPTIONS: dict[str, Any] = {
    "cpp.enable_floating_point_contract_flag": "fast",  # multiply and add as one instruction
    "size_asserts": False,  # Dynamo has checked the shapes
}


class NetworkGraph(Graph):
    """A ``Graph`` for small networks, whose first and last layers are too thin for BLAS."""

    #: A layer that takes no more multiplications than this is computed without BLAS.
    few_products = 0

    def compile(self, graph: fx.GraphModule, example: list[Any]) -> Any:
        if rewrite_linear_layers(graph, self.few_products):
            self.options["pattern_matcher"] = False  # it would give the bias back to BLAS
        self.options |= OPTIONS
        return super().compile(graph, example)


class FusedGraph(NetworkGraph):
    """One CPU kernel, for tensors so small that a call into torch outweighs its arithmetic."""

    few_products = 2**16

    def compile(self, graph: fx.GraphModule, example: list[Any]) -> Any:
        self.options["force_pointwise_cat"] = True  # or stacking makes a view for each input
        return super().compile(graph, example)


def rewrite_linear_layers(module: fx.GraphModule, few_products: int = 0) -> bool:
    """Return whether there was any to rewrite."""
    graph, found = module.graph, False
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
        result = node.meta["example_value"]
        # Under autocast, the rewritten form would keep another precision.
        if node.kwargs or not result.is_cpu or result.dtype != torch.float32:
            continue
        shape = node.args[1].meta["example_value"].shape
        if len(shape) == 2:
            small = result.numel() * shape[1] <= few_products
            with graph.inserting_before(node):
                given: Any = fx.map_arg(node.args, lambda each: cast(Any, fx.Proxy(each)))
                rewritten = linear(shape, small, *given)
            node.replace_all_uses_with(rewritten.node)
            graph.erase_node(node)
            found = True
    module.recompile()
    return found


def linear(shape: torch.Size, small: bool, values: Any, weight: Any, bias: Any = None) -> Any:
    """``values @ weight.T + bias``. Sums, and the bias, fuse with their neighbours."""
    outputs, inputs = shape
    if outputs < FEW_OUTPUTS:
        product = (values.unsqueeze(-2) * weight).sum(-1)
    elif small:
        product = (values.unsqueeze(-1) * weight.t().contiguous()).sum(-2)
    elif inputs < FEW_INPUTS:
        # The weight's gradient takes this layout too, in which BLAS is up to six times as fast.
        product = values @ weight.t().contiguous()
    else:
        product = values @ weight.t()
    return product if bias is None else product + bias
