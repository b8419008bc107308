import numpy as np
import torch

from ....formats import Int4, Shape
from .. import vectors as v
from ..rows import item_bytes, value_at
from ..target import KINDS
from .block_kernels import Layout, block_decoder, parameters_at
from .blocks import RUN, Block, Lanes, Memory, nibble_halves
from .interface import Decoder, decode_tile, tile_decoder


def _scale_and_zero(parameters: tuple, expert: int, row: int, block: int) -> tuple[float, int]:
    _, row_bytes, scales, zeros, kind, groups_per_block, _, _ = parameters
    at, group = expert + row * row_bytes, block * groups_per_block >> 32
    return value_at(at + scales + group * item_bytes(kind), kind), v.byte_at(at + zeros + group)


def _nibbles(block: Memory, scale: Lanes, zero: Lanes) -> Block:
    return Block([nibble_halves(block.read(0, 16))], 15, scale, zero=zero)


def _bytes(block: Memory, scale: Lanes, zero: Lanes) -> Block:
    return Block([block.read(0, RUN)], 255, scale, zero=zero)


@tile_decoder
def _decode_ordered(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    width, row_bytes, scales, zeros, kind, last_group, part_rows, decode_codes = parameters_at(parameters)
    for index in range(rows):
        order = expert + (row + index) // part_rows * (2 * width + part_rows * row_bytes)
        at, target = order + 2 * width + (row + index) % part_rows * row_bytes, out + index * stride - 4 * column
        decode_tile((decode_codes, parameters, at, 0, 0), 0, 0, 1, column, columns, target + 4 * column, 0)
        for k in range(column, column + columns):
            group = min(v.halfword_at(order + 2 * k), last_group)
            code = v.float_at(target + 4 * k) - np.float32(v.byte_at(at + zeros + group))
            v.set_float(target + 4 * k, code * value_at(at + scales + group * item_bytes(kind), kind))


def decoder(format: Int4, shape: Shape, dtype: torch.dtype) -> Decoder:
    width, describe = shape.inputs, _nibbles if format.bits == 4 else _bytes
    layout = Layout(f"codes{format.bits}", describe, RUN, 4 * format.bits)
    parameters = [width, format.row_bytes(width), *format.sections(width)[:2], KINDS[format.scale_type]]
    if format.ordered_rows:
        # With no scales, that layout decodes the bare codes.
        parameters += [format.groups(width) - 1, format.ordered_rows, block_decoder(layout, *parameters).address]
        return Decoder(_decode_ordered(), np.array(parameters, np.int64))
    layout = layout._replace(name=f"int{format.bits}", scale_and_zero=_scale_and_zero).widened(width, format.group_size)
    # A multiple of 2^-32, rounded up, spares each block a division.
    groups_per_block = -(-(layout.values << 32) // format.group_size)
    return block_decoder(layout, *parameters, groups_per_block)
