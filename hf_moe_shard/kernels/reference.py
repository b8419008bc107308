"""The ops, in plain PyTorch.

This class defines each op, is the oracle in tests, and runs on any device. A faster backend subclasses it.
No op records autograd history; `hf_moe_shard.experts` does that, once, for all backends.
"""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Format, PackedFormat, Weight, float_weight


class Routing(NamedTuple):
    """Each (token, choice) pair as a row, in a stable sort by expert. All int32.

    A choice outside `[0, E)` belongs to no expert here. Its row lies past `offsets[-1]`, or is left out.
    """

    offsets: Tensor
    """`[E + 1]`: expert e has rows `offsets[e]` up to `offsets[e + 1]`."""
    slots: Tensor
    """`[R]`: each row's `token · C + choice`."""
    tokens: Tensor
    """`[R]`: each row's token."""
    rows: Tensor
    """`[T, C]`: each choice's row; R or more if it was left out."""

    @classmethod
    def empty(cls, choices: Tensor, experts: int) -> "Routing":
        sizes = (experts + 1,), (choices.numel(),), (choices.numel(),), choices.shape
        return cls(*(choices.new_empty(size, dtype=torch.int32) for size in sizes))

    def first(self, count: int) -> "Routing":
        return self._replace(slots=self.slots[:count], tokens=self.tokens[:count])


class LowRank(NamedTuple):
    """A second product to add to a matmul's result, with the same `transpose`."""

    rows: Tensor
    """`[R, r]`, fp32."""
    factor: Tensor
    """`[E, N, r]`, or `[E, r, K]` when transposed. One expert may leave out E."""


class Matmul(NamedTuple):
    """Each row times its expert's matrix: `[R, K] -> [R, N]`, or `[R, N] -> [R, K]` with `transpose`.

    Row i is `x[gather[i]]` if `gather` is given. Without `offsets` there is one expert. Rows of no expert come out
    zero. `bias` is `[E, N]`. Products are as precise as `out_dtype` (by default x's), and are summed in fp32.
    """

    x: Tensor
    weight: Weight
    offsets: Tensor | None = None
    gather: Tensor | None = None
    transpose: bool = False
    low_rank: LowRank | None = None
    bias: Tensor | None = None
    out_dtype: torch.dtype | None = None

    def checked_shape(self) -> tuple[int, int]:
        """The result's rows and columns. Kernels read by address, so a wrong size would not fail by itself."""
        x, (experts, outputs, inputs), offsets, gather = self.x, self.weight.shape, self.offsets, self.gather
        columns, depth = (inputs, outputs) if self.transpose else (outputs, inputs)
        rows = (x if gather is None else gather).shape[0]
        if x.shape[1:] != (depth,):
            raise ValueError(f"Rows of width {x.shape[-1]} cannot multiply a weight that takes {depth}")
        if (groups := 1 if offsets is None else offsets.shape[0] - 1) != experts:
            raise ValueError(f"Rows sorted among {groups} experts cannot multiply a weight that has {experts}")
        if self.low_rank is not None:
            (count, rank), shape = self.low_rank.rows.shape, tuple(self.low_rank.factor.shape)
            if count != rows or (1, *shape)[-3:] != (
                experts,
                *((rank, columns) if self.transpose else (columns, rank)),
            ):
                raise ValueError(f"A LoRA factor of shape {shape} does not fit {self.weight.shape}")
        if self.bias is not None and self.bias.numel() != experts * columns:
            raise ValueError(f"A bias of shape {tuple(self.bias.shape)} does not fit {self.weight.shape}")
        return rows, columns


class LogitTransform(NamedTuple):
    """What a family does to its head's output."""

    scale: float = 1.0
    soft_cap: float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits


class Backend:
    name = "reference"

    def pack(self, format: PackedFormat, values: Tensor) -> Tensor:
        return format.pack(values)

    def decode(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return weight.decode(dtype)

    def route(self, choices: Tensor, experts: int) -> Routing:
        """Sort the expert ids `[T, C]`."""
        flat = choices.flatten()
        ordered, slots = torch.where((flat < 0) | (flat >= experts), experts, flat).sort(stable=True)
        offsets = torch.searchsorted(ordered, torch.arange(experts + 1, device=flat.device), out_int32=True)
        rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=flat.device))
        return Routing(offsets, slots.int(), (slots // choices.shape[1]).int(), rows.int().view(choices.shape))

    def matmul(self, x: Tensor, weight: Weight, offsets: Tensor | None = None, **options: Any) -> Tensor:
        """The arguments are `Matmul`'s fields."""
        return self.multiply(Matmul(x, weight, offsets, **options))

    def multiply(self, call: Matmul) -> Tensor:
        x, weight, offsets, gather, transpose, low_rank, bias, out_dtype = call
        x = _gathered(x, gather).to(out_dtype or x.dtype)
        out = x.new_zeros(len(x), weight.shape.inputs if transpose else weight.shape.outputs)
        for expert, span in spans(offsets, len(x)):
            matrix = self.decode(weight.expert(expert), x.dtype)[0]
            product = x[span] @ (matrix if transpose else matrix.T)
            if low_rank is not None:
                factor = float_weight(low_rank.factor).expert(expert).decode()[0]
                product = product + low_rank.rows[span] @ (factor if transpose else factor.T)
            out[span] = product if bias is None else product + bias.view(weight.shape.experts, -1)[expert]
        return out

    def reduce(
        self, x: Tensor, factor: Tensor, offsets: Tensor | None, gather: Tensor | None, transpose: bool, scale: float
    ) -> Tensor:
        """The scaled product with a LoRA factor, in fp32: the `rows` of a `LowRank`."""
        call = Matmul(x, float_weight(factor), offsets, gather, transpose, out_dtype=torch.float32)
        return self.multiply(call).mul_(scale)

    def outer(
        self,
        left: Tensor,
        right: Tensor,
        offsets: Tensor | None = None,
        gather_left: Tensor | None = None,
        gather_right: Tensor | None = None,
        out_dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Per expert, `left.T @ right` over its rows: `[R, N], [R, K] -> [E, N, K]`. A weight's gradient."""
        left, right = _gathered(left, gather_left), _gathered(right, gather_right)
        experts = 1 if offsets is None else len(offsets) - 1
        out = left.new_zeros(experts, left.shape[1], right.shape[1], dtype=out_dtype)
        for expert, span in spans(offsets, len(left)):
            out[expert] = left[span].float().T @ right[span].float()
        return out

    def swiglu(self, gate_up: Tensor, row_weights: Tensor) -> Tensor:
        """`silu(gate) · up · weight`, for `[R, 2K]` with the gate first and fp32 weights `[R]`."""
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.silu(gate) * up * row_weights[:, None]).to(gate_up.dtype)

    def swiglu_backward(self, grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = gate_up.float().chunk(2, dim=-1)
        sigmoid = gate.sigmoid()
        silu, weighted = gate * sigmoid, grad * row_weights[:, None]
        grad_gate = weighted * up * (sigmoid + silu * (1 - sigmoid))
        return torch.cat([grad_gate, weighted * silu], dim=-1).to(gate_up.dtype), (grad * silu * up).sum(-1)

    def combine(self, values: Tensor, rows: Tensor) -> Tensor:
        """Sum each token's rows in fp32: `[R, N] -> [T, N]`, with `rows` as in `Routing`."""
        padded = F.pad(values, (0, 0, 0, 1))
        return padded[rows.clamp(max=len(values))].sum(1, dtype=torch.float32).to(values.dtype)

    def cross_entropy_(self, logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float) -> Tensor:
        """Each row's fp32 loss. Overwrites the head's output `logits` `[T, V]` with that loss's gradient.

        `labels` are int64 and below V. A negative one gives zero loss and a zero gradient.
        """
        transformed = transform(logits.float())
        log_probs = transformed.log_softmax(-1)
        targets = torch.full_like(log_probs, smoothing / logits.shape[1])
        targets.scatter_(1, labels.clamp(min=0)[:, None], 1 - smoothing + smoothing / logits.shape[1])
        grad = (log_probs.exp() - targets) * transform.scale
        if transform.soft_cap:
            grad *= 1 - (transformed / transform.soft_cap) ** 2
        loss = torch.where(labels >= 0, -(targets * log_probs).sum(-1), 0)
        logits.copy_(torch.where(labels[:, None] >= 0, grad, 0))
        return loss

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, grad: Tensor | None = None) -> Tensor:
        """The RMS norm of `[T, K]` times `weight` or, given that result's gradient, the gradient of x."""
        inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
        unit = x * inverse
        if grad is None:
            return (unit * weight).to(x.dtype)
        weighted = grad.float() * weight
        return ((weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * inverse).to(x.dtype)

    def rotate(
        self,
        query: Tensor,
        key: Tensor,
        cos: Tensor,
        sin: Tensor,
        gains: tuple,
        epsilon: float,
        grads: tuple = (None, None),
    ) -> tuple[Tensor, ...]:
        """The rotary embedding of `[T, heads · D]`, after each head's RMS norm if `gains` holds two weights.

        The angles `[L, D]` repeat every L tokens. Given the results' gradients, gives those of `query` and `key`.
        """
        (period, width), results = cos.shape, []
        cos, sin = cos.float()[:, None], torch.cat([-sin[:, : width // 2], sin[:, width // 2 :]], 1).float()[:, None]
        for x, gain, grad in zip((query, key), gains, grads, strict=True):
            heads, size = x.float().reshape(-1, width), (-1, period, x.shape[1] // width, width)
            if grad is None:
                y = (heads if gain is None else Backend.rms_norm(self, heads, gain, epsilon)).view(size)
                y = y * cos + y.roll(width // 2, -1) * sin
            else:
                y = (grad.view(size) * cos + (grad.view(size) * sin).roll(width // 2, -1)).view(heads.shape)
                y = y if gain is None else Backend.rms_norm(self, heads, gain, epsilon, y)
            results.append(y.view(x.shape).to(x.dtype))
        return tuple(results)


@cache
def note_slow_path(format: Format, backend: str) -> None:
    message = f"{format} has no {backend} decoder, so it is decoded an expert at a time, which is several times slower."
    logging.getLogger(__name__).warning(message)


def check_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(tensor.shape)}")


def _gathered(x: Tensor, gather: Tensor | None) -> Tensor:
    return x if gather is None else x[gather]


def spans(offsets: Tensor | None, rows: int) -> Iterator[tuple[int, slice]]:
    bounds = [0, rows] if offsets is None else offsets.tolist()
    for expert in range(len(bounds) - 1):
        if bounds[expert] < bounds[expert + 1]:
            yield expert, slice(bounds[expert], bounds[expert + 1])
