"""Large matrix products by oneDNN, the library that runs torch's convolutions on a CPU.

Torch gives products to MKL, which uses AVX-512 only on Intel's processors. On AMD's, oneDNN takes
half the time. Torch reaches it by a private operator, as its own compiler does.
"""

from typing import Any

import torch
from torch import Tensor, nn

#: With fewer multiplications, the call costs more than it saves.
LARGE_PRODUCT = 2**23


def is_faster(multiplications: int) -> bool:
    """It rests on the size and the processor, never on the clock, so a seed repeats."""
    return bool(
        multiplications >= LARGE_PRODUCT
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and mkl_leaves_avx512_unused()
    )


def mkl_leaves_avx512_unused() -> bool:
    """Where MKL does use it, oneDNN and tiles are mostly slower."""
    is_amd = bool(torch.cpu.get_capabilities().get("sse4a"))  # which Intel's lack
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(values: Any, weight: Any, bias: Any = None, activation: str = "none") -> Any:
    """``values @ weight.T + bias``, with no gradient. The weight may be a transposed matrix."""
    return torch.ops.mkldnn._linear_pointwise.default(values, weight, bias, activation, [], "")


def is_linear(operator: Any) -> bool:
    """Whether a graph's node is a call of ``linear``."""
    return str(operator) == "mkldnn._linear_pointwise.default"


def _is_eager_on_cpu(values: Tensor) -> bool:
    """Whether nothing records or transforms this call, as exporting does."""
    return (
        not torch.compiler.is_compiling()
        and type(values) is Tensor
        and values.is_cpu
        and not (torch.overrides.has_torch_function([values]) or torch.jit.is_tracing())
        and not torch._C._are_functorch_transforms_active()
    )


class WideLinear(nn.Linear):
    """``nn.Linear``, whose large products on a CPU go to oneDNN."""

    def forward(self, values: Tensor) -> Tensor:
        if (
            _is_eager_on_cpu(values)
            and type(self.weight) is nn.Parameter
            and values.dtype == self.weight.dtype == torch.float32
            and values.ndim == 2
            and not torch.is_autocast_enabled("cpu")
            and is_faster(values.numel() * self.out_features)
        ):
            return _product(values, self.weight, self.bias)
        return super().forward(values)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(values, weight)
        return linear(values, weight if weight.T.is_contiguous() else weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        """In the same products, so that TRPO can differentiate it again."""
        (values, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(slope, weight.T, None) if needed[0] else None,
            _product(slope.T, values.T, None) if needed[1] else None,
            slope.sum(0) if needed[2] else None,
        )


def _product(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = _Product.apply(values, weight, bias)
    return result
