import numpy as np
import torch

from ....formats import FP8, Shape
from .. import vectors as v
from ..target import LANES
from .interface import Decoder, tile_decoder


@tile_decoder
def _decode(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    width, size, row_bytes = v.int64_at(parameters), v.int64_at(parameters + 8), v.int64_at(parameters + 16)
    for index in range(rows):
        at, target = expert + (row + index) * row_bytes, out + index * stride - 4 * column
        for block in range(column // size, (column + columns + size - 1) // size):
            scale = v.float_at(at + width + 4 * block)
            for start in range(max(column, block * size), min(column + columns, (block + 1) * size), LANES):
                v.prefetch(at + 4 * row_bytes + start)
                bits = v.load_bytes(at + start)
                # Under 8 is subnormal, a plain multiple of 2^-9. 127 is NaN.
                count, normal = v.to_floats(bits & 127), ((bits & 127) << 20) + (120 << 23)
                magnitude = v.where_above(count, v.splat(7), normal, v.as_words(count * 2.0**-9))
                magnitude = v.where_above(count, v.splat(126), v.splat_word(0x7FC00000), magnitude)
                v.store(target + 4 * start, v.as_floats(magnitude | (bits & 128) << 24) * scale)


def decoder(format: FP8, shape: Shape, dtype: torch.dtype) -> Decoder:
    return Decoder(_decode(), np.array([shape.inputs, format.block_width, format.row_bytes(shape.inputs)], np.int64))
