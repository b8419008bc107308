"""Dropout from a hash of each value's place, so that backward needs the seed and no mask."""

from typing import Any

from . import vectors as v
from .launch import Team, kernel, share
from .rows import Matrix, read_row, write_row
from .target import LANES, helper, inline

_DRAW_BITS = 24


@inline
def _mixed(bits: Any) -> Any:
    """MurmurHash3's finalizer."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


@helper
def write_column_keys(keys: int, width: int, seed: int) -> None:
    """A word for each column, and a vector more."""
    for column in range(width + LANES):
        v.set_int32(keys + 4 * column, column + seed)
    for at in range(keys, keys + 4 * width, v.VECTOR_BYTES):
        v.store_words(at, _mixed(v.load_words(at)))


@helper
def drop_run(values: int, keys: int, count: int, row: int, rate: float, seed: int) -> None:
    bound, gain = v.splat(rate * 2**_DRAW_BITS - 0.5), 1 / (1 - rate)
    row_key = _mixed(v.splat_word(row + (seed >> 32)))
    for at in range(0, 4 * count, v.VECTOR_BYTES):
        draw = v.to_floats(_mixed(v.load_words(keys + at) + row_key) >> 32 - _DRAW_BITS)
        v.store_words(values + at, v.where_above(draw, bound, v.as_words(v.load(values + at) * gain), v.splat_word(0)))


@kernel
def dropout(team: Team, x: Matrix, out: Matrix, rows: int, width: int, rate: float, seed: int) -> None:
    values, keys = team.scratch, team.scratch + 4 * (width + LANES)
    write_column_keys(keys, width, seed)
    for row in share(team, rows):
        read_row(x, row, 0, width, values)
        drop_run(values, keys, width, row, rate, seed)
        write_row(out, row, 0, width, values)
