"""Graphs compiled ahead of time by AOTInductor, and kept on disk for later runs.

A program is named after its graph, which each run records from the code as it then is. So no edit,
global or imported helper can leave a run with a stale one.
"""

import hashlib
import platform
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, fx

from ppo_lightning.tracing import private

Compiled = Callable[[list[Tensor]], Sequence[Tensor]]
OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # torch's own generator, so that every form draws the same numbers
    "pattern_matcher": False,  # it would give a layer's bias back to BLAS
    "size_asserts": False,  # a program is only called with the shapes that it was traced for
    "cpp.use_decompose_tanh": True,
    "cpp.enable_tiling_heuristics": False,  # they leave a first layer unvectorised
    "cpp.enable_floating_point_contract_flag": "fast",  # multiply and add as one instruction
}
#: Joining tensors up to this size is quicker in a kernel than through a view for each part.
SMALL = 2048
#: Tensors up to this size share one block. With larger ones, the heap may grow by a block in each
#: call, since glibc cannot use a freed, aligned block again for another of its size.
POOLED = 2**15


def _options(graph: fx.Graph) -> dict[str, Any]:
    joins = (torch.ops.aten.cat.default, torch.ops.aten.stack.default)
    values = (node.meta.get("value") for node in graph.nodes if node.target in joins)
    # One with no recorded value joins the tiles of a product.
    are_small = all(value and value.shape.numel() <= SMALL for value in values)
    computed = (node.meta.get("value") for node in graph.nodes if node.op == "call_function")
    is_pooled = all(value.shape.numel() <= POOLED for value in computed if value)
    return OPTIONS | {"force_pointwise_cat": are_small, "memory_planning": is_pooled}


def key_of(graph: fx.Graph, inputs: Sequence[Tensor]) -> str:
    """A digest of all that the compiler's output depends on."""
    types = [(each.shape, each.stride(), each.dtype, each.device) for each in inputs]
    machine = platform.platform(), sorted(private.cpu_features().items()), torch.get_num_threads()
    settings = torch.__version__, _options(graph), torch.get_default_dtype()
    described = graph.python_code("self").src, types, machine, settings
    return hashlib.sha256(repr(described).encode()).hexdigest()


def compiled(key: str, graph: fx.Graph, inputs: Sequence[Tensor], name: str) -> Compiled:
    """The stored program of that key, which is built first if there is none."""
    if not all(each.is_cpu for each in inputs):
        # On a GPU, AOTInductor would need the CUDA toolkit. Inductor has a cache of its own.
        code = private.compile_graph(fx.GraphModule({}, graph), list(inputs), _options(graph))
        return lambda given: code(*given)
    _keep_freed_memory()
    path = private.compiler_cache() / "ppo_lightning" / f"{key}.pt2"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # runs that start together build it once
        try:
            if path.exists():
                return private.load_program(path)
        except RuntimeError:
            rank_zero_info(f"The stored program for the {name} is damaged.")
        _build(graph, inputs, name, path)
        return private.load_program(path)


def _keep_freed_memory() -> None:
    """Or glibc may give a program's workspace back after each call, and page it in for the next.

    It keeps twice the size of the largest block that it has unmapped, up to 32 MB: see mallopt(3).
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _build(graph: fx.Graph, inputs: Sequence[Tensor], name: str, path: Path) -> None:
    private.require_compiler()
    rank_zero_info(f"Compiling the {name} ({len(graph.nodes)} operators); later runs will load it.")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(torch|copyreg)(\..*)?$")  # about its internals
        example = tuple(each.clone() for each in inputs)
        built = Path(folder, path.name)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
            private.build_program(fx.GraphModule({}, graph), example, _options(graph), built)
        built.replace(path)  # whole or not at all, if the run is killed
