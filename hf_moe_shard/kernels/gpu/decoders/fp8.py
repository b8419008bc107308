"""FP8 (e4m3) with block scales, by way of fp16, since sm_80 has no fp8 instructions."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ....formats import FP8, Shape
from .interface import Decoder
from .runs import RUN, locate, read, read_words, spread


def decoder(format: FP8, shape: Shape, device: torch.device) -> Decoder:
    return Decoder(tile, (format.row_bytes(shape.inputs),), (format.block_width,))


@triton.jit
def tile(matrix: tl.tuple, n: tensor, k: tensor, SETTINGS: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    data, _, layout, N, K = matrix
    rows, runs, inside = locate(n, k, N, K, ROWS, COLUMNS)
    at = data + rows.to(tl.int64) * layout[0]
    codes = spread(read_words(at + runs * RUN, inside, 4))
    # With the sign moved up a bit, this is the fp16 of the value over 256, subnormals included. 127 is NaN.
    bits = tl.where(codes & 127 == 127, 0x7E00, (codes + (codes & 128)) << 7)
    scales = read(at + K + runs // (SETTINGS[0] // RUN) * 4, inside, tl.float32) * 256
    return tl.reshape(bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * scales, (ROWS, COLUMNS))
