"""A small network's products, activations and norms, in the forms that a CPU computes fastest."""

import math
from functools import reduce
from typing import Any

import torch
from torch import fx

from ppo_lightning.runtime import onednn
from ppo_lightning.tracing import kernels
from ppo_lightning.tracing.recorder import size_of

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default)
#: A product with a side this short, or with so few multiplications, fuses with its neighbours.
THIN, FEW_PRODUCTS = 8, 2**16
#: BLAS is several times as slow where a result with fewer columns than this is its long side.
NARROW = 32
#: A weight's gradient of this size does not repay the copy that oneDNN needs.
SMALL_GRADIENT = 64 * 64
#: From this many numbers on, oneDNN's tanh repays its call, however small the layer's product.
LONG_TANH = 2**15
#: Inductor sums more numbers than this in a cascade, which is five times as slow.
PLAIN_SUM, MOST_PARTS = 4096, 8
#: Torch gives a convolution of single pixels to oneDNN only with this many images.
IMAGES = 16


def for_replay(node: fx.Node, *operands: Any) -> Any:
    if node.target is aten.tanh.default:
        return _tanh(*operands)
    if node.target is aten.mm.default and _is_narrow_gradient(node):
        return _transposed(*operands)
    if node.target not in PRODUCTS or not (_is_large(node) or _feeds_long_tanh(node)):
        return None
    *bias, left, right = operands
    rows, columns = node.meta["value"].shape
    if any(each.node.meta["value"].shape != (columns,) for each in bias):
        return None
    if not _is_transposed(left):
        return onednn.linear(left, _t(right), *bias)
    if bias or rows * columns <= SMALL_GRADIENT:
        return None
    if rows <= columns:  # oneDNN copies its first operand, so that is the smaller
        return onednn.linear(left, _t(right))
    return _contiguous(_t(onednn.linear(_t(right), left)))


def _tanh(values: Any) -> Any:
    """Of a layer's outputs. Torch's own can take seven times as long as its sigmoid."""
    layer, tracer = values.node, values.tracer
    # It computes the layer again, so nothing may come between that could write into it.
    if onednn.is_linear(layer.target) and layer.next.target is aten.tanh.default:
        given: Any = fx.map_arg(layer.args[:3], lambda each: fx.Proxy(each, tracer))  # type: ignore[arg-type,return-value]
        return onednn.linear(given[0], given[1], given[2], "tanh")
    if layer.target not in PRODUCTS:
        return None
    half = aten.sigmoid_.default(aten.add.Tensor(values, values))
    minus_one = tracer.create_proxy(
        "call_function", aten.full.default, ([], -1.0), {"dtype": torch.float32}
    )
    minus_one.node.meta["is_fresh"] = False
    return aten.add.Tensor(minus_one, half, alpha=2)


def as_kernels(node: fx.Node, *operands: Any) -> Any:
    """For the compiler, before ``for_compiler`` takes the products that are left."""
    if node.target is aten.tanh.default and _is_layer(operands[0].node):
        return kernels.tanh(operands[0], *node.meta["value"].shape)
    if not is_tiled(node):
        return None
    *bias, left, right = operands
    rows, inner, columns = _sizes(node)
    if columns % kernels.WIDTH == 0:
        product = kernels.product(left, right, (rows, inner, columns), _is_transposed(left))
    else:  # a first layer's gradient, whose long side is its rows
        turned = kernels.product(_t(right), _t(left), (columns, inner, rows), True)
        product = _contiguous(_t(turned))
    node.meta["is_tiled"] = True
    return aten.add.Tensor(product, *bias) if bias else product


def _is_layer(node: fx.Node) -> bool:
    return node.target in PRODUCTS or node.meta.get("is_tiled", False)


def is_tiled(node: fx.Node) -> bool:
    if node.target not in PRODUCTS or _fuses(node):
        return False
    rows, inner, columns = _sizes(node)
    left: Any = node.args[-2]
    if left.meta["value"].strides[0] == 1:  # a weight's gradient
        return any(kernels.can_tile(side, rows * columns, inner) for side in (columns, rows))
    return kernels.can_tile(columns, inner * columns, rows)


def _fuses(node: fx.Node) -> bool:
    is_thin = min(_sizes(node)) < THIN and not _is_narrow_gradient(node)
    return is_thin or math.prod(_sizes(node)) <= FEW_PRODUCTS


def _sizes(node: fx.Node) -> tuple[int, int, int]:
    """A product's rows, the length of its sums, and its columns."""
    left, right = (each.meta["value"] for each in node.args[-2:])  # type: ignore[union-attr]
    return left.shape[0], *right.shape


def for_compiler(node: fx.Node, *operands: Any) -> Any:
    if node.target is aten.linalg_vector_norm.default and len(operands) == 1:
        return _norm(*operands)
    if node.target not in PRODUCTS:
        return None
    *bias, left, right = operands
    rows, inner, columns = _sizes(node)
    if _fuses(node):
        if bias and inner < THIN <= columns:  # a first layer, whose every output reads both
            left, right = kernels.stored(left, rows, inner), kernels.stored(right, inner, columns)
        product = _summed(left, right, columns)
    elif _is_narrow_gradient(node):
        product = _transposed(left, right)
    elif _is_large(node) and math.gcd(rows, inner) % IMAGES == 0:
        product = _convolved(left, right)
    elif inner < NARROW:
        product = aten.mm.default(left, _contiguous(right))
    else:
        product = aten.mm.default(left, right)
    return aten.add.Tensor(product, *bias) if bias else product


def _norm(values: Any) -> Any:
    """In parts that are short enough for a plain sum."""
    if not PLAIN_SUM < size_of(values.node) <= MOST_PARTS * PLAIN_SUM:
        return None
    flat, starts = aten.reshape.default(values, [-1]), range(0, size_of(values.node), PLAIN_SUM)
    parts = (aten.slice.Tensor(flat, 0, start, start + PLAIN_SUM) for start in starts)
    sums = (aten.sum.default(aten.mul.Tensor(part, part)) for part in parts)
    return aten.sqrt.default(reduce(aten.add.Tensor, sums))


def _summed(left: Any, right: Any, columns: int) -> Any:
    if columns < THIN and _is_transposed(left):
        # A sum for each column, which Inductor fuses into one pass over the samples.
        inputs = (aten.slice.Tensor(right, 1, at, at + 1) for at in range(columns))
        sums = [aten.sum.dim_IntList(aten.mul.Tensor(_t(left), each), [0]) for each in inputs]
        return aten.stack.default(sums, 1)
    if columns < THIN:
        along = aten.mul.Tensor(_with_axis(left, 1), _with_axis(_t(right), 0))
        return aten.sum.dim_IntList(along, [2])
    across = aten.mul.Tensor(_with_axis(left, 2), _with_axis(_contiguous(right), 0))
    return aten.sum.dim_IntList(across, [1])


def _is_narrow_gradient(node: fx.Node) -> bool:
    """That of a first layer's weights, which sums over the minibatch."""
    left, right = (each.meta["value"] for each in node.args[-2:])  # type: ignore[union-attr]
    return bool(right.shape[1] < NARROW <= left.shape[0] and left.strides[0] == 1)


def _is_large(node: fx.Node) -> bool:
    left, right = (each.meta["value"] for each in node.args[-2:])  # type: ignore[union-attr]
    is_wide = min(*left.shape, *right.shape) >= NARROW
    return is_wide and _is_dense(node) and onednn.is_faster(left.shape.numel() * right.shape[1])


def _feeds_long_tanh(node: fx.Node) -> bool:
    is_long = node.next.target is aten.tanh.default and size_of(node) >= LONG_TANH
    return is_long and _is_dense(node) and onednn.is_faster(onednn.LARGE_PRODUCT)


def _is_dense(node: fx.Node) -> bool:
    operands = (each.meta["value"] for each in node.args[-2:])  # type: ignore[union-attr]
    return all(each.strides in [(each.shape[1], 1), (1, each.shape[0])] for each in operands)


def _is_transposed(matrix: Any) -> bool:
    return bool(matrix.node.meta["value"].strides[0] == 1)


def _convolved(left: Any, right: Any) -> Any:
    """Compiled code reaches oneDNN only as a convolution: here of pixels that are the rows."""
    (rows, inner), (_, columns) = (each.node.meta["value"].shape for each in (left, right))
    settings = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    if _is_transposed(left):  # a weight's gradient
        slopes, values = _as_images(_t(left), rows), _as_images(right, columns)
        kernel = aten.new_zeros.default(right, [rows, columns, 1, 1])
        wanted = [False, True, False]
        found = aten.convolution_backward.default(slopes, values, kernel, None, *settings, wanted)
        return aten.reshape.default(found[1], [rows, columns])
    kernel = aten.view.default(_contiguous(_t(right)), [columns, inner, 1, 1])
    images = aten.convolution.default(_as_images(left, inner), kernel, None, *settings)
    return aten.reshape.default(aten.permute.default(images, [0, 2, 3, 1]), [rows, columns])


def _as_images(matrix: Any, channels: int) -> Any:
    return aten.permute.default(
        aten.reshape.default(matrix, [IMAGES, -1, 1, channels]), [0, 3, 1, 2]
    )


def _transposed(left: Any, right: Any) -> Any:
    return _contiguous(_t(aten.mm.default(_t(right), _t(left))))


def _t(matrix: Any) -> Any:
    if matrix.node.target is aten.t.default:
        return fx.Proxy(matrix.node.args[0], matrix.tracer)
    return aten.t.default(matrix)


def _with_axis(matrix: Any, axis: int) -> Any:
    return aten.unsqueeze.default(matrix, axis)


def _contiguous(matrix: Any) -> Any:
    return aten.clone.default(matrix, memory_format=torch.contiguous_format)
