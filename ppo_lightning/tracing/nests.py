"""Taking the tensors out of nested values, and putting others in their places."""

from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from typing import Any

from tensordict import NonTensorData, TensorDict
from torch import Tensor

from ppo_lightning.tracing import private

TENSOR = ("tensor",)
#: Makes a nest, with the next tensors in its places.
Build = Callable[[Iterator[Tensor]], Any]


def flatten(value: Any, tensors: list[Tensor]) -> Hashable:
    """Add its tensors to the list, and return all else about it, as ``builder`` takes it."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return TENSOR
    if type(value) is TensorDict:
        entries = private.entries_of(value)
        parts = tuple([flatten(part, tensors) for part in entries.values()])
        return "batch", parts, tuple(entries), value.batch_size, value.device
    if type(value) is dict:
        return "dict", tuple([flatten(part, tensors) for part in value.values()]), tuple(value)
    if type(value) in (tuple, list) and not _is_plain(value):
        kind: Any = type(value)
        return "sequence", tuple([flatten(part, tensors) for part in value]), kind
    return "constant", Constant(value)


def builder(outline: Any) -> Build:
    if outline is TENSOR:
        return next
    kind, inner, *details = outline
    if kind == "constant":
        return lambda _: inner.value
    parts = list(map(builder, inner))
    if kind == "sequence":
        return lambda tensors: details[0]([part(tensors) for part in parts])

    def entries(tensors: Iterator[Tensor]) -> dict[Any, Any]:
        return {key: part(tensors) for key, part in zip(details[0], parts, strict=True)}

    if kind == "dict":
        return entries
    return lambda tensors: private.unchecked_batch(entries(tensors), *details[1:])


def constants(outline: Any) -> list[Any]:
    """The values in it that are neither tensors nor nests."""
    if outline is TENSOR:
        return []
    kind, inner, *_ = outline
    return [inner.value] if kind == "constant" else [*chain(*map(constants, inner))]


def objects(outline: Any) -> set[int]:
    """The ids of those that are not plain data either, and so may hide tensors."""
    return {id(value) for value in constants(outline) if Constant(value).key == id(value)}


class Constant:
    """Equal to another that holds the same object, or the same plain data."""

    def __init__(self, value: Any) -> None:
        self.value = value
        data = value.data if isinstance(value, NonTensorData) else value
        self.key = repr(data) if _is_plain(data) else id(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def _is_plain(data: Any) -> bool:
    if type(data) in (tuple, list):
        return all(map(_is_plain, data))
    return data is None or type(data) in (bool, int, float, str)
