"""Integers in groups, `(q - zero) · scale`: what AWQ, GPTQ, AutoRound and compressed-tensors store, in one layout.

Each row's bytes, zero-padded to a multiple of 4:

    codes    with 8 bits, K bytes; with 4, K/2, as `pack_runs` orders them
    scales   one per group, in `scale_dtype`
    zeros    a byte per group

With activation order, every `ordered_rows` rows follow an int16 `[K]` that gives each column's group.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import PackedFormat, Shape

RUN = 32


def pack_runs(codes: Tensor) -> Tensor:
    """4-bit codes `[..., K]` as bytes `[..., K/32, 16]`: byte j of a run has its code j below its code j + 16."""
    halves = codes.unflatten(-1, (-1, 2, RUN // 2))
    return halves[..., 0, :] | halves[..., 1, :] << 4


def unpack_runs(runs: Tensor) -> Tensor:
    return torch.cat([runs & 15, runs >> 4], dim=-1).flatten(-2)


@dataclass(frozen=True)
class Int4(PackedFormat):
    name = "int4"
    bits: ClassVar[int] = 4

    group_size: int
    scale_dtype: str = "float16"
    ordered_rows: int = 0

    def __post_init__(self) -> None:
        if self.scale_dtype not in ("float16", "bfloat16", "float32"):
            raise ValueError(f"scales must be floats, not {self.scale_dtype}")

    @property
    def by_rows(self) -> bool:  # type: ignore[override]
        return not self.ordered_rows

    @property
    def scale_type(self) -> torch.dtype:
        return getattr(torch, self.scale_dtype)

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group_size)

    def sections(self, inputs: int) -> tuple[int, int, int]:
        """Where in a row the scales start, the zeros start, and the zeros end."""
        zeros = (scales := inputs * self.bits // 8) + self.groups(inputs) * self.scale_type.itemsize
        return scales, zeros, zeros + self.groups(inputs)

    def row_bytes(self, inputs: int) -> int:
        size = self.sections(inputs)[-1]
        return size + -size % 4

    def expert_bytes(self, shape: Shape) -> int:
        if shape.inputs % RUN or self.group_size % RUN or self.group_size < 1:
            raise ValueError(f"its width {shape.inputs} and group size {self.group_size} must be multiples of {RUN}")
        tables = shape.outputs // self.ordered_rows if self.ordered_rows else 0
        return shape.outputs * self.row_bytes(shape.inputs) + tables * 2 * shape.inputs

    def assemble(self, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None = None) -> Tensor:
        """From uint8 codes `[..., N, K]`, and scales and zeros `[..., N, groups]`. An `order` is one matrix's."""
        scale_bytes = scales.flatten().contiguous().view(torch.uint8).view(*codes.shape[:-1], -1)
        rows = torch.cat([pack_runs(codes).flatten(-2) if self.bits == 4 else codes, scale_bytes, zeros], dim=-1)
        data = F.pad(rows, (0, -rows.shape[-1] % 4)).flatten(-2)
        return data if order is None else torch.cat([order.to(torch.int16).view(torch.uint8), data])

    def decode(self, data: Tensor, shape: Shape) -> Tensor:
        width = shape.inputs
        if self.ordered_rows:
            parts = data.reshape(shape.experts * shape.outputs // self.ordered_rows, -1)
            order, data = parts[:, : 2 * width].view(torch.int16).long(), parts[:, 2 * width :]
        else:
            order = torch.arange(width, device=data.device)[None] // self.group_size
        rows = data.reshape(len(order), -1, self.row_bytes(width))
        codes, scales, zeros, _ = rows.tensor_split(self.sections(width), dim=-1)
        codes = (unpack_runs(codes.unflatten(-1, (-1, RUN // 2))) if self.bits == 4 else codes).float()
        columns = order[:, None].expand(codes.shape)
        scales = scales.view(self.scale_type).float()
        return ((codes - zeros.gather(-1, columns)) * scales.gather(-1, columns)).view(shape)


@dataclass(frozen=True)
class Int8(Int4):
    name = "int8"
    bits = 8
