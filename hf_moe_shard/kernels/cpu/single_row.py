"""One row times a weight. Memory sets the pace, so an integer format is multiplied as it lies, without decoding."""

from typing import Any

import numpy as np

from . import vectors as v
from .decoders import Stored, decode_tile, dot_rows
from .decoders.blocks import RUN
from .decoders.interface import SUMS_BYTES
from .rows import dot, round_up
from .target import LANES, helper, inline

SplitRow = tuple[int, int, int, float]
"""A row's fp32 values; the same as int16, each run of 32 with its even values first; their sums; and their unit."""

_PIECE = 512
WORK_BYTES = 4 * 4 * _PIECE


@inline
def split_bytes(depth: int) -> int:
    return 2 * round_up(depth, 256) + round_up(SUMS_BYTES * (depth // 256 + 1) + 4, 64)


@helper
def split_row(values: int, depth: int, room: int) -> SplitRow:
    """`room` has `split_bytes`. The formats that need the int16 form all have widths of whole runs."""
    peaks, poison = v.splat(1e-30), v.splat(0)
    for at in range(values, values + 4 * depth, v.VECTOR_BYTES):
        peaks, poison = v.larger(v.absolute(v.load(at)), peaks), v.fma(v.load(at), v.splat(0), poison)
    peak, sums = v.largest(peaks), room + 2 * round_up(depth, 256)
    for run in range(depth // RUN):
        at, first, second = values + 4 * RUN * run, v.splat(0), v.splat(0)
        for lane in range(0, RUN // 2, LANES):
            first = first + _narrow(at, lane, 32767 / peak, room + 2 * RUN * run)
            second = second + _narrow(at, lane + RUN // 2, 32767 / peak, room + 2 * RUN * run)
        block, low, high = sums + SUMS_BYTES * (run // 8), v.total(first), v.total(second)
        v.set_float(block + 4 * (run % 8), -low - high)
        v.set_float(block + 32 + 8 * (run % 8), -low)
        v.set_float(block + 36 + 8 * (run % 8), -high)
    v.set_float(room + split_bytes(depth) - 4, peak / 32767 + v.total(poison))
    return already_split(values, depth, room)


@inline
def already_split(values: int, depth: int, room: int) -> SplitRow:
    return values, room, room + 2 * round_up(depth, 256), np.float64(v.float_at(room + split_bytes(depth) - 4))


@inline
def _narrow(run: int, lane: int, factor: float, out: int) -> Any:
    whole = v.rounded(v.load(run + 4 * lane) * factor)
    v.store_even_and_odd(out + lane, out + RUN + lane, whole)
    return v.to_floats(whole)


@helper
def multiply_row(
    weight: Stored, expert: int, row: int, rows: int, x: SplitRow, depth: int, out: int, work: int
) -> None:
    """Write the products with `rows` of the weight's rows. Exact if `x` has no int16 form."""
    if weight[4] and weight[5]:
        dot_rows(weight, expert, row, rows, x[0], 0, out)
        return
    if weight[4] and x[1]:
        dot_rows(weight, expert, row, rows, x[1], x[2], out)
        for at in range(out, out + 4 * rows, v.VECTOR_BYTES):
            v.store(at, v.load(at) * x[3])
        return
    v.zero_bytes(out, 4 * rows)
    for top in range(0, rows, 4):
        for start in range(0, depth, _PIECE):
            height, count = min(4, rows - top), min(_PIECE, depth - start)
            decode_tile(weight, expert, row + top, height, start, count, work, 4 * _PIECE)
            for line in range(height):
                at = out + 4 * (top + line)
                v.set_float(at, v.float_at(at) + dot(x[0] + 4 * start, work + 4 * _PIECE * line, count))
