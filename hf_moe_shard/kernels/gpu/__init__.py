"""The GPU backend, in Triton. Given a decoder, no op waits for the device or launches a kernel per expert."""

from functools import partial

import torch
from torch import Tensor

from ...formats import Float, Shape, Weight
from ..reference import Backend, Matmul, note_slow_path
from . import rowwise
from .decoders import has_decoder, unwrapped
from .launch import contiguous
from .matmul import Arguments, decode, grouped_matmul
from .outer import grouped_outer
from .rotary import rotate
from .routes import Thresholds, by_cublas, suits_cublas, through_scratch

_FLOAT = Float()


class TritonBackend(Backend):
    name = "triton"
    route, combine, outer = staticmethod(rowwise.route), staticmethod(rowwise.combine), staticmethod(grouped_outer)
    swiglu, swiglu_backward = staticmethod(rowwise.swiglu), staticmethod(rowwise.swiglu_backward)
    cross_entropy_, rms_norm = staticmethod(rowwise.cross_entropy_), staticmethod(rowwise.rms_norm)
    rotate = staticmethod(rotate)

    def __init__(self) -> None:
        self.thresholds = Thresholds.from_environment()

    def decode(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        weight = unwrapped(weight)
        if has_decoder(weight):
            return decode(weight, dtype)
        note_slow_path(weight.format, self.name)
        return super().decode(weight, dtype)

    def reduce(
        self, x: Tensor, factor: Tensor, offsets: Tensor | None, gather: Tensor | None, transpose: bool, scale: float
    ) -> Tensor:
        weight = Weight(_FLOAT, factor, Shape(*(1, *factor.shape)[-3:]))
        return self.multiply(Matmul(x, weight, offsets, gather, transpose, None, None, torch.float32), float(scale))

    def multiply(self, call: Matmul, scale: float = 1.0, route: str | None = None) -> Tensor:
        (x, weight, offsets, gather, transpose, low_rank, bias, out_dtype), size = call, call.checked_shape()
        out, weight = x.new_empty(*size, dtype=out_dtype or x.dtype), unwrapped(weight)
        if out_dtype not in (None, torch.float32):
            x = x.to(out.dtype)
        reduced, factor = (None, None) if low_rank is None else (low_rank[0].contiguous(), low_rank[1].contiguous())
        tensors = out, x.contiguous(), contiguous(gather), contiguous(offsets), reduced, factor, contiguous(bias)
        arguments = Arguments(*tensors, weight.shape.experts, transpose, scale)
        if not size[0]:
            return out
        if suits_cublas(arguments, weight):
            by_cublas(arguments, weight)
        elif (route := route or self.route_for(arguments, weight)) == "plain":
            return Backend().multiply(call).mul_(scale)
        elif route == "scratch":
            through_scratch(arguments, weight, partial(TritonBackend.decode, self))
        else:
            grouped_matmul(arguments, weight, 0, route == "few")
        return out

    def route_for(self, call: Arguments, weight: Weight) -> str:
        return self.thresholds.route(weight, call.out.shape[0] / call.experts)
