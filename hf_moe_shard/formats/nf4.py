"""4-bit NormalFloat (Dettmers et al., QLoRA), with the values that bitsandbytes gives each expert's matrix.

One expert's bytes, in order, zero-padded to a multiple of 16:

    codes    N·K/2 bytes, row by row, the first of each pair in the high nibble
    scales   an fp32 per block
or, with double quantization,
    codes
    scales   a byte per block, indexing SCALE_LEVELS; padded to a multiple of 4
    groups   an fp32 per 256 blocks
    offset   an fp32: a block's scale is SCALE_LEVELS[byte] · group + offset
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import PackedFormat, Shape

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
BLOCKS_PER_GROUP = 256

# fmt: off
LEVELS = torch.tensor([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
], dtype=torch.float32, device="cpu")
# fmt: on


def midpoints(levels: Tensor) -> Tensor:
    return (levels[:-1] + levels[1:]) / 2


def _scale_levels() -> Tensor:
    """The 8-bit dynamic type: seven decades, each cut into twice as many steps as the one below."""
    decades = [
        midpoints(torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")) * 10 ** (decade - 6)
        for decade in range(7)
    ]
    positive = torch.cat(decades)
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])


SCALE_LEVELS = _scale_levels()


class Sections(NamedTuple):
    """Where each part of an expert's bytes starts."""

    scales: int
    groups: int
    offset: int
    end: int


@dataclass(frozen=True)
class NF4(PackedFormat):
    name = "nf4"

    block_size: int = 64
    double_quant: bool = False

    def __post_init__(self) -> None:
        if type(self.block_size) is not int or self.block_size not in BLOCK_SIZES:
            raise ValueError(f"NF4 block_size must be one of {BLOCK_SIZES}, not {self.block_size!r}")
        if not isinstance(self.double_quant, bool):
            raise ValueError(f"NF4 double_quant must be True or False, not {self.double_quant!r}")

    def sections(self, shape: Shape) -> Sections:
        values = shape.outputs * shape.inputs
        scales, blocks = values // 2, values // self.block_size
        if not self.double_quant:
            end = scales + 4 * blocks
            return Sections(scales, end, end, end)
        groups = scales + blocks + -blocks % 4
        offset = groups + 4 * -(-blocks // BLOCKS_PER_GROUP)
        return Sections(scales, groups, offset, offset + 4)

    def expert_bytes(self, shape: Shape) -> int:
        if shape.inputs % self.block_size:
            fitting = [size for size in BLOCK_SIZES if shape.inputs % size == 0]
            advice = f"use block_size={fitting[-1]}" if fitting else "no NF4 block size does, so keep it as float"
            raise ValueError(f"the block size {self.block_size} does not divide its width {shape.inputs}: {advice}")
        end = self.sections(shape).end
        return end + -end % 16

    def pack(self, values: Tensor) -> Tensor:
        indices, scales = _nearest(values.float().reshape(len(values), -1, self.block_size), LEVELS)
        indices = indices.flatten(1)
        return self.assemble(indices[:, 0::2] << 4 | indices[:, 1::2], scales)

    def assemble(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Lay out uint8 codes `[E, N·K/2]` and fp32 block scales `[E, blocks]`."""
        parts = [scales.view(torch.uint8)]
        if self.double_quant:
            blocks = scales.shape[1]
            # Summed in fp64, so that the bytes do not depend on the thread count or on the device.
            offset = scales.double().mean(1, keepdim=True).float()
            centred = F.pad(scales - offset, (0, -blocks % BLOCKS_PER_GROUP))
            indices, groups = _nearest(centred.unflatten(1, (-1, BLOCKS_PER_GROUP)), SCALE_LEVELS)
            parts = [indices.flatten(1)[:, : blocks + -blocks % 4], groups.view(torch.uint8), offset.view(torch.uint8)]
        data = torch.cat([codes, *parts], dim=1)
        return F.pad(data, (0, -data.shape[1] % 16))

    def join(self, matrices: Sequence[Tensor], shape: Shape) -> Tensor:
        if self.double_quant:
            raise NotImplementedError("Doubly quantized NF4 matrices cannot be joined exactly")
        at = self.sections(shape)
        codes, scales = (
            torch.cat([m[start:end] for m in matrices]) for start, end in ((0, at.scales), (at.scales, at.end))
        )
        return self.assemble(codes[None], scales.view(torch.float32)[None])[0]

    def decode(self, data: Tensor, shape: Shape) -> Tensor:
        data, at = data.reshape(shape.experts, -1), self.sections(shape)
        codes = data[:, : at.scales]
        levels = LEVELS.to(data.device)[torch.stack([codes >> 4, codes & 15], dim=-1).int()]
        blocks = levels.view(shape.experts, -1, self.block_size)
        return (blocks * self._scales(data, at, blocks.shape[1])[..., None]).view(shape)

    def _scales(self, data: Tensor, at: Sections, blocks: int) -> Tensor:
        if not self.double_quant:
            return data[:, at.scales : at.end].view(torch.float32)
        levels = SCALE_LEVELS.to(data.device)[data[:, at.scales : at.scales + blocks].int()]
        groups = data[:, at.groups : at.offset].view(torch.float32).repeat_interleave(BLOCKS_PER_GROUP, dim=1)
        return levels * groups[:, :blocks] + data[:, at.offset : at.end].view(torch.float32)


def _nearest(blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each block by its largest magnitude; return the nearest level's index for each value, and the scales."""
    scales = blocks.abs().amax(-1)
    scaled = blocks * (1 / scales.clamp(min=1e-38))[..., None]
    return torch.bucketize(scaled, midpoints(levels).to(blocks.device), out_int32=True).to(torch.uint8), scales
