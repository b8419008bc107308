"""How kernels reach a format: through pointers to its functions, so that each is compiled once, when needed."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types

from .. import vectors as v
from ..target import cached

Stored = tuple[int, int, int, int, int]
"""A stack of matrices: its tile decoder, that decoder's parameters, its data, bytes per expert, and its dot or 0."""
_DECODE, _PARAMETERS, _DATA, _EXPERT_BYTES, DOT = range(5)

NOTHING: Stored = (0, 0, 0, 0, 0)
AHEAD = 2048
"""How far a dot product prefetches, in bytes."""


class Decoder(NamedTuple):
    address: int
    parameters: Any
    """An int64 array for the format's own use."""
    dot: int = 0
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

    return v.primitive(types.void, types.UniTuple(types.int64, len(NOTHING)), *[types.int64] * (arguments - 1))(emit)


tile_decoder = _by_pointer(8)
"""`function(parameters, expert, row, rows, column, columns, out, out_stride)` writes that tile, as fp32, of the matrix
at address `expert`. `column` is a multiple of `column_step`. Rows of `out` hold whole vectors, zero past
`columns`."""
decode_tile = _caller(_DECODE, 8)
"""Calls it, with a `Stored` and an expert's number in place of the first two."""

row_dots = _by_pointer(9)
"""Optional. `function(parameters, expert, row, rows, x, exact, work, out, out_stride)` writes each row's product with
the fp32 row `x`. Unless `exact`, they need only be as fine as bf16. `work` has room for three such rows."""
dot_rows = _caller(DOT, 9)
