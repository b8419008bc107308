"""The register tile: HEIGHT rows times one panel of WIDTH columns, summed over a depth.

It comes in two arithmetics. fp32 is exact. For 16-bit activations on x86, int16 runs at twice the rate: each run of
values is scaled so that its 2-norm fits an int16, so by Cauchy-Schwarz no int32 sum can overflow.

Rounding to those integers moves every sum by about the same amount, 21,000 units at most (RMS), whatever its size.
That is several times finer than bf16 on usual data, but swamps a sum whose row or column spent its norm on an outlier.
So the int16 tile keeps its results only if every one of them has a partial sum that dwarfs the error.
"""

from functools import partial, reduce
from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types

from ...upstream.numba import cgutils
from . import vectors as v
from .target import AVX2, LANES, inline

HEIGHT = 6
WIDTH = 2 * LANES
PANEL_STEP = 4 * WIDTH
"""Bytes of a panel per step of depth: one fp32, or one pair of int16, for each column."""

_TRUSTED = 1 << 22
"""The error is at most 0.5% of a partial sum this large, about what rounding that sum to bf16 may cost."""
_CHECKPOINTS = 8
"""One sum is often small by chance. So many on the way to it hardly ever all are."""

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


def _variables(builder: ir.IRBuilder, start: ir.Value, vectors: int) -> _Tile:
    return [[cgutils.alloca_once_value(builder, start) for _ in range(vectors)] for _ in range(HEIGHT)]


def _add_products(
    builder: ir.IRBuilder, sums: _Tile, rows: ir.Value, row_step: Any, panel: ir.Value, panel_step: Any, *steps: Any
) -> None:
    """Add to the variables `sums` the products of the depths from `steps[0]` up to `steps[1]`."""
    starts, kind = cgutils.unpack_tuple(builder, rows, HEIGHT), sums[0][0].allocated_type
    with cgutils.for_range_slice(builder, *steps, v.I64(1)) as (step, _):
        columns = _load_run(builder, panel, step, panel_step, kind, len(sums[0]))
        for start, row_sums in zip(starts, sums, strict=True):
            scalar = builder.load(_at(builder, start, step, row_step, kind.element), align=4, typ=kind.element)
            value = v.spread(builder, scalar)
            for column, slot in zip(columns, row_sums, strict=True):
                if kind is v.FLOATS:
                    builder.store(v.fused_multiply_add(builder, value, column, builder.load(slot)), slot)
                else:
                    builder.store(builder.add(builder.load(slot), v.multiply_pairs(builder, value, column)), slot)


def _add_to(builder: ir.IRBuilder, out: ir.Value, stride: ir.Value, tile: _Tile) -> None:
    for row, values in enumerate(tile):
        for half, old in enumerate(_load_run(builder, out, row, stride, v.FLOATS, len(values))):
            at = _at(builder, out, row, stride, v.FLOATS, half * v.VECTOR_BYTES)
            builder.store(builder.fadd(old, values[half]), at, 4)


def _float_tile(vectors: int) -> Any:
    """`add(rows, row_step, panel, panel_step, depth, out, out_stride)`."""

    @v.primitive(types.void, _ROWS, types.int64, v.address, types.int64, types.int64, v.address, types.int64)
    def add(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        (*operands, depth, out, out_stride), sums = arguments, _variables(builder, v.FLOATS(0.0), vectors)
        _add_products(builder, sums, *operands, v.I64(0), depth)
        _add_to(builder, out, out_stride, [list(map(builder.load, row)) for row in sums])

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


@v.primitive(types.boolean, _ROWS, v.address, types.int64, v.address, v.address, types.int64)
def try_int16_tile(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
    """Add the tile to `out` if it can be trusted, and say whether. A row's scale lies just before its values."""
    rows, panel, pairs, column_scales, out, out_stride = arguments
    if not AVX2:
        return cgutils.false_bit
    # With this bias, a sum is large, whichever its sign, exactly if it has one of its high bits set.
    bias, high = v.WORDS(_TRUSTED), v.WORDS(2 * _TRUSTED)
    sums, peaks = _variables(builder, bias, 2), _variables(builder, v.WORDS(0), 2)
    part = builder.sdiv(builder.add(pairs, v.I64(_CHECKPOINTS - 1)), v.I64(_CHECKPOINTS))
    with cgutils.for_range_slice(builder, v.I64(0), pairs, part) as (first, _):
        last = v.call(builder, "llvm.smin.i64", v.I64, builder.add(first, part), pairs)
        _add_products(builder, sums, rows, 4, panel, PANEL_STEP, first, last)
        for total, peak in zip(chain(*sums), chain(*peaks), strict=True):
            builder.store(builder.or_(builder.load(peak), builder.load(total)), peak)

    scales, units = _load_run(builder, column_scales, 0, 0, v.FLOATS, 2), []
    for start in cgutils.unpack_tuple(builder, rows, HEIGHT):
        row_scale = v.spread(builder, v.read(builder, builder.sub(start, v.I64(4)), v.F32))
        units += [builder.fmul(scale, row_scale) for scale in scales]
    large = [builder.icmp_unsigned(">=", builder.load(peak), high) for peak in chain(*peaks)]
    verdict = cgutils.alloca_once_value(builder, _all(builder, large))
    with builder.if_then(builder.not_(builder.load(verdict)), likely=False):
        # What `out` holds already is a partial sum too. A row of zeros has a unit of zero, and so passes.
        olds = [old for row in range(HEIGHT) for old in _load_run(builder, out, row, out_stride, v.FLOATS, 2)]
        sizes = [v.call(builder, f"llvm.fabs.v{LANES}f32", v.FLOATS, old) for old in olds]
        bounds = [builder.fmul(unit, v.FLOATS(float(_TRUSTED))) for unit in units]
        earlier = map(partial(builder.fcmp_ordered, ">="), sizes, bounds)
        builder.store(_all(builder, list(map(builder.or_, large, earlier))), verdict)
    kept = builder.load(verdict)
    with builder.if_then(kept, likely=True):
        totals = [builder.sitofp(builder.sub(builder.load(total), bias), v.FLOATS) for total in chain(*sums)]
        values = list(map(builder.fmul, totals, units))
        _add_to(builder, out, out_stride, [values[at : at + 2] for at in range(0, len(values), 2)])
    return kept


def _all(builder: ir.IRBuilder, masks: list[ir.Value]) -> ir.Value:
    return v.call(builder, f"llvm.vector.reduce.and.v{LANES}i1", ir.IntType(1), reduce(builder.and_, masks))


@v.primitive(_ROWS, v.address, types.int64)
def evenly_spaced(builder: ir.IRBuilder, first: ir.Value, stride: ir.Value) -> ir.Value:
    return cgutils.pack_array(builder, [builder.add(first, builder.mul(stride, v.I64(row))) for row in range(HEIGHT)])


@v.primitive(_ROWS, v.address)
def listed_at(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return v.read(builder, at, ir.ArrayType(v.I64, HEIGHT))
