import numpy as np
import torch

from ....formats import Int4, Shape
from .. import vectors as v
from ..rows import item_bytes, value_at
from ..target import KINDS, inline
from . import blocks
from .blocks import RUN, Block, Lanes, Memory, block_decoder, block_dot, nibble_halves
from .interface import AHEAD, Decoder, row_dots, tile_decoder


def _run(block: Memory, scale: Lanes, zero: Lanes) -> Block:
    return Block([nibble_halves(block.read(0, 16)) - zero], scale, signed=True)


_decode_run, _dot_run = block_decoder(_run), block_dot(_run)


@inline
def _read(parameters: int) -> tuple[int, int, int, int, int]:
    """Width, group size, the scales' kind, where in a row the zeros start, and a row's length."""
    at = parameters
    return v.int64_at(at), v.int64_at(at + 8), v.int64_at(at + 16), v.int64_at(at + 24), v.int64_at(at + 32)


@inline
def _scale(row: int, width: int, kind: int, group: int) -> float:
    return value_at(row + width // 2 + group * item_bytes(kind), kind)


@tile_decoder
def _decode(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    width, size, kind, zeros, row_bytes = _read(parameters)
    for index in range(rows):
        at, target = expert + (row + index) * row_bytes, out + index * stride - 4 * column
        for group in range(column // size, (column + columns + size - 1) // size):
            scale, zero = _scale(at, width, kind, group), v.byte_at(at + zeros + group)
            v.prefetch(at + 8 * row_bytes + max(column, group * size) // 2)
            for start in range(max(column, group * size), min(column + columns, (group + 1) * size), RUN):
                _decode_run(at + start // 2, scale, zero, target + 4 * start)


@tile_decoder
def _decode_ordered(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    width, size, kind, zeros, row_bytes = _read(parameters)
    part_rows, last_group = v.int64_at(parameters + 40), (width - 1) // size
    for index in range(rows):
        order = expert + (row + index) // part_rows * (2 * width + part_rows * row_bytes)
        at, target = order + 2 * width + (row + index) % part_rows * row_bytes, out + index * stride - 4 * column
        for start in range(column, column + columns, RUN):
            _decode_run(at + start // 2, 1, 0, target + 4 * start)
        for k in range(column, column + columns):
            group = min(v.halfword_at(order + 2 * k), last_group)
            code = v.float_at(target + 4 * k) - np.float32(v.byte_at(at + zeros + group))
            v.set_float(target + 4 * k, code * _scale(at, width, kind, group))


@row_dots
def _dot(parameters: int, expert: int, row: int, rows: int, x: int, x_sums: int, out: int) -> None:
    width, size, kind, zeros, row_bytes = _read(parameters)
    groups = (width + size - 1) // size
    for index in range(rows):
        at, sums = expert + (row + index) * row_bytes, blocks.no_sums()
        for group in range(groups):
            scale, zero = _scale(at, width, kind, group), v.byte_at(at + zeros + group)
            for start in range(group * size, min(width, (group + 1) * size), RUN):
                v.prefetch(at + (start >> 1) + AHEAD)
                sums = _dot_run(at + (start >> 1), scale, zero, x + 2 * start, x_sums, sums)
        v.set_float(out + 4 * index, blocks.total(sums))


def decoder(format: Int4, shape: Shape, dtype: torch.dtype) -> Decoder:
    width = shape.inputs
    zeros = width // 2 + format.groups(width) * format.scale_type.itemsize
    parameters = [
        width,
        format.group_size,
        KINDS[format.scale_type],
        zeros,
        format.row_bytes(width),
        format.ordered_rows,
    ]
    if format.ordered_rows:
        return Decoder(_decode_ordered(), np.array(parameters, np.int64))
    return Decoder(_decode(), np.array(parameters, np.int64), _dot())
