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
    """In mean rows per expert. The defaults come from counting instructions; benchmarks/gpu measures them."""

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


ONLY = {
    "few": Thresholds(float("inf"), float("inf")),
    "fused": Thresholds(0, float("inf")),
    "scratch": Thresholds(0, 0),
}
"""Thresholds that force each route."""


def multiply(call: Arguments, weight: Weight, thresholds: Thresholds, decode: Decode) -> None:
    rows_per_expert = call.out.shape[0] / call.experts
    few = rows_per_expert <= thresholds.few
    if isinstance(weight.format, Float):
        _multiply_floats(call, weight, 0, few)
    elif has_decoder(weight) and (few or rows_per_expert < thresholds.scratch):
        grouped_matmul(call, weight, few=few)
    else:
        _through_scratch(call, weight, few, decode)


def _through_scratch(call: Arguments, weight: Weight, few: bool, decode: Decode) -> None:
    (experts, outputs, inputs), dtype = weight.shape, call.out.dtype
    ours = has_decoder(weight)
    step = max(1, (SCRATCH_BYTES // dtype.itemsize if ours else REFERENCE_VALUES) // (outputs * inputs))
    for first in range(0, experts, step):
        data = weight.data if step >= experts else weight.data[first : first + step]
        piece = Weight(weight.format, data, weight.shape._replace(experts=min(step, experts - first)))
        _multiply_floats(call, float_weight(decode(piece, dtype)), first, few)


def _multiply_floats(call: Arguments, weight: Weight, first: int, few: bool) -> None:
    out, x, bias = call.out, call.x, call.bias
    plain = call.offsets is None and call.gather is None and call.reduced is None
    # With an update, cuBLAS would need a second pass over the result, and would round it twice.
    if not (plain and x.dtype == weight.data.dtype == out.dtype and (bias is None or bias.dtype == out.dtype)):
        grouped_matmul(call, weight, first, few)
        return
    matrix = weight.decode(out.dtype)[0].detach()
    matrix = matrix if call.transpose else matrix.T
    if bias is None:
        torch.mm(x.detach(), matrix, out=out)
    else:
        torch.addmm(bias.detach().view(-1), x.detach(), matrix, out=out)
