"""The GPU backend, in Triton. Given a decoder, no op waits for the device or launches a kernel per expert."""

import torch
from torch import Tensor

from ...formats import Weight
from ..reference import Backend, LogitTransform, LowRank, Routing, note_slow_path
from . import decode, loss, norm, routing, swiglu
from .decoders import has_decoder, unwrapped
from .launch import contiguous
from .matmul import Product
from .outer import grouped_outer
from .routes import Thresholds, multiply


class TritonBackend(Backend):
    name = "triton"

    def __init__(self) -> None:
        self.thresholds = Thresholds.from_environment()

    def decode(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        weight = unwrapped(weight)
        if has_decoder(weight):
            return decode.decode(weight, dtype)
        note_slow_path(weight.format, self.name)
        return super().decode(weight, dtype)

    def route(self, choices: Tensor, experts: int) -> Routing:
        return routing.route(choices, experts)

    def matmul(
        self,
        x: Tensor,
        weight: Weight,
        offsets: Tensor | None = None,
        *,
        gather: Tensor | None = None,
        transpose: bool = False,
        low_rank: LowRank | None = None,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        experts, columns, depth = weight.shape
        if transpose:
            columns, depth = depth, columns
        rows = (x if gather is None else gather).shape[0]
        reduced, factor = low_rank or (None, None)
        # Kernels read by address, so a wrong size would not fail by itself.
        if x.shape[1] != depth:
            raise ValueError(f"Rows of width {x.shape[1]} cannot multiply a weight that takes {depth}")
        if (groups := 1 if offsets is None else offsets.shape[0] - 1) != experts:
            raise ValueError(f"Rows sorted among {groups} experts cannot multiply a weight that has {experts}")
        if low_rank is not None:
            count, rank = low_rank.rows.shape
            sides = (rank, columns) if transpose else (columns, rank)
            if count != rows or (1, *low_rank.factor.shape)[-3:] != (experts, *sides):
                raise ValueError(f"A LoRA factor of shape {tuple(low_rank.factor.shape)} does not fit {weight.shape}")
        if bias is not None and bias.numel() != experts * columns:
            raise ValueError(f"A bias of shape {tuple(bias.shape)} does not fit {weight.shape}")

        out = x.new_empty((rows, columns), dtype=out_dtype or x.dtype)
        if out.dtype not in (x.dtype, torch.float32):
            x = x.to(out.dtype)
        if rows:
            gather, offsets, reduced, factor, bias = map(contiguous, (gather, offsets, reduced, factor, bias))
            product = Product(out, x.contiguous(), gather, offsets, reduced, factor, bias, experts, transpose)
            multiply(product, unwrapped(weight), self.thresholds, self.decode)
        return out

    def outer(
        self,
        left: Tensor,
        right: Tensor,
        offsets: Tensor | None = None,
        *,
        gather_left: Tensor | None = None,
        gather_right: Tensor | None = None,
        out_dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        return grouped_outer(left, right, offsets, gather_left, gather_right, out_dtype)

    def swiglu(self, gate_up: Tensor, row_weights: Tensor) -> Tensor:
        return swiglu.swiglu(gate_up, row_weights)

    def swiglu_backward(self, grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        return swiglu.swiglu_backward(grad, gate_up, row_weights)

    def combine(self, values: Tensor, rows: Tensor) -> Tensor:
        return routing.combine(values, rows)

    def cross_entropy_(self, logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float) -> Tensor:
        return loss.cross_entropy_(logits, labels, transform, smoothing)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, grad: Tensor | None = None) -> Tensor:
        return norm.rms_norm(x, weight, epsilon, grad)
