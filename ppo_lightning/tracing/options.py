"""The settings under which Inductor compiles a graph."""

import platform
from typing import Any

import torch
from torch import fx

from ppo_lightning.tracing.recorder import draws, size_of

aten = torch.ops.aten
OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # torch's own generator, so that every form draws the same numbers
    "pattern_matcher": False,  # it would give a layer's bias back to BLAS
    "size_asserts": False,  # a program is only called with the shapes that it was traced for
    "cpp.use_decompose_tanh": True,
    "cpp.enable_tiling_heuristics": False,  # they leave a first layer unvectorised
    "cpp.enable_floating_point_contract_flag": "fast",  # multiply and add as one instruction
    # Every compiler that can build torch's headers has AVX, and testing for it takes seconds.
    "cpp.vec_isa_ok": True if platform.machine() == "x86_64" else None,
    "aot_inductor.compile_wrapper_opt_level": "Og",  # as fast as O1, and quicker to build
    "aot_inductor.allow_stack_allocation": True,  # for every graph, as a process's first decides
}
#: Joining tensors up to this size is quicker in a kernel than through a view for each part.
SMALL = 2048
#: Tensors up to this size share one block. With larger ones, the heap may grow by a block in each
#: call, since glibc cannot use a freed, aligned block again for another of its size.
POOLED = 2**15
#: Inductor keeps up to this many numbers on the stack, where they need no tensor objects.
ON_STACK = 102_400
#: It does not if the program calls out to torch, as it does for these.
CALLS_OUT = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward}


def options_for(graph: fx.Graph) -> dict[str, Any]:
    operators = [node for node in graph.nodes if node.op == "call_function"]
    joins = [node for node in operators if node.target in (aten.cat.default, aten.stack.default)]
    # One with no recorded value joins the tiles of a product.
    are_small = all("value" in node.meta and size_of(node) <= SMALL for node in joins)
    is_pooled = all(size_of(node) <= POOLED for node in operators) and not _suits_stack(operators)
    return OPTIONS | {"force_pointwise_cat": are_small, "memory_planning": is_pooled}


def _suits_stack(operators: list[fx.Node]) -> bool:
    """A guess, since a pool rules the stack out. A wrong one costs some microseconds a call."""
    # A network stores about as many numbers again as its products give.
    stored = 2 * sum(size_of(node) for node in operators if node.meta.get("is_product"))
    return stored <= ON_STACK and not any(map(_calls_out, operators))


def _calls_out(node: fx.Node) -> bool:
    return draws(node.target) or getattr(node.target, "overloadpacket", None) in CALLS_OUT
