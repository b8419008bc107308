from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from ....formats import Int4, Shape
from .. import vectors as v
from ..rows import item_bytes, value_at
from ..target import KINDS, inline, specialized
from . import blocks
from .blocks import RUN, Block, Lanes, Memory, block_decoder, block_dot, nibble_halves
from .interface import AHEAD, Decoder, row_dots, tile_decoder


def _nibbles(block: Memory, scale: Lanes, zero: Lanes) -> Block:
    return Block([nibble_halves(block.read(0, 16)) - zero], scale, signed=True)


def _bytes(block: Memory, scale: Lanes, zero: Lanes) -> Block:
    return Block([block.read(0, RUN).widened() - zero.widened()], scale, signed=True)


# Each width's copy of the kernels below has its own values for these. A shift turns a column into its byte.
_SHIFT = 0
_decode_run = _dot_run = lambda *_: None


@inline
def _read(parameters: int) -> tuple[int, int, int, int, int]:
    """Width, group size, the scales' kind, where in a row the zeros start, and a row's length."""
    at = parameters
    return v.int64_at(at), v.int64_at(at + 8), v.int64_at(at + 16), v.int64_at(at + 24), v.int64_at(at + 32)


@inline
def _scale(scales: int, kind: int, group: int) -> float:
    return value_at(scales + group * item_bytes(kind), kind)


def _decode(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    width, size, kind, zeros, row_bytes = _read(parameters)
    for index in range(rows):
        at, target = expert + (row + index) * row_bytes, out + index * stride - 4 * column
        for group in range(column // size, (column + columns + size - 1) // size):
            scale, zero = _scale(at + (width >> _SHIFT), kind, group), v.byte_at(at + zeros + group)
            v.prefetch(at + 8 * row_bytes + (max(column, group * size) >> _SHIFT))
            for start in range(max(column, group * size), min(column + columns, (group + 1) * size), RUN):
                _decode_run(at + (start >> _SHIFT), scale, zero, target + 4 * start)


def _decode_ordered(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    width, size, kind, zeros, row_bytes = _read(parameters)
    part_rows, last_group = v.int64_at(parameters + 40), (width - 1) // size
    for index in range(rows):
        order = expert + (row + index) // part_rows * (2 * width + part_rows * row_bytes)
        at, target = order + 2 * width + (row + index) % part_rows * row_bytes, out + index * stride - 4 * column
        for start in range(column, column + columns, RUN):
            _decode_run(at + (start >> _SHIFT), 1, 0, target + 4 * start)
        for k in range(column, column + columns):
            group = min(v.halfword_at(order + 2 * k), last_group)
            code = v.float_at(target + 4 * k) - np.float32(v.byte_at(at + zeros + group))
            v.set_float(target + 4 * k, code * _scale(at + (width >> _SHIFT), kind, group))


def _dot(parameters: int, expert: int, row: int, rows: int, x: int, x_sums: int, out: int) -> None:
    width, size, kind, zeros, row_bytes = _read(parameters)
    groups = (width + size - 1) // size
    for index in range(rows):
        at, sums = expert + (row + index) * row_bytes, blocks.no_sums()
        for group in range(groups):
            scale, zero = _scale(at + (width >> _SHIFT), kind, group), v.byte_at(at + zeros + group)
            for start in range(group * size, min(width, (group + 1) * size), RUN):
                v.prefetch(at + (start >> _SHIFT) + AHEAD)
                sums = _dot_run(at + (start >> _SHIFT), scale, zero, x + 2 * start, x_sums, sums)
        v.set_float(out + 4 * index, blocks.total(sums))


@cache
def _compiled(kernel: Callable, bits: int) -> Callable[[], int]:
    describe = _nibbles if bits == 4 else _bytes
    constants = {"_SHIFT": int(bits == 4), "_decode_run": block_decoder(describe), "_dot_run": block_dot(describe)}
    return (row_dots if kernel is _dot else tile_decoder)(specialized(kernel, f"int{bits}", constants))


def decoder(format: Int4, shape: Shape, dtype: torch.dtype) -> Decoder:
    width, kind, zeros = shape.inputs, KINDS[format.scale_type], format.sections(shape.inputs)[1]
    parameters = [width, format.group_size, kind, zeros, format.row_bytes(width), format.ordered_rows]
    if format.ordered_rows:
        return Decoder(_compiled(_decode_ordered, format.bits)(), np.array(parameters, np.int64))
    return Decoder(_compiled(_decode, format.bits)(), np.array(parameters, np.int64), _compiled(_dot, format.bits)())
