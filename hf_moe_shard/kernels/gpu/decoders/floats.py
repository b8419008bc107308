"""Unpacked weights, in either order."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ....formats import Float, Shape
from .interface import Decoder


def decoder(format: Float, shape: Shape, device: torch.device) -> Decoder:
    return Decoder(tile, (1, shape.outputs) if format.transposed else (shape.inputs, 1))


@triton.jit
def tile(matrix: tl.tuple, n: tensor, k: tensor, SETTINGS: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    data, _, layout, N, K = matrix
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (rows < (N - n).to(tl.int32)) & (columns < (K - k).to(tl.int32))
    corner = data + n * layout[0] + k * layout[1]
    return tl.load(corner + (rows * layout[0] + columns * layout[1]), inside, 0.0)
