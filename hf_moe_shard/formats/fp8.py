"""FP8 (e4m3) with a scale for each block.

Each row is its K values and then an fp32 scale for every `block_width` of them. A checkpoint's scale for a block of
rows is repeated in each, which costs 3% and lets rows be cut and joined freely.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import PackedFormat, Shape


@dataclass(frozen=True)
class FP8(PackedFormat):
    name = "fp8"
    by_rows = True

    block_width: int = 128

    def row_bytes(self, inputs: int) -> int:
        return inputs + 4 * -(-inputs // self.block_width)

    def expert_bytes(self, shape: Shape) -> int:
        if shape.inputs % 32 or self.block_width % 32 or self.block_width < 1:
            raise ValueError(f"its width {shape.inputs} and block width {self.block_width} must be multiples of 32")
        return shape.outputs * self.row_bytes(shape.inputs)

    def assemble(self, values: Tensor, scales: Tensor) -> Tensor:
        """From e4m3 `[..., N, K]` and scales `[..., N, blocks]`."""
        scale_bytes = scales.float().flatten().contiguous().view(torch.uint8).view(*values.shape[:-1], -1)
        return torch.cat([values.view(torch.uint8), scale_bytes], dim=-1).flatten(-2)

    def decode(self, data: Tensor, shape: Shape) -> Tensor:
        values, scales = data.reshape(*shape[:2], -1).tensor_split([shape.inputs], dim=-1)
        scales = scales.view(torch.float32).repeat_interleave(self.block_width, dim=-1)[..., : shape.inputs]
        return values.view(torch.float8_e4m3fn).float() * scales
