"""4-bit or 8-bit integers in groups, with or without activation order."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ....formats import Int4, Shape
from .interface import Decoder
from .runs import RUN, centred, locate, read, read_nibbles, read_words, spread


def decoder(format: Int4, shape: Shape, device: torch.device) -> Decoder:
    layout = format.row_bytes(shape.inputs), *format.sections(shape.inputs)[:2], format.ordered_rows
    settings = format.group_size, getattr(tl, format.scale_dtype), bool(format.ordered_rows), format.bits
    return Decoder(tile, layout, settings)


@triton.jit
def tile(matrix: tl.tuple, n: tensor, k: tensor, SETTINGS: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    data, _, layout, N, K = matrix
    SCALE: constexpr = SETTINGS[1]
    row_bytes, scales_at, zeros_at, ordered_rows = layout
    rows, runs, inside = locate(n, k, N, K, ROWS, COLUMNS)
    at = data + rows.to(tl.int64) * row_bytes
    if SETTINGS[2]:
        # Neighbouring columns are in different groups, so here each value has to fetch its own scale.
        part = (rows // ordered_rows).to(tl.int64)
        order = data + part * 2 * K + part * ordered_rows * row_bytes
        at += (part + 1) * 2 * K
        columns = runs * RUN + tl.arange(0, RUN)[None, None, :]
        groups = tl.load(order.to(tl.pointer_type(tl.int16)) + columns, inside, 0).to(tl.int32)
    else:
        groups = runs // (SETTINGS[0] // RUN)
    scales = read(at + scales_at + groups * (SCALE.primitive_bitwidth // 8), inside, SCALE)
    if SETTINGS[3] == 8:
        codes = spread(read_words(at + runs * RUN, inside, 4))
    else:
        codes = spread(read_nibbles(at + (runs >> 1) * RUN, runs, inside, 4))
    return tl.reshape(centred(codes, read(at + zeros_at + groups, inside, tl.uint8)) * scales, (ROWS, COLUMNS))
