"""A matrix whose top and bottom halves are GGUF blocks of different types, or lie apart as they did in their file."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ....formats import GGUF, Format, Joined, Shape
from ....formats.joined import half
from . import gguf
from .gguf import tile as gguf_tile
from .interface import Decoder


def decoder(format: Joined, shape: Shape, device: torch.device) -> Decoder | None:
    distance = format.first.expert_bytes(half(shape))
    return spaced(format.first, format.second, shape, device, distance, format.expert_bytes(shape))


def spaced(
    first: Format, second: Format, shape: Shape, device: torch.device, distance: int, expert_stride: int
) -> Decoder | None:
    """The second half starts `distance` bytes after the first. None if that leaves a scale misaligned."""
    if not (isinstance(first, GGUF) and isinstance(second, GGUF)):
        return None
    top = gguf.decoder(first, shape, device, (expert_stride,))
    bottom = gguf.decoder(second, shape, device, (expert_stride, distance))
    if top is None or bottom is None:
        return None
    return Decoder(tile, (shape.outputs // 2, distance), (top.settings, bottom.settings), top.tables)


@triton.jit
def tile(matrix: tl.tuple, n: tensor, k: tensor, SETTINGS: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    data, tables, layout, _, K = matrix
    height, distance = layout
    values = tl.zeros((ROWS, COLUMNS), tl.float32)
    if n < height:
        values = gguf_tile((data, tables, layout, height, K), n, k, SETTINGS[0], ROWS, COLUMNS)
    if n + ROWS > height:
        values += gguf_tile((data + distance, tables, layout, height, K), n - height, k, SETTINGS[1], ROWS, COLUMNS)
    return values
