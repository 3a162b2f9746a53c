"""Thin linear layers, written as the products that a CPU computes fastest for their shapes."""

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

    def compile(self, graph: fx.GraphModule, example: list[Any]) -> Any:
        rewrite_linear_layers(graph)
        self.options |= OPTIONS
        return super().compile(graph, example)


def rewrite_linear_layers(module: fx.GraphModule) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
        result = node.meta["example_value"]
        # Under autocast, the rewritten form would keep another precision.
        if node.kwargs or not result.is_cpu or result.dtype != torch.float32:
            continue
        shape = node.args[1].meta["example_value"].shape
        if len(shape) == 2 and (shape[0] < FEW_OUTPUTS or shape[1] < FEW_INPUTS):
            with graph.inserting_before(node):
                given: Any = fx.map_arg(node.args, lambda each: cast(Any, fx.Proxy(each)))
                rewritten = thin_linear(shape[0], *given)
            node.replace_all_uses_with(rewritten.node)
            graph.erase_node(node)
    module.recompile()


def thin_linear(outputs: int, values: Any, weight: Any, bias: Any = None) -> Any:
    """``values @ weight.T + bias``, for a layer with few outputs or else with few inputs."""
    if outputs < FEW_OUTPUTS:
        # As a sum, it and its gradients fuse with their neighbours.
        product = (values.unsqueeze(-2) * weight).sum(-1)
    else:
        # The weight's gradient takes this layout too, in which BLAS is up to six times as fast.
        product = values @ weight.t().contiguous()
    return product if bias is None else product + bias
