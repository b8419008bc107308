"""How kernels reach a format: through pointers to its functions, so that each is compiled once, when needed."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types

from .. import vectors as v
from ..target import cached, inline
from .blocks import LONG_BLOCK, interleave

Stored = tuple[int, int, int, int, int, int]
"""A stack of matrices: its tile decoder, that decoder's parameters, its data, bytes per expert, its dot or 0, and
whether that dot takes plain fp32 values."""
_DECODE, _PARAMETERS, _DATA, _EXPERT_BYTES, _DOT, _TAKES_FLOATS = range(6)

NOTHING: Stored = (0, 0, 0, 0, 0, 0)
AHEAD = 2048
"""How far a dot product prefetches, in bytes."""
SUMS_BYTES = 4 * (LONG_BLOCK + 16)
"""How far a dot product moves `x_sums` on for each long block."""


class Decoder(NamedTuple):
    address: int
    parameters: Any
    """An int64 array for the format's own use."""
    dot: int = 0
    takes_floats: bool = False
    referenced: Any = None
    """Keeps alive whatever the parameters point to."""


def _by_pointer(arguments: int) -> Callable[[Callable], Callable[[], int]]:
    def define(function: Callable) -> Callable[[], int]:
        signature = types.void(*[types.int64] * arguments)
        compiled = cache(lambda: cached(numba.cfunc, function, signature))
        return lambda: compiled().address

    return define


def _caller(field: int, arguments: int) -> Any:
    def emit(builder: ir.IRBuilder, stored: ir.Value, expert: ir.Value, *rest: ir.Value) -> None:
        fields = field, _PARAMETERS, _DATA, _EXPERT_BYTES
        function, parameters, data, expert_bytes = (builder.extract_value(stored, i) for i in fields)
        function = builder.inttoptr(function, ir.FunctionType(ir.VoidType(), [v.I64] * arguments).as_pointer())
        builder.call(function, [parameters, builder.add(data, builder.mul(expert, expert_bytes)), *rest])

    return v.primitive(types.void, types.UniTuple(types.int64, 6), *[types.int64] * (arguments - 1))(emit)


tile_decoder = _by_pointer(8)
"""`function(parameters, expert, row, rows, column, columns, out, out_stride)` writes that tile, as fp32, of the matrix
at address `expert`. `column` is a multiple of `column_step`. Rows of `out` hold whole vectors, zero past
`columns`."""
decode_tile = _caller(_DECODE, 8)
"""Calls it, with a `Stored` and an expert's number in place of the first two."""

row_dots = _by_pointer(7)
"""Optional. `function(parameters, expert, row, rows, x, x_sums, out)` writes each row's product with a row of fp32
values. If the decoder `takes_floats`, `x` is that row's address. If not, it is for `block_dot`, and moves on by 2 for
each value."""
dot_rows = _caller(_DOT, 7)


@inline
def try_dot_rows(weight: Stored, expert: int, row: int, rows: int, values: int, depth: int, out: int) -> bool:
    """Call the format's dot product, if it has one, with `depth` fp32 `values`. The memory after those is spoiled."""
    work = values + 4 * depth
    for block in range(depth // LONG_BLOCK if weight[_DOT] and not weight[_TAKES_FLOATS] else 0):
        interleave(values + 4 * LONG_BLOCK * block, work + SUMS_BYTES * block)
    if weight[_DOT]:
        dot_rows(weight, expert, row, rows, values if weight[_TAKES_FLOATS] else values // 2, work, out)
    return weight[_DOT] != 0
