"""4-bit integers in groups, `(q - zero) · scale`: what AWQ, GPTQ and compressed-tensors all store, in one layout.

Each row's bytes, zero-padded to a multiple of 4:

    codes    K/2 bytes; in each run of 32 values, byte j has value j in its low nibble and value j + 16 in its high one
    scales   one per group, in `scale_dtype`
    zeros    a byte per group

With activation order, every `ordered_rows` rows follow an int16 `[K]` that gives each column's group.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import PackedFormat, Shape

RUN = 32


@dataclass(frozen=True)
class Int4(PackedFormat):
    name = "int4"

    group_size: int
    scale_dtype: str = "float16"
    ordered_rows: int = 0

    def __post_init__(self) -> None:
        if self.group_size < 1 or self.group_size % RUN:
            raise ValueError(f"the group size must be a multiple of {RUN}, not {self.group_size}")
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

    def row_bytes(self, inputs: int) -> int:
        size = inputs // 2 + self.groups(inputs) * (self.scale_type.itemsize + 1)
        return size + -size % 4

    def expert_bytes(self, shape: Shape) -> int:
        if shape.inputs % RUN:
            raise ValueError(f"its width {shape.inputs} is not a multiple of {RUN}")
        tables = shape.outputs // self.ordered_rows if self.ordered_rows else 0
        return shape.outputs * self.row_bytes(shape.inputs) + tables * 2 * shape.inputs

    def assemble(self, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None = None) -> Tensor:
        """One matrix's bytes, from uint8 codes `[N, K]`, and scales and zeros `[N, groups]`."""
        halves = codes.unflatten(1, (-1, 2, RUN // 2))
        nibbles = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
        rows = torch.cat([nibbles, scales.flatten().view(torch.uint8).view(len(codes), -1), zeros], dim=1)
        data = F.pad(rows, (0, -rows.shape[1] % 4)).flatten()
        return data if order is None else torch.cat([order.to(torch.int16).view(torch.uint8), data])

    def decode(self, data: Tensor, shape: Shape) -> Tensor:
        width, groups = shape.inputs, self.groups(shape.inputs)
        if self.ordered_rows:
            parts = data.reshape(shape.experts * shape.outputs // self.ordered_rows, -1)
            order, data = parts[:, : 2 * width].view(torch.int16).long(), parts[:, 2 * width :]
        else:
            order = torch.arange(width, device=data.device)[None] // self.group_size
        rows = data.reshape(len(order), -1, self.row_bytes(width))
        nibbles, scales, zeros, _ = rows.tensor_split(
            [width // 2, end := width // 2 + groups * self.scale_type.itemsize, end + groups], dim=-1
        )
        runs = nibbles.unflatten(-1, (-1, RUN // 2))
        codes = torch.cat([runs & 15, runs >> 4], dim=-1).flatten(-2).float()
        columns = order[:, None].expand(codes.shape)
        scales = scales.view(self.scale_type).float()
        return ((codes - zeros.gather(-1, columns)) * scales.gather(-1, columns)).view(shape)
