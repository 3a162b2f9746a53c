"""``torch.compile`` for a function that is called many times in a row, on small tensors."""

import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from ppo_lightning.runtime import private


class HeldParameter(Exception):
    """The function read a parameter by a reference of its own, and so not from the one vector."""


class Graph:
    """Compiles ``function(owner, *tensors)``, which returns a tuple of tensors.

    Checking that nothing has changed in Python costs as much as a small network's whole step. So
    after ``recheck`` one call is checked, and later ones of that shape go straight to the code.
    """

    def __init__(
        self,
        function: Any,
        device: torch.device,
        replaced: Sequence[Tensor] = (),
        name: str = "update",
    ) -> None:
        self.name = name
        # Dynamo keeps at most 8 graphs for one code object; a copy gives each run its own 8.
        copy = types.FunctionType(function.__code__.replace(), function.__globals__)
        self.checked = torch.compile(copy, backend=self._backend, fullgraph=True, dynamic=False)
        # Computing tanh from exp takes about a quarter off the step.
        self.options = {"cpp_wrapper": device.type == "cpu", "cpp.use_decompose_tanh": True}
        self.replaced = set(replaced)
        #: Once this is set, compiling again is announced.
        self.settled = False
        self._latest: tuple[Callable[..., Any], Sequence[Any], Sequence[Any]] | None = None
        self._shortcuts: dict[torch.Size, Callable[..., Any]] = {}
        self._compiled_anew = True

    def recheck(self) -> None:
        """Anything that the function reads, other than tensors' contents, may have changed."""
        self._shortcuts.clear()

    def __call__(self, owner: Any, *tensors: Tensor) -> Sequence[Tensor]:
        if shortcut := self._shortcuts.get(tensors[0].shape):
            return shortcut(tensors)
        self._compiled_anew = False
        result: Sequence[Tensor] = self.checked(owner, *tensors)
        assert self._latest is not None
        (code, inputs, outputs), self._latest = self._latest, None
        # A function that changes Python state compiles on every call, or has further outputs.
        if not self._compiled_anew and list(map(id, outputs)) == list(map(id, result)):
            self._shortcuts[tensors[0].shape] = _with_new(tensors, code, inputs)
        return result

    def compile(self, graph: torch.fx.GraphModule, example: list[Any]) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch(\..*)?$")  # about its own internals
            return private.compile_graph(graph, example, self.options)

    def _backend(self, graph: torch.fx.GraphModule, example: list[Any]) -> Callable[..., Any]:
        if any(isinstance(value, Tensor) and value in self.replaced for value in example):
            raise HeldParameter
        if self.settled:
            rank_zero_info(
                f"Compiling the {self.name} again, since a value that it reads has changed."
            )
            self.settled = False
        self._compiled_anew = True
        code = self.compile(graph, example)

        def remember(*inputs: Any) -> Any:
            outputs = code(*inputs)
            self._latest = code, inputs, outputs
            return outputs

        return remember


def _with_new(
    tensors: Sequence[Tensor], code: Callable[..., Any], inputs: Sequence[Any]
) -> Callable[..., Any]:
    """A call of ``code`` on ``inputs``, with others in place of ``tensors``."""
    given = list(inputs)
    places = [
        (at, which)
        for at, value in enumerate(given)
        for which, tensor in enumerate(tensors)
        if value is tensor
    ]

    def call(new: Sequence[Tensor]) -> Any:
        for at, which in places:
            given[at] = new[which]
        return code(*given)

    return call
