"""The GPU backend, in Triton. Given a decoder, no op waits for the device or launches a kernel per expert."""

import torch
from torch import Tensor

from ...formats import Weight
from ..reference import Backend, Matmul, note_slow_path
from . import rowwise
from .decoders import has_decoder, unwrapped
from .launch import contiguous
from .matmul import Arguments, decode
from .outer import grouped_outer
from .routes import Thresholds, multiply


class TritonBackend(Backend):
    name = "triton"
    route, combine, outer = staticmethod(rowwise.route), staticmethod(rowwise.combine), staticmethod(grouped_outer)
    swiglu, swiglu_backward = staticmethod(rowwise.swiglu), staticmethod(rowwise.swiglu_backward)
    cross_entropy_, rms_norm = staticmethod(rowwise.cross_entropy_), staticmethod(rowwise.rms_norm)

    def __init__(self) -> None:
        self.thresholds = Thresholds.from_environment()

    def decode(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        weight = unwrapped(weight)
        if has_decoder(weight):
            return decode(weight, dtype)
        note_slow_path(weight.format, self.name)
        return super().decode(weight, dtype)

    def multiply(self, call: Matmul) -> Tensor:
        (x, weight, offsets, gather, transpose, low_rank, bias, out_dtype), (rows, columns) = call, call.checked_shape()
        experts, (reduced, factor) = weight.shape.experts, low_rank or (None, None)
        out = x.new_empty((rows, columns), dtype=out_dtype or x.dtype)
        if out.dtype not in (x.dtype, torch.float32):
            x = x.to(out.dtype)
        if rows:
            gather, offsets, reduced, factor, bias = map(contiguous, (gather, offsets, reduced, factor, bias))
            arguments = Arguments(out, x.contiguous(), gather, offsets, reduced, factor, bias, experts, transpose)
            multiply(arguments, unwrapped(weight), self.thresholds, self.decode)
        return out
