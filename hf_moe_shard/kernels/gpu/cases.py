"""Small calls of each op, with the types and widths of a real one, that come out the same on any device."""

import math
from typing import Any

import torch
from torch import Tensor

from ...formats import Float, Shape, Weight
from ..reference import LowRank, Matmul
from .matmul import Arguments

_NOISE = torch.randn(10007, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
_ROWS, _SIDE, _VALUES = 21, 4096, 1 << 26


def sample_of(weight: Weight, offsets: Tensor | None = None) -> Weight:
    """A few of a packed weight's experts or rows. Floats are made up, since a LoRA factor may be all zeros."""
    format, data, (experts, outputs, inputs) = weight
    shape = Shape(min(experts, 8, max(2, _VALUES // (outputs * inputs))), outputs, inputs)
    if isinstance(format, Float):
        shape = Shape(shape.experts, *(min(side, _SIDE + side % 16) for side in shape[1:]))
        size = (shape.experts, shape.inputs, shape.outputs) if format.transposed else shape
        return Weight(format, Cases(data.device).values(*size, dtype=data.dtype), shape)
    if experts == 1 and outputs > _SIDE and getattr(format, "by_rows", False):
        return Weight(format, data.reshape(outputs, -1)[:_SIDE].flatten(), shape._replace(outputs=_SIDE))
    if experts > 1 and offsets is not None and len(busy := offsets.diff().nonzero()[:, 0]):
        # With offloading, only the experts that have rows may have been fetched.
        picked = data[busy.repeat(shape.experts)[: shape.experts]]
        return Weight(format, torch.empty_like(data[: shape.experts]).copy_(picked), shape)
    return Weight(format, data[: shape.experts] if experts > 1 else data, shape)


class Cases:
    """A method named after an op takes a real call's arguments, and gives a small one's."""

    def __init__(self, device: torch.device) -> None:
        self.noise = _NOISE.to(device)

    def values(self, *size: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        self.noise, count = self.noise.roll(997), math.prod(size)
        return (self.noise * scale).to(dtype).repeat(-(-count // len(_NOISE)))[:count].view(size)

    def indices(self, limit: int, *size: int) -> Tensor:
        return self.values(*size, dtype=torch.int32, scale=1 << 20) % limit

    def like(self, x: Any, rows: int = _ROWS) -> Any:
        return self.values(rows, *x.shape[1:], dtype=x.dtype) if isinstance(x, Tensor) else x

    def offsets(self, counts: list[int]) -> Tensor:
        return torch.tensor([0, *counts], device="cpu").cumsum(0).int().to(self.noise.device)

    def matmul(self, call: Arguments, weight: Weight, counts: list[int], spread: float = 1.0) -> Matmul:
        """`counts` are each expert's rows. With the weight's `spread`, no term of the sum hides another."""
        rows, (experts, columns, depth) = sum(counts), weight.shape
        (columns, depth), update = (depth, columns) if call.transpose else (columns, depth), None
        x = self.values(rows, depth, dtype=call.x.dtype, scale=depth**-0.5 / spread)
        if call.factor is not None:
            rank = call.factor.shape[-2 if call.transpose else -1]
            size = (rank, columns) if call.transpose else (columns, rank)
            factor = self.values(experts, *size, dtype=call.factor.dtype, scale=rank**-0.5)
            update = LowRank(self.values(rows, rank, dtype=torch.float32), factor)
        offsets = None if call.offsets is None else self.offsets(counts)
        gather = None if call.gather is None else self.indices(rows, rows)
        bias = None if call.bias is None else self.values(experts, columns, dtype=call.bias.dtype)
        weight = weight._replace(data=weight.data.to(x.device))
        return Matmul(x, weight, offsets, gather, call.transpose, update, bias, call.out.dtype)

    def decode(self, weight: Weight, dtype: torch.dtype) -> tuple:
        weight = sample_of(weight)
        return weight._replace(data=weight.data.to(self.noise.device)), dtype

    def route(self, choices: Tensor, experts: int) -> tuple:
        return self.indices(experts + 2, 2100, choices.shape[1]).to(choices.dtype) - 1, experts

    def outer(self, left: Tensor, right: Tensor, offsets: Any = None, *rest: Any) -> tuple:
        sides = [self.like(x[:, :_SIDE], 200) for x in (left, right)]
        gathers = [self.indices(200, 200) if isinstance(x, Tensor) else x for x in rest]
        return *sides, None if offsets is None else self.offsets([197, 0, 3]), *gathers

    def swiglu(self, *tensors: Tensor) -> tuple:
        return tuple(map(self.like, tensors))

    swiglu_backward = swiglu

    def combine(self, values: Tensor, rows: Tensor) -> tuple:
        return self.like(values), self.indices(_ROWS + 3, 9, rows.shape[1])

    def rms_norm(self, x: Tensor, weight: Tensor, *rest: Any) -> tuple:
        return self.like(x), self.like(weight, len(weight)), *map(self.like, rest)

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, gains: tuple, *rest: Any) -> tuple:
        heads = self.like(query), self.like(key), self.like(cos, 7), self.like(sin, 7)
        grads = [tuple(map(self.like, pair)) for pair in rest[1:]]
        return *heads, tuple(self.like(gain, cos.shape[1]) for gain in gains), rest[0], *grads

    def cross_entropy_(self, logits: Tensor, labels: Tensor, *rest: Any) -> tuple:
        return (
            self.like(logits),
            self.indices(logits.shape[1], _ROWS).long() * (self.indices(9, _ROWS).sign() * 2 - 1),
            *rest,
        )
