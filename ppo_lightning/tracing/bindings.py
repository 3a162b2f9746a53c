"""The quickest way to call an operator from Python.

``torch.mul`` takes half a microsecond less than ``aten.mul.Tensor``, which is a third of its time
on small tensors. Only operators whose function takes the same arguments are listed.
"""

from collections.abc import Callable
from typing import Any

import torch

from ppo_lightning.tracing import private

FUNCTIONS = """
    abs.default add.Tensor addmm.default cat.default clamp.default clamp.Tensor div.Tensor eq.Tensor
    exp.default ge.Tensor gt.Tensor index_select.default le.Tensor log.default logical_and.default
    lt.Tensor max.default maximum.default mean.default minimum.default mm.default mul.Tensor
    ne.Tensor neg.default pow.Tensor_Scalar select.int sigmoid_.default sqrt.default squeeze.dim
    stack.default sub.Tensor sum.dim_IntList t.default unbind.int unsqueeze.default where.self
"""
METHODS = "copy_.default expand.default lerp_.Tensor masked_fill_.Scalar view.default"
BINDINGS: dict[Any, Callable[..., Any]] = {
    getattr(getattr(torch.ops.aten, name), overload): getattr(owner, name)
    for owner, operators in ((torch, FUNCTIONS), (torch.Tensor, METHODS))
    for name, overload in (operator.split(".") for operator in operators.split())
}


def quickest(operator: Any) -> Any:
    return BINDINGS.get(operator) or private.bare(operator)
