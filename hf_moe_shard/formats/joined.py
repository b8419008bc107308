"""Two matrices of different formats, one above the other, as when a GGUF file quantizes gate and up differently."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import PackedFormat, Shape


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
