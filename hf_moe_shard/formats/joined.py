"""Two matrices of different formats, one above the other, as when a GGUF file quantizes gate and up differently."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import PackedFormat, Shape, Weight


@dataclass(frozen=True)
class Joined(PackedFormat):
    """Each expert is the first half's bytes and then the second's."""

    name = "joined"

    first: PackedFormat
    second: PackedFormat

    def expert_bytes(self, shape: Shape) -> int:
        return self.first.expert_bytes(half(shape)) + self.second.expert_bytes(half(shape))

    def decode(self, data: Tensor, shape: Shape) -> Tensor:
        top, bottom = data.reshape(shape.experts, -1).tensor_split([self.first.expert_bytes(half(shape))], dim=1)
        return torch.cat([self.first.decode(top, half(shape)), self.second.decode(bottom, half(shape))], dim=1)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "first": self.first.to_dict(), "second": self.second.to_dict()}


def half(shape: Shape) -> Shape:
    return shape._replace(outputs=shape.outputs // 2)


def halves_step(weight: Weight) -> int:
    """How far apart in the matrix each half's rows are, if its bytes are a view of two halves in a file. Else 0.

    `[E, 2, bytes]` is the top and then the bottom, and `[E, N / 2, 2, bytes]` the even and the odd rows.
    """
    _, data, (experts, outputs, _) = weight
    if data.is_contiguous() or data.dtype != torch.uint8 or data.stride(-1) != 1 or outputs % 2:
        return 0
    if data.shape[:-1] == (experts, 2):
        return 1
    return 2 if data.shape[:-1] == (experts, outputs // 2, 2) and data.stride(1) == data.shape[3] else 0
