import numpy as np
import torch

from ....formats import NVFP4, Shape
from ....formats.nvfp4 import BLOCK_BYTES, LEVELS
from .. import vectors as v
from . import blocks
from .blocks import RUN, Block, Lanes, Memory, block_decoder, block_dot, nibble_halves
from .interface import AHEAD, Decoder, row_dots, tile_decoder


def _block(block: Memory, global_scale: Lanes, zero: Lanes) -> Block:
    """The levels are doubled to make them integers, so the e4m3 scales are halved. Those under 8 are subnormal."""
    bits = block.read(0, 2).widened()
    halved = bits.below(8, bits.floats() * 2.0**-10, ((bits << 20) + (119 << 23)).viewed(v.F32))
    codes = nibble_halves(block.read(2, 16)).looked_up([int(2 * level) for level in LEVELS])
    return Block([codes], halved * global_scale, signed=True)


_decode_block, _dot_block = block_decoder(_block), block_dot(_block)


@tile_decoder
def _decode(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    row_bytes = v.int64_at(parameters + 8)
    for index in range(rows):
        at, target = expert + (row + index) * row_bytes, out + index * stride - 4 * column
        global_scale = v.float_at(at)
        for block in range(column // RUN, (column + columns) // RUN):
            v.prefetch(at + 8 * row_bytes + block * BLOCK_BYTES)
            _decode_block(at + 4 + block * BLOCK_BYTES, global_scale, 0, target + 4 * RUN * block)


@row_dots
def _dot(parameters: int, expert: int, row: int, rows: int, x: int, x_sums: int, out: int) -> None:
    count, row_bytes = v.int64_at(parameters), v.int64_at(parameters + 8)
    for index in range(rows):
        at, sums = expert + (row + index) * row_bytes, blocks.no_sums()
        for block in range(count):
            v.prefetch(at + block * BLOCK_BYTES + AHEAD)
            sums = _dot_block(at + 4 + block * BLOCK_BYTES, 1, 0, x + 2 * RUN * block, x_sums, sums)
        v.set_float(out + 4 * index, blocks.total(sums) * v.float_at(at))


def decoder(format: NVFP4, shape: Shape, dtype: torch.dtype) -> Decoder:
    return Decoder(_decode(), np.array([shape.inputs // RUN, format.row_bytes(shape.inputs)], np.int64), _dot())
