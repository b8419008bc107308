"""The three ways to multiply by a weight, and the choice among them."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import Float, Weight, float_weight
from .decoders import has_decoder
from .matmul import Arguments, grouped_matmul

Decode = Callable[[Weight, torch.dtype], Tensor]

THRESHOLDS_VARIABLE = "HF_MOE_SHARD_GPU_THRESHOLDS"
SCRATCH_BYTES = 1 << 30
"""A weight that decodes to more than this is taken a few experts at a time."""
REFERENCE_VALUES = 1 << 25
"""The same for a reference decode, whose temporaries are several times its result."""


class Thresholds(NamedTuple):
    """In mean rows per expert. The defaults come from counting instructions, and serve only where nothing is timed."""

    few: float = 2
    """Up to here, each row is a matrix-vector product of its own."""
    scratch: float = 512
    """From here, decoding once into memory costs less than decoding again for every tile of rows."""

    @classmethod
    def from_environment(cls) -> "Thresholds":
        text = os.environ.get(THRESHOLDS_VARIABLE)
        if not text:
            return cls()
        try:
            few, scratch = map(float, text.split(","))
        except ValueError:
            raise ValueError(f"{THRESHOLDS_VARIABLE} must be two numbers, such as 2,512, not {text!r}") from None
        return cls(few, scratch)

    def route(self, weight: Weight, rows_per_expert: float) -> str:
        wanted = "few" if rows_per_expert <= self.few else "fused" if rows_per_expert < self.scratch else "scratch"
        return wanted if wanted in (routes := routes_for(weight)) else routes[-1]


ONLY = {
    "few": Thresholds(float("inf"), float("inf")),
    "fused": Thresholds(0, float("inf")),
    "scratch": Thresholds(0, 0),
}
"""Thresholds that force each route."""


def routes_for(weight: Weight) -> tuple[str, ...]:
    if type(weight.format) is Float:
        return "few", "fused"
    return tuple(ONLY) if has_decoder(weight) else ("scratch",)


def through_scratch(call: Arguments, weight: Weight, decode: Decode) -> None:
    (experts, outputs, inputs), dtype = weight.shape, call.out.dtype
    ours = has_decoder(weight)
    step = max(1, (SCRATCH_BYTES // dtype.itemsize if ours else REFERENCE_VALUES) // (outputs * inputs))
    for first in range(0, experts, step):
        data = weight.data if step >= experts else weight.data[first : first + step]
        piece = Weight(weight.format, data, weight.shape._replace(experts=min(step, experts - first)))
        floats = float_weight(decode(piece, dtype))
        if suits_cublas(call, floats):
            by_cublas(call, floats)
        else:
            grouped_matmul(call, floats, first)


def suits_cublas(call: Arguments, weight: Weight) -> bool:
    # With an update, cuBLAS would need a second pass over the result, and would round it twice.
    plain = call.offsets is None and call.gather is None and call.reduced is None and call.scale == 1
    dtype, bias = call.out.dtype, call.bias
    return plain and call.x.dtype == weight.data.dtype == dtype and (bias is None or bias.dtype == dtype)


def by_cublas(call: Arguments, weight: Weight) -> None:
    matrix = weight.decode(call.out.dtype)[0].detach()
    matrix = matrix if call.transpose else matrix.T
    if call.bias is None:
        torch.mm(call.x.detach(), matrix, out=call.out)
    else:
        torch.addmm(call.bias.detach().view(-1), call.x.detach(), matrix, out=call.out)
