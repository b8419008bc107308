"""How kernels reach a format: through a pointer to its tile decoder, so that each is compiled once, when needed."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types

from .. import vectors as v
from ..target import cached

Stored = tuple[int, int, int, int]
"""A stack of matrices: its decoder's address, the address of that decoder's parameters, its own, bytes per expert."""

_ARGUMENTS = 8


class Decoder(NamedTuple):
    address: int
    parameters: Any
    """An int64 array for the decoder's own use."""
    tables: Any = None
    """Keeps alive whatever the parameters point to."""


def tile_decoder(function: Callable) -> Callable[[], int]:
    """Compile, on first use, `function(parameters, expert, row, rows, column, columns, out, out_stride)`.

    It writes that tile of the matrix at address `expert` as fp32. `column` is a multiple of 128 (256 where the format's
    blocks need it). Each row of `out` has room for whole vectors, and what is past `columns` must be left zero.
    """
    signature = types.void(*[types.int64] * _ARGUMENTS)
    compiled = cache(lambda: numba.cfunc(signature, cache=True, error_model="numpy")(cached(function)))
    return lambda: compiled().address


@v.primitive(types.void, types.UniTuple(types.int64, 4), *[types.int64] * (_ARGUMENTS - 1))
def decode_tile(builder: ir.IRBuilder, stored: ir.Value, expert: ir.Value, *tile: ir.Value) -> None:
    """`decode_tile(stored, expert, row, rows, column, columns, out, out_stride)`"""
    decoder, parameters, data, expert_bytes = (builder.extract_value(stored, index) for index in range(4))
    function = builder.inttoptr(decoder, ir.FunctionType(ir.VoidType(), [v.I64] * _ARGUMENTS).as_pointer())
    builder.call(function, [parameters, builder.add(data, builder.mul(expert, expert_bytes)), *tile])
