"""A matrix whose halves have their own decoders and lie apart, as gate and up do in a mapped file.

The halves are its top and bottom or, with a `step` of 2, its even and odd rows.
"""

import numpy as np

from .. import vectors as v
from ..target import inline
from .interface import Decoder, Stored, decode_tile, dot_rows, row_dots, tile_decoder


@inline
def _half(parameters: int, expert: int, half: int, row: int, rows: int) -> tuple[Stored, int, int, int]:
    """One half, the first wanted row in it, how many are, and how many come before."""
    step, height, at = v.int64_at(parameters), v.int64_at(parameters + 8), parameters + 16 + 32 * half
    stored = v.int64_at(at), v.int64_at(at + 8), expert + v.int64_at(at + 16), 0, v.int64_at(at + 24)
    origin = half * height if step == 1 else half
    first, end = max(0, (row - origin + step - 1) // step), min(height, (row + rows - origin + step - 1) // step)
    return stored, first, end - first, origin + first * step - row


@tile_decoder
def _decode(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    for half in range(2):
        stored, first, count, before = _half(parameters, expert, half, row, rows)
        decode_tile(stored, 0, first, count, column, columns, out + before * stride, stride * v.int64_at(parameters))


@row_dots
def _dot(
    parameters: int, expert: int, row: int, rows: int, x: int, exact: int, work: int, out: int, stride: int
) -> None:
    for half in range(2):
        stored, first, count, before = _half(parameters, expert, half, row, rows)
        if count > 0:
            dot_rows(stored, 0, first, count, x, exact, work, out + before * stride, stride * v.int64_at(parameters))


def decoder(top: Decoder, bottom: Decoder, height: int, distance: int, step: int) -> Decoder:
    parameters = [step, height]
    for half, offset in ((top, 0), (bottom, distance)):
        parameters += [half.address, half.parameters.ctypes.data, offset, half.dot]
    return Decoder(_decode(), np.array(parameters, np.int64), _dot() if top.dot and bottom.dot else 0, (top, bottom))
