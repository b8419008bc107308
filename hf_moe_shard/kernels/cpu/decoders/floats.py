import numpy as np
import torch

from ....formats import Float, Shape
from .. import vectors as v
from ..rows import item_bytes, read_run
from ..target import KINDS
from .interface import Decoder, tile_decoder


@tile_decoder
def _decode(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    kind, width = v.int64_at(parameters), v.int64_at(parameters + 8)
    size = item_bytes(kind)
    for index in range(rows):
        at = expert + ((row + index) * width + column) * size
        for ahead in range(0, columns * size, 64):
            v.prefetch(at + 4 * width * size + ahead)
        read_run(at, kind, columns, out + index * stride)


def decoder(format: Float, shape: Shape, dtype: torch.dtype) -> Decoder:
    return Decoder(_decode(), np.array([KINDS[dtype], shape.outputs if format.transposed else shape.inputs], np.int64))
