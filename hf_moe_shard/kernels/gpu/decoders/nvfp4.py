"""NVFP4, by way of fp16, in which E2M1 codes and e4m3 scales are both a shift and a power of two away."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ....formats import NVFP4, Shape, nvfp4
from .interface import Decoder
from .runs import locate, read, read_nibbles, spread

_BLOCK_BYTES = constexpr(nvfp4.BLOCK_BYTES)


def decoder(format: NVFP4, shape: Shape, device: torch.device) -> Decoder:
    return Decoder(tile, (format.row_bytes(shape.inputs),))


@triton.jit
def tile(matrix: tl.tuple, n: tensor, k: tensor, SETTINGS: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    data, _, layout, N, K = matrix
    rows, runs, inside = locate(n, k, N, K, ROWS, COLUMNS)
    at = data + rows.to(tl.int64) * layout[0]
    block = at + 4 + (runs >> 1) * _BLOCK_BYTES
    codes = spread(read_nibbles(block + 2, runs, inside, 2))
    # As fp16 these are the value over 2^14 and the scale over 2^8, subnormals included.
    values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    scales = (read(block + (runs & 1), inside, tl.uint8) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    scales = scales.to(tl.float32) * (1 << 22) * read(at, (rows >= 0) & (rows < N), tl.float32)
    return tl.reshape(values * scales, (ROWS, COLUMNS))
