"""A hidden layer's products and tanh, in operators that Inductor makes into fast loops of its own.

The products are for AMD's processors, where MKL leaves AVX-512 unused, and each call of oneDNN
costs nearly as much as such a product.
"""

import math
from typing import Any

import torch
from numpy.polynomial import Polynomial

from ppo_lightning.runtime import onednn
from ppo_lightning.tracing import private

aten = torch.ops.aten
#: A tile is this many rows by this many vectors of 16 numbers, and so fills half the registers.
TILE = 4
WIDTH = 16 * TILE
#: A right operand of this many numbers stays in the first cache. Half a tile is then as fast, and
#: cheaper to call, since AOTInductor makes a tensor for each sum.
IN_CACHE = 2**13
#: Tiles were never timed with fewer or more.
SAMPLES = range(64, 2049)
#: From this many multiplications on, the operands leave the cache, and oneDNN is faster.
TOO_LARGE = 2**24
#: Beyond this, tanh is within float32's rounding of 1.
SATURATED = 8.0


def can_tile(columns: int, weights: int, samples: int) -> bool:
    """It rests on the sizes and the processor, never on the clock, so a seed repeats."""
    return (
        columns % WIDTH == 0
        and samples in SAMPLES
        and samples * weights < TOO_LARGE
        and onednn.mkl_leaves_avx512_unused()
    )


def product(left: Any, right: Any, sizes: tuple[int, int, int], is_left_transposed: bool) -> Any:
    """``left @ right``, as one sum for each place in a tile.

    Inductor fuses the sums into one loop, in which each number that is loaded serves several.
    """
    rows, inner, columns = sizes
    left, right = stored(left, rows, inner, is_left_transposed), stored(right, inner, columns)
    height = math.gcd(rows, TILE if inner * columns > IN_CACHE else TILE // 2)
    left = aten.reshape.default(left, [rows // height, height, inner, 1])
    right = aten.view.default(right, [inner, TILE, columns // TILE])
    lefts = [aten.select.int(left, 1, row) for row in range(height)]
    rights = [aten.select.int(right, 1, column) for column in range(TILE)]
    sums = [aten.sum.dim_IntList(aten.mul.Tensor(a, b), [1]) for a in lefts for b in rights]
    return aten.view.default(aten.cat.default(sums, 1), [rows, columns])


def stored(matrix: Any, rows: int, columns: int, by_columns: bool = False) -> Any:
    """Written to memory, where Inductor would compute it again inside each loop that reads it."""
    return private.in_memory(matrix, [1, rows] if by_columns else [columns, 1])


def stored_scalar(scalar: Any, shape: torch.Size) -> Any:
    """As a pair, since Inductor takes a single number to be in any layout already."""
    pair = private.in_memory(aten.expand.default(aten.view.default(scalar, []), [2]), [1])
    return aten.view.default(aten.select.int(pair, 0, 0), list(shape))


def _continued_fraction() -> tuple[Polynomial, Polynomial]:
    """Lambert's ``tanh(x) / x = 1 / (1 + s / (3 + s / (5 + ...)))``, where ``s = x**2``."""
    top, bottom = Polynomial([0]), Polynomial([1])
    for odd in range(27, 0, -2):
        top, bottom = bottom, odd * bottom + Polynomial([0, 1]) * top
    return top / bottom.coef[0], bottom / bottom.coef[0]


def tanh(values: Any, rows: int, columns: int) -> Any:
    """To within 4e-7 of its size. Inductor's own calls a library for each vector."""
    values = aten.clamp.default(values, -SATURATED, SATURATED)
    square = aten.mul.Tensor(values, values)
    top, bottom = (_polynomial(each, square) for each in _continued_fraction())
    return stored(aten.div.Tensor(aten.mul.Tensor(values, top), bottom), rows, columns)


def _polynomial(polynomial: Polynomial, values: Any) -> Any:
    *lower, total = map(float, polynomial.coef)
    for coefficient in reversed(lower):
        total = aten.add.Tensor(aten.mul.Tensor(values, total), coefficient)
    return total
