import numpy as np
import torch

from ....formats import NF4, Shape
from ....formats.nf4 import BLOCKS_PER_GROUP, LEVELS, SCALE_LEVELS
from .. import vectors as v
from ..target import LANES
from .interface import Decoder, tile_decoder

_SMALLEST_BLOCK = 32


@tile_decoder
def _decode(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    width, block_bits = v.int64_at(parameters), v.int64_at(parameters + 8)
    levels, scale_levels = v.load_table(v.int64_at(parameters + 16)), v.int64_at(parameters + 24)
    scales, groups = expert + v.int64_at(parameters + 32), expert + v.int64_at(parameters + 40)
    offset = v.float_at(expert + v.int64_at(parameters + 48)) if scale_levels else np.float32(0)
    for index in range(rows):
        first = (row + index) * width + column
        for ahead in range(0, columns, 128):
            v.prefetch(expert + (first + 8 * width + ahead >> 1))
        for done in range(0, columns, _SMALLEST_BLOCK):
            block = first + done >> block_bits
            if scale_levels:
                level = v.float_at(scale_levels + 4 * v.byte_at(scales + block))
                scale = level * v.float_at(groups + 4 * (block // BLOCKS_PER_GROUP)) + offset
            else:
                scale = v.float_at(scales + 4 * block)
            codes, target = expert + (first + done >> 1), out + index * stride + 4 * done
            for lane in range(0, _SMALLEST_BLOCK, LANES):
                v.store(target + 4 * lane, v.look_up(levels, v.load_nibbles(codes + lane // 2)) * scale)


def decoder(format: NF4, shape: Shape, dtype: torch.dtype) -> Decoder:
    at = format.sections(shape)
    tables = LEVELS.data_ptr(), SCALE_LEVELS.data_ptr() if format.double_quant else 0
    parameters = [shape.inputs, format.block_size.bit_length() - 1, *tables, at.scales, at.groups, at.offset]
    return Decoder(_decode(), np.array(parameters, np.int64))
