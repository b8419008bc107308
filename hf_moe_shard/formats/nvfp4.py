"""NVFP4: E2M1 codes, an e4m3 scale for every 16, and a global scale.

Each row's bytes, zero-padded to a multiple of 4:

    global scale   fp32; repeated in each row, so that gate and up can be joined though theirs differ
    blocks         for each 32 values, their two scales and then their 16 bytes of codes, ordered as in `Int4`
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import PackedFormat, Shape
from .int4 import RUN, pack_runs, unpack_runs

BLOCK_BYTES = 2 + RUN // 2
LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


@dataclass(frozen=True)
class NVFP4(PackedFormat):
    name = "nvfp4"
    by_rows = True
    LARGEST_SCALE: ClassVar[int] = 126
    """As a byte. Those above it are NaN or negative, which the decoders need not handle."""

    def row_bytes(self, inputs: int) -> int:
        size = 4 + inputs // RUN * BLOCK_BYTES
        return size + -size % 4

    def expert_bytes(self, shape: Shape) -> int:
        if shape.inputs % RUN:
            raise ValueError(f"its width {shape.inputs} is not a multiple of {RUN}")
        return shape.outputs * self.row_bytes(shape.inputs)

    def assemble(self, codes: Tensor, scales: Tensor, global_scales: Tensor) -> Tensor:
        """From uint8 codes `[..., N, K]`, the bytes of the scales `[..., N, K/16]`, and fp32 `[..., N, 1]`."""
        blocks = torch.cat([scales.unflatten(-1, (-1, 2)), pack_runs(codes)], dim=-1).flatten(-2)
        overall = global_scales.flatten().contiguous().view(torch.uint8).view(*codes.shape[:-1], 4)
        return F.pad(torch.cat([overall, blocks], dim=-1), (0, -blocks.shape[-1] % 4)).flatten(-2)

    def decode(self, data: Tensor, shape: Shape) -> Tensor:
        rows = data.reshape(*shape[:2], -1)
        blocks = rows[..., 4 : 4 + shape.inputs // RUN * BLOCK_BYTES].unflatten(-1, (-1, BLOCK_BYTES))
        scales = blocks[..., :2].view(torch.float8_e4m3fn).flatten(-2).float() * rows[..., :4].view(torch.float32)
        levels = torch.tensor(LEVELS, dtype=torch.float32, device=data.device)[unpack_runs(blocks[..., 2:]).int()]
        return levels * scales.repeat_interleave(RUN // 2, dim=-1)
