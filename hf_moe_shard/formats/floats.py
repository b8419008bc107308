"""Unpacked weights, in fp32, bf16 or fp16."""

from dataclasses import dataclass

from torch import Tensor

from .base import Format, Shape, Weight


@dataclass(frozen=True)
class Float(Format):
    name = "float"

    transposed: bool = False
    """Stored as `[E, K, N]`, as some families do."""

    def decode(self, data: Tensor, shape: Shape) -> Tensor:
        stack = data.reshape(shape.experts, *data.shape[-2:])
        return stack.mT if self.transposed else stack


def float_weight(data: Tensor) -> Weight:
    """View `[E, N, K]` or `[N, K]` as a weight."""
    return Weight(Float(), data, Shape(data.shape[0] if data.dim() == 3 else 1, data.shape[-2], data.shape[-1]))
