"""Dropout from a hash of each value's place, so that backward needs the seed and no mask."""

from typing import Any

from . import vectors as v
from .launch import Team, kernel, share
from .rows import Matrix, read_row, write_row
from .target import LANES, inline

_DRAW_BITS = 24


@inline
def _mixed(bits: Any) -> Any:
    """MurmurHash3's finalizer."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


@kernel
def dropout(team: Team, x: Matrix, out: Matrix, rows: int, width: int, rate: float, seed: int) -> None:
    values, bound, gain = team[3], v.splat(rate * 2**_DRAW_BITS - 0.5), 1 / (1 - rate)
    keys = values + 4 * (width + LANES)
    for column in range(width + LANES):
        v.set_int32(keys + 4 * column, column + seed)
    for at in range(keys, keys + 4 * width, v.VECTOR_BYTES):
        v.store_words(at, _mixed(v.load_words(at)))
    for row in share(team, rows):
        read_row(x, row, 0, width, values)
        row_key = _mixed(v.splat_word(row + (seed >> 32)))
        for at in range(0, 4 * width, v.VECTOR_BYTES):
            draw = v.to_floats(_mixed(v.load_words(keys + at) + row_key) >> 32 - _DRAW_BITS)
            kept = v.as_words(v.load(values + at) * gain)
            v.store_words(values + at, v.where_above(draw, bound, kept, v.splat_word(0)))
        write_row(out, row, 0, width, values)
