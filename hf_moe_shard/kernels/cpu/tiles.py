"""The register tile: HEIGHT rows times one panel of WIDTH columns, summed over a depth.

It comes in two arithmetics. fp32 is exact. For 16-bit activations on x86, int16 runs at twice the rate: each run of
values is scaled so that its 2-norm fits an int16, so by Cauchy-Schwarz no int32 sum can overflow, and the rounding
is several times finer than bf16's.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import vectors as v
from .target import AVX2, LANES, inline

HEIGHT = 6
WIDTH = 2 * LANES
PANEL_STEP = 4 * WIDTH
"""Bytes of a panel per step of depth: one fp32, or one pair of int16, for each column."""

_ROWS = types.UniTuple(v.address, HEIGHT)
_Tile = list[list[ir.Value]]


def _at(builder: ir.IRBuilder, start: ir.Value, index: Any, stride: Any, kind: ir.Type, extra: int = 0) -> ir.Value:
    index, stride = (v.I64(value) if isinstance(value, int) else value for value in (index, stride))
    offset = builder.add(builder.mul(index, stride), v.I64(extra))
    byte = builder.gep(builder.inttoptr(start, v.I8.as_pointer()), [offset], source_etype=v.I8)
    return builder.bitcast(byte, kind.as_pointer())


def _load_run(builder: ir.IRBuilder, start: ir.Value, index: Any, stride: Any, kind: Any, count: int) -> list[ir.Value]:
    pointers = (_at(builder, start, index, stride, kind, part * v.VECTOR_BYTES) for part in range(count))
    return [builder.load(pointer, align=4, typ=kind) for pointer in pointers]


def _sum_products(
    builder: ir.IRBuilder,
    kind: Any,
    vectors: int,
    rows: ir.Value,
    row_step: Any,
    panel: ir.Value,
    panel_step: Any,
    depth: ir.Value,
) -> _Tile:
    starts = cgutils.unpack_tuple(builder, rows, HEIGHT)
    sums = [[cgutils.alloca_once(builder, kind, zfill=True) for _ in range(vectors)] for _ in range(HEIGHT)]
    with cgutils.for_range(builder, depth) as loop:
        columns = _load_run(builder, panel, loop.index, panel_step, kind, vectors)
        for start, row_sums in zip(starts, sums, strict=True):
            scalar = builder.load(_at(builder, start, loop.index, row_step, kind.element), align=4, typ=kind.element)
            value = v.spread(builder, scalar)
            for column, slot in zip(columns, row_sums, strict=True):
                if kind is v.FLOATS:
                    builder.store(v.fused_multiply_add(builder, value, column, builder.load(slot)), slot)
                else:
                    builder.store(builder.add(builder.load(slot), v.multiply_pairs(builder, value, column)), slot)
    return [[builder.load(slot) for slot in row_sums] for row_sums in sums]


def _add_to(builder: ir.IRBuilder, out: ir.Value, stride: ir.Value, tile: _Tile) -> None:
    for row, values in enumerate(tile):
        for half, old in enumerate(_load_run(builder, out, row, stride, v.FLOATS, len(values))):
            at = _at(builder, out, row, stride, v.FLOATS, half * v.VECTOR_BYTES)
            builder.store(builder.fadd(old, values[half]), at, 4)


def _float_tile(vectors: int) -> Any:
    """`add(rows, row_step, panel, panel_step, depth, out, out_stride)`."""

    @v.primitive(types.void, _ROWS, types.int64, v.address, types.int64, types.int64, v.address, types.int64)
    def add(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        *operands, out, out_stride = arguments
        _add_to(builder, out, out_stride, _sum_products(builder, v.FLOATS, vectors, *operands))

    return add


add_float_tile, _add_half_tile = _float_tile(2), _float_tile(1)


@inline
def add_float_columns(
    count: int, rows: Any, row_step: int, panel: int, panel_step: int, depth: int, out: int, out_stride: int
) -> None:
    """A tile of which `count` columns are wanted. A LoRA's rank often fills only half of one."""
    if count > LANES:
        add_float_tile(rows, row_step, panel, panel_step, depth, out, out_stride)
    else:
        _add_half_tile(rows, row_step, panel, panel_step, depth, out, out_stride)


@v.primitive(types.void, _ROWS, v.address, types.int64, v.address, v.address, types.int64)
def add_int16_tile(
    builder: ir.IRBuilder,
    rows: ir.Value,
    panel: ir.Value,
    pairs: ir.Value,
    column_scales: ir.Value,
    out: ir.Value,
    out_stride: ir.Value,
) -> None:
    """Each row's fp32 scale lies just before its values."""
    if not AVX2:
        return
    tile = _sum_products(builder, v.WORDS, 2, rows, 4, panel, PANEL_STEP, pairs)
    scales = _load_run(builder, column_scales, 0, 0, v.FLOATS, 2)
    for start, sums in zip(cgutils.unpack_tuple(builder, rows, HEIGHT), tile, strict=True):
        row_scale = v.spread(builder, v.read(builder, builder.sub(start, v.I64(4)), v.F32))
        for half, scale in enumerate(scales):
            sums[half] = builder.fmul(builder.fmul(builder.sitofp(sums[half], v.FLOATS), scale), row_scale)
    _add_to(builder, out, out_stride, tile)


@v.primitive(_ROWS, v.address, types.int64)
def evenly_spaced(builder: ir.IRBuilder, first: ir.Value, stride: ir.Value) -> ir.Value:
    return cgutils.pack_array(builder, [builder.add(first, builder.mul(stride, v.I64(row))) for row in range(HEIGHT)])


@v.primitive(_ROWS, v.address)
def listed_at(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return v.read(builder, at, ir.ArrayType(v.I64, HEIGHT))
