"""Laying out a matmul's operands for the register tile: a block of a weight as panels, and rows as int16."""

import math
from typing import NamedTuple

from . import vectors as v
from .decoders import Stored, decode_tile
from .launch import Team, kernel, share
from .rows import Matrix, dot, read_row, round_up
from .target import LANES, helper, inline
from .tiles import PANEL_STEP, WIDTH

MAX_DEPTH, MAX_COLUMNS = 512, 256
STAGING_BYTES = 4 * 257 * (MAX_COLUMNS + LANES)
PANELS_BYTES = 4 * MAX_DEPTH * MAX_COLUMNS

# With room for rounding, these norms' product is under 2^31.
_WEIGHT_NORM, _ROW_NORM, _LARGEST = 32700.0, 65400.0, 32700.0
_TINY = 1e-36


class Window(NamedTuple):
    """The block of one expert's weight that makes some of the output's columns, over part of the depth."""

    weight: Stored
    expert: int
    column: int
    columns: int
    start: int
    depth: int


@inline
def steps_for(depth: int, narrow: bool) -> int:
    return (depth + 1) // 2 if narrow else depth


@inline
def panel_bytes(depth: int, narrow: bool) -> int:
    return round_up(steps_for(depth, narrow), LANES) * PANEL_STEP


@inline
def staging_stride(columns: int) -> int:
    return 4 * (round_up(columns, WIDTH) + LANES)


@helper
def _narrow_run(source: int, count: int, factor: float, target: int) -> None:
    for index in range(0, count, LANES):
        v.store_halfwords(target + 2 * index, v.rounded(v.load(source + 4 * index) * factor))


@helper
def pack_rows(window: Window, narrow: bool, staging: int, panels: int, scales: int) -> None:
    """Panels from a weight whose stored rows are the output's columns."""
    (weight, expert, column, columns, start, depth), stride = window, 4 * (MAX_DEPTH + LANES)
    for first in range(0, round_up(columns, WIDTH), LANES):
        rows = max(0, min(LANES, columns - first))
        decode_tile(weight, expert, column + first, rows, start, depth, staging, stride)
        if rows < LANES:
            v.zero_bytes(staging + rows * stride, (LANES - rows) * stride)
        if narrow:
            for row in range(LANES):
                v.set_float(scales + 4 * (first + row), dot(staging + row * stride, staging + row * stride, depth))
            row_scales = v.square_root(v.load(scales + 4 * first) + _TINY) * (1 / _WEIGHT_NORM)
            v.store(scales + 4 * first, row_scales)
            factors = staging + LANES * stride
            v.store(factors, v.splat(1) / row_scales)
            for row in range(LANES):
                _narrow_run(staging + row * stride, depth, v.float_at(factors + 4 * row), staging + row * stride)
        target = panels + first // WIDTH * panel_bytes(depth, narrow) + 4 * (first % WIDTH)
        for step in range(0, steps_for(depth, narrow), LANES):
            v.transpose_square(staging + 4 * step, stride, target + step * PANEL_STEP, PANEL_STEP)


@helper
def pack_columns(window: Window, narrow: bool, staging: int, panels: int, scales: int) -> None:
    """Panels from a weight whose stored rows run along the depth, of which there are at most 256.

    Its fp32 values are left in `staging`, where they serve as panels whose step is `staging_stride`.
    """
    weight, expert, column, columns, start, depth = window
    padded, stride = round_up(columns, WIDTH), staging_stride(columns)
    if padded > columns:
        v.zero_bytes(staging, depth * stride)
    decode_tile(weight, expert, start, depth, column, columns, staging, stride)
    if depth % 2:
        v.zero_bytes(staging + depth * stride, stride)
    for first in range(0, padded if narrow else 0, WIDTH):
        left, target = staging + 4 * first, panels + first // WIDTH * panel_bytes(depth, narrow)
        right = left + v.VECTOR_BYTES
        a = b = c = d = v.splat(_TINY)
        for at in range(0, depth * stride, 2 * stride):
            a = v.fma(v.load(left + at), v.load(left + at), a)
            b = v.fma(v.load(left + at + stride), v.load(left + at + stride), b)
            c = v.fma(v.load(right + at), v.load(right + at), c)
            d = v.fma(v.load(right + at + stride), v.load(right + at + stride), d)
        for half, squares in enumerate((a + b, c + d)):
            column_scales = v.square_root(squares) * (1 / _WEIGHT_NORM)
            v.store(scales + 4 * (first + half * LANES), column_scales)
            factors, offset = v.splat(1) / column_scales, half * v.VECTOR_BYTES
            for pair in range(steps_for(depth, True)):
                at = left + offset + 2 * pair * stride
                even, odd = v.rounded(v.load(at) * factors), v.rounded(v.load(at + stride) * factors)
                v.store_words(target + pair * PANEL_STEP + offset, even & 0xFFFF | odd << 16)


@inline
def run_at(runs: int, depth_block: int, index: int) -> int:
    """Where a run's int16 values start. The cache line before them ends in their fp32 scale."""
    return runs + index * (64 + 2 * depth_block) + 64


@kernel
def narrow_rows(team: Team, x: Matrix, rows: int, depth: int, depth_block: int, runs: int) -> None:
    for row in share(team, rows):
        narrow_row(x, row, rows, depth, depth_block, runs, team.scratch)


@helper
def narrow_row(x: Matrix, row: int, rows: int, depth: int, depth_block: int, runs: int, scratch: int) -> None:
    """Write one row's part of `[depth blocks, rows]` runs."""
    for start in range(0, depth, depth_block):
        count = min(depth_block, depth - start)
        read_row(x, row, start, count, scratch)
        _scale_and_narrow(scratch, count, run_at(runs, depth_block, start // depth_block * rows + row))


@inline
def _scale_and_narrow(values: int, count: int, target: int) -> None:
    peaks = v.splat(0)
    for at in range(values, values + 4 * count, v.VECTOR_BYTES):
        peaks = v.larger(v.absolute(v.load(at)), peaks)
    peak = max(v.largest(peaks), 1e-30)
    # Dividing by the peak first keeps the squares of tiny gradients from vanishing.
    inverse = v.splat(1 / peak)
    for at in range(values, values + 4 * count, v.VECTOR_BYTES):
        v.store(at, v.load(at) * inverse)
    norm = math.sqrt(dot(values, values, count))
    # A NaN or an infinity makes the norm NaN, and so the scale and every result.
    step = 1 / _LARGEST if norm < _ROW_NORM / _LARGEST else norm / _ROW_NORM
    v.set_float(target - 4, step * (peak if v.largest(peaks) else 0.0))
    _narrow_run(values, count, 1 / step, target)
