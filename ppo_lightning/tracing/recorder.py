"""Recording the operators that one real call runs, its backward pass included, as an FX graph.

``make_fx`` does this too, but takes a second where this takes a tenth. That is what lets a run
trace again whenever it is in doubt, and name a stored program by its graph.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from ppo_lightning.tracing import private

aten = torch.ops.aten
#: They hand a tensor's values to Python, and the dispatcher does not see it.
READS = {"tolist", "numpy", "__array__", "__repr__", "__format__", "__reduce_ex__", "__dlpack__"}
READS |= {"apply_", "map_", "_pack_padded_sequence"}
#: Nor does it see these where they fill a new tensor, as in ``torch.Tensor([loss])``.
NUMBERS = {"__float__", "__int__", "__index__", "__bool__"}
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
#: Their schemas do not say that they write.
BATCH_NORMS = {aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm}
#: Torch's own functions reshape their results in place. The graph makes a view instead.
RESHAPES = {
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.transpose_.default: aten.transpose.int,
    aten.t_.default: aten.t.default,
    aten.detach_.default: aten.detach.default,
}
#: No graph of fixed shapes could do these.
IMPOSSIBLE = READS_VALUES, SELECTS = "reads a tensor's values in Python", "selects by a mask"
_tracing = ContextVar("tracing", default=False)


def is_tracing() -> bool:
    """Whether this call is being recorded."""
    return _tracing.get()


class Value(NamedTuple):
    """What a node gave when it was recorded. It is the node's ``meta["value"]``."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    memory: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Value":
        memory = tensor.untyped_storage().data_ptr() or id(tensor)  # an empty one has no address
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, memory)


def size_of(node: fx.Node) -> int:
    """How many numbers it gave when it was recorded; 0 for a node that a rewrite has added."""
    return int(node.meta["value"].shape.numel()) if "value" in node.meta else 0


class Recorder(private.DispatchMode):
    """Builds ``graph`` as operators run. It never stops them; it only notes an ``obstacle``.

    The graph's inputs are the arguments, and then the memory of each tensor that the function
    found elsewhere, such as weights. Tensors that share memory are views of one input.
    """

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.obstacle: str | None = None
        #: Whether a generator was set between draws, as ``checkpoint`` does to repeat them.
        self.sets_a_generator = False
        self._generators = _generator_states()
        #: The further inputs, and the tensors that were found in them.
        self.held: list[Tensor] = []
        self.found: list[Tensor] = []
        self._written: set[int] = set()
        # Tensors are kept alive, or a later one could have the same id or address.
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._inputs: dict[int, fx.Node] = {}
        self._made: set[int] = set()
        #: Memory that was computed from Python's numbers alone, which Python may read back.
        self._constant: set[int] = set()
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        for argument in arguments:
            self._note(argument, self._placeholder())
        self._given, self._made = self._made, set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _tracing.set(True)
        torch.clear_autocast_cache()  # or an earlier cast of a weight would stand in for it
        try:
            with private.as_if_compiling(), _Reads(self), self:
                yield
            self._check_generators()
        finally:
            torch.clear_autocast_cache()
            _tracing.reset(token)

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def finish(self, results: Sequence[Tensor]) -> None:
        self.graph.output([self._node(result) for result in results])
        fresh = self._written | {Value.of(result).memory for result in results}
        for node in self.graph.nodes:
            if "value" in node.meta:  # whether each call needs one of its own
                node.meta["is_fresh"] = node.meta["value"].memory in fresh

    def undo(self) -> None:
        """Put back what the call wrote into tensors that it found."""
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle is None and (obstacle := _obstacle(op, args, kwargs)):
            self.refuse(obstacle)
        if self.obstacle is not None:
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # made from Python's numbers, as by torch.tensor
            self._note(args[0], self.graph.call_function(aten.clone.default, (self._copy(*args),)))
            self._constant.add(Value.of(args[0]).memory)
            return op(*args)
        is_constant = not draws(op) and self.are_constant(_leaves(args, kwargs, Tensor))
        if is_constant and op is aten._local_scalar_dense.default:
            return op(*args)
        inputs: Any = fx.node.map_aggregate((args, kwargs), self._node)
        recorded = RESHAPES.get(op, op)
        for tensor in private.written_by(recorded, args, kwargs):
            self._before_writing(tensor)
        result = self._run(op, args, kwargs)
        if is_constant and type(result) is Tensor and result.layout == torch.strided:
            self._constant.add(Value.of(result).memory)
        node = self.graph.call_function(recorded, *inputs)
        if isinstance(result, list | tuple):
            for place, part in enumerate(result):
                self._note(part, self.graph.call_function(getitem, (node, place)))
        else:
            self._note(result, node)
        return result

    def are_constant(self, tensors: Iterable[Tensor]) -> bool:
        return self._constant.issuperset(Value.of(tensor).memory for tensor in tensors)

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not draws(op):
            return op(*args, **kwargs)
        self._check_generators()
        result = op(*args, **kwargs)
        self._generators = _generator_states()
        return result

    def _check_generators(self) -> None:
        self.sets_a_generator |= not all(map(torch.equal, self._generators, _generator_states()))

    def _note(self, result: Any, node: fx.Node) -> None:
        if type(result) in (Tensor, nn.Parameter) and result.layout == torch.strided:
            self._nodes[id(result)] = result, node
            node.meta["value"] = value = Value.of(result)
            if value.memory not in self._inputs:
                self._made.add(value.memory)
        elif isinstance(result, Tensor):
            self.refuse("uses a tensor of a special kind")
        elif result is not None:
            self.refuse(READS_VALUES)

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            self._note(value, self._view_of_input(value))
            self.found.append(value)
        return self._nodes[id(value)][1]

    def _view_of_input(self, tensor: Tensor) -> fx.Node:
        memory = Value.of(tensor).memory
        if memory not in self._inputs:
            whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            self._inputs[memory] = self._hold(whole.set_(tensor.untyped_storage()))
        source, start = self._inputs[memory], int(tensor.storage_offset())
        if memory in self._made or source.meta["value"].dtype != tensor.dtype:
            self.refuse("views a tensor's memory in a way that cannot be followed")
        call, shape = self.graph.call_function, list(tensor.shape)
        if not tensor.is_contiguous():
            return call(aten.as_strided.default, (source, shape, list(tensor.stride()), start))
        part = call(aten.slice.Tensor, (source, 0, start, start + tensor.numel()))
        part.meta["value"] = source.meta["value"]._replace(shape=torch.Size([tensor.numel()]))
        return call(aten.view.default, (part, shape))

    def _copy(self, tensor: Tensor) -> fx.Node:
        return self._hold(tensor.detach().clone())

    def _hold(self, tensor: Tensor) -> fx.Node:
        self.held.append(tensor)
        node = self._placeholder()
        node.meta["value"] = Value.of(tensor)
        return node

    def _placeholder(self) -> fx.Node:
        earlier = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_before(earlier[-1].next if earlier else None):
            return self.graph.placeholder(f"input_{len(earlier)}")

    def _before_writing(self, tensor: Tensor) -> None:
        memory = Value.of(tensor).memory
        self._written.add(memory)
        self._constant.discard(memory)
        if memory in self._given:
            self.refuse("writes into its input")
        elif memory in self._inputs:
            self._overwritten.append((tensor.detach(), tensor.detach().clone()))


def draws(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _generator_states() -> list[Tensor]:
    return [each.get_state() for each in (torch.default_generator, *torch.cuda.default_generators)]


def _leaves(args: Sequence[Any], kwargs: dict[str, Any], kind: type) -> list[Any]:
    lists = (each if isinstance(each, list) else [each] for each in (*args, *kwargs.values()))
    return [leaf for each in lists for leaf in each if isinstance(leaf, kind)]


def _obstacle(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    tensors = _leaves(args, kwargs, Tensor)
    if op.namespace != "aten" or (torch.Tag.inplace_view in op.tags and op not in RESHAPES):
        return f"calls {op}"
    if any(type(t) not in (Tensor, nn.Parameter) or t.layout != torch.strided for t in tensors):
        return "uses a tensor of a special kind"
    if _leaves(args, kwargs, torch.Generator):
        return "draws from a generator of its own"
    if op is aten.index.Tensor:
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
            return SELECTS
    elif torch.Tag.dynamic_output_shape in op.tags:
        return f"calls {op}, whose result varies in size"
    if op.overloadpacket in BATCH_NORMS and args[5]:
        return "moves a batch norm's statistics"
    return None


class _Reads(TorchFunctionMode):
    """Notices the ways out of torch that pass no operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        if self.reads(name, [*args, *kwargs.values()]):
            self.recorder.refuse(READS_VALUES)
        elif name == "__set__" and function.__self__.__name__ != "requires_grad":
            self.recorder.refuse(f"assigns to a tensor's {function.__self__.__name__}")
        return function(*args, **kwargs)

    def reads(self, name: str, args: list[Any]) -> bool:
        if name in NUMBERS:
            return not self.recorder.are_constant(args)
        if name in ("__getitem__", "__setitem__"):  # a list among the indices becomes a tensor
            return _lists_tensors(args[1] if isinstance(args[1], tuple) else args[1:2])
        if name == "tensor_split":
            return torch.is_tensor(args[1])
        return name in READS or (name in CONSTRUCTORS and _lists_tensors(args))


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the values to check them. Scattering refuses the same ones."""
    if num_classes < 0:
        return nn.functional.one_hot(input)
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input[..., None], 1)


def _lists_tensors(values: Sequence[Any]) -> bool:
    lists = (value for value in values if isinstance(value, list | tuple))
    return any(any(map(torch.is_tensor, each)) or _lists_tensors(each) for each in lists)
