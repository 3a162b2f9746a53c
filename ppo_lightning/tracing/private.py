"""The private names of torch and TensorDict that tracing uses, with the need that each meets."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, fx, nn
from torch.distributions import Distribution
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode

#: Sees each operator that runs, below autograd and autocast.
DispatchMode = TorchDispatchMode
#: What torch keeps in each layer's ``__dict__``.
MODULE_FIELDS = set(vars(nn.Module())) - {"training"}
#: Hooks that every layer calls.
GLOBAL_HOOKS = modules._global_forward_pre_hooks, modules._global_forward_hooks
_Key = torch._C.DispatchKey
_SKIPPED = torch._C.DispatchKeySet(_Key.ADInplaceOrView)
for _key in (_Key.AutogradFunctionality, _Key.AutocastCPU, _Key.AutocastCUDA, _Key.AutocastMPS):  # type: ignore[attr-defined]
    _SKIPPED = _SKIPPED.add(_key)


def registered_in(layer: nn.Module) -> tuple[dict[Any, Any], ...]:
    hooks = layer._forward_pre_hooks, layer._forward_hooks
    return layer._parameters, layer._buffers, layer._modules, *hooks


def entries_of(batch: TensorDict) -> dict[str, Any]:
    """Its own dict, which shows a later change."""
    entries: dict[str, Any] = batch._tensordict
    return entries


def unchecked_batch(entries: dict[str, Any], shape: torch.Size, device: Any) -> TensorDict:
    """The constructor checks each entry, which costs more than a small graph."""
    return TensorDict._new_unsafe(entries, shape, device, nested=False)


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for place, formal in enumerate(op._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            given = args[place] if place < len(args) else kwargs.get(formal.name)
            yield from filter(torch.is_tensor, given if isinstance(given, list) else [given])


def bare(op: Any) -> Any:
    """An operator without its wrapper in Python."""
    return getattr(op, "_op", op)


def without_autograd_or_casts() -> AbstractContextManager[None]:
    """As quick as inference mode, whose tensors a later backward pass could not use."""
    return torch._C._ExcludeDispatchKeyGuard(_SKIPPED)


def casts() -> Hashable:
    """The state of autocast, on any device."""
    if not torch._C._is_any_autocast_enabled():
        return None
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@contextmanager
def as_if_compiling() -> Iterator[None]:
    """The two switches by which ``torch.compile`` has libraries skip checks that read values."""
    before = Distribution._validate_args, torch.compiler._is_compiling_flag
    Distribution._validate_args, torch.compiler._is_compiling_flag = False, True
    try:
        yield
    finally:
        Distribution._validate_args, torch.compiler._is_compiling_flag = before


def cpu_features() -> dict[str, Any]:
    """The compiler writes code for the very CPU that it runs on."""
    return dict(torch.cpu.get_capabilities())


def compiler_cache() -> Path:
    """Torch's own folder for compiled code, which ``TORCHINDUCTOR_CACHE_DIR`` moves."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def require_compiler() -> None:
    """Inductor itself would find that there is none only after seconds of work."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()


def compile_graph(graph: fx.GraphModule, example: list[Any], options: dict[str, Any]) -> Any:
    """Inductor's code itself, which ``torch.compile`` hands out only behind Dynamo's checks."""
    from torch import _inductor

    return _inductor.compile(graph, example, options)


def in_memory(tensor: Any, strides: list[int]) -> Any:
    """Has Inductor write a tensor out, with its strides in the order of these."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order(tensor, strides)


def build_program(
    graph: fx.GraphModule, example: tuple[Tensor, ...], options: dict[str, Any], path: Path
) -> None:
    """``aoti_compile_and_package`` would have ``torch.export`` trace the graph once more."""
    from torch import _inductor
    from torch._inductor.package import package_aoti

    settings = options | {"aot_inductor.package": True}
    if hasattr(_inductor.config.aot_inductor, "enable_line_tables"):  # older versions lack it
        settings["aot_inductor.enable_line_tables"] = False
    files: Any = _inductor.aot_compile(graph, example, options=settings)
    package_aoti(str(path), files)


def load_program(path: Path) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """``aoti_load_package`` would import the compiler, and parse a nest at each call."""
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).boxed_run
