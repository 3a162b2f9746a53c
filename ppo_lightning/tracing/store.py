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

import torch
from filelock import FileLock
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, fx

from ppo_lightning.tracing import private
from ppo_lightning.tracing.options import options_for

Compiled = Callable[[list[Tensor]], Sequence[Tensor]]


def key_of(graph: fx.Graph, inputs: Sequence[Tensor]) -> str:
    """A digest of all that the compiler's output depends on."""
    types = [(each.shape, each.stride(), each.dtype, each.device) for each in inputs]
    machine = platform.platform(), sorted(private.cpu_features().items()), torch.get_num_threads()
    settings = torch.__version__, options_for(graph), torch.get_default_dtype()
    described = graph.python_code("self").src, types, machine, settings
    return hashlib.sha256(repr(described).encode()).hexdigest()


def compiled(key: str, graph: fx.Graph, inputs: Sequence[Tensor], name: str) -> Compiled:
    """The stored program of that key, which is built first if there is none."""
    if not all(each.is_cpu for each in inputs):
        # On a GPU, AOTInductor would need the CUDA toolkit. Inductor has a cache of its own.
        code = private.compile_graph(fx.GraphModule({}, graph), list(inputs), options_for(graph))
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
            private.build_program(fx.GraphModule({}, graph), example, options_for(graph), built)
        built.replace(path)  # whole or not at all, if the run is killed
