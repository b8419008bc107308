import numpy as np
import torch

from ....formats import Float, Shape
from .. import vectors as v
from ..rows import item_bytes, load_as_floats, read_run
from ..target import KINDS, LANES
from .interface import AHEAD, Decoder, row_dots, tile_decoder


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


@row_dots
def _dot(
    parameters: int, expert: int, row: int, rows: int, x: int, exact: int, work: int, out: int, stride: int
) -> None:
    kind, width = v.int64_at(parameters), v.int64_at(parameters + 8)
    at, step = expert + row * width * item_bytes(kind), LANES * item_bytes(kind)
    for index in range(rows):
        even = odd = v.splat(0)
        for values in range(x, x + 4 * width, 2 * v.VECTOR_BYTES):
            v.prefetch(at + AHEAD)
            even = v.fma(load_as_floats(at, kind), v.load(values), even)
            odd = v.fma(load_as_floats(at + step, kind), v.load(values + v.VECTOR_BYTES), odd)
            at += 2 * step
        v.set_float(out + index * stride, v.total(even + odd))


def decoder(format: Float, shape: Shape, dtype: torch.dtype) -> Decoder:
    width = shape.outputs if format.transposed else shape.inputs
    return Decoder(_decode(), np.array([KINDS[dtype], width], np.int64), 0 if width % (2 * LANES) else _dot())
