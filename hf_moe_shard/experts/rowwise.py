"""Gradients for the ops that work a row at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..kernels import Routing, backend_for
from .saving import save, saved


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, row_weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, row_weights)
        return backend_for(gate_up.device).swiglu(gate_up, row_weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return backend_for(grad.device).swiglu_backward(grad, *ctx.saved_tensors)


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, routing: Routing) -> Tensor:
        ctx.tokens = routing.tokens
        return backend_for(values.device).combine(values, routing.rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.index_select(0, ctx.tokens), None


class FrozenRMSNorm(torch.autograd.Function):
    """Keeps only its input, where the stock norm keeps two fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        save(ctx, x, weight)
        ctx.epsilon = epsilon
        return backend_for(x.device).rms_norm(x, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight = saved(ctx)
        return backend_for(x.device).rms_norm(x, weight, ctx.epsilon, grad), None, None


class Rotate(torch.autograd.Function):
    """The backend's `rotate`, with frozen angles and gains."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, angles: tuple, gains: tuple, epsilon: float) -> tuple:
        save(ctx, *gains, *(() if gains[0] is None else (query, key)))
        ctx.angles, ctx.epsilon, ctx.backend = angles, epsilon, backend_for(query.device)
        return ctx.backend.rotate(query, key, *angles, gains, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept = saved(ctx)
        # Without a norm, only the inputs' shapes matter.
        inputs = kept[2:] or grads
        return *ctx.backend.rotate(*inputs, *ctx.angles, tuple(kept[:2]), ctx.epsilon, grads), None, None, None


def drop(x: Tensor, rate: float) -> Tensor:
    """Dropout. On a CPU, torch's draws its mask on one thread and takes as long as a matmul."""
    if not (0 < rate < 1 and x.numel() and x.dim() and backend_for(x.device).name == "numba"):
        return F.dropout(x, rate)
    return _Drop.apply(x.reshape(-1, x.shape[-1]), rate, draw_seed()).view(x.shape)


def draw_seed() -> int:
    """From torch's generator, which checkpointing and resuming restore."""
    return int(torch.randint(1 << 62, (), device="cpu"))


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.draw = rate, seed
        return backend_for(x.device).dropout(x, rate, seed)  # type: ignore[attr-defined]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Drop.apply(grad, *ctx.draw), None, None
