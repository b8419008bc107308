"""The one primitive and its gradients: rows sorted by expert, times that expert's weight, plus its low-rank update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import Float, Format, Shape, Weight, float_weight
from ..kernels import LowRank, Routing, backend_for
from .rowwise import drop


class Lora(NamedTuple):
    a: Tensor
    """`[E, r, K]`; a dense layer leaves out E."""
    b: Tensor
    """`[E, N, r]`"""
    scale: float
    dropout: float = 0.0


class Grouping(NamedTuple):
    """How a product's rows relate to its input and output. The default is a dense layer."""

    routing: Routing | None = None
    gather: bool = False
    """The input has a row per token."""
    combine: bool = False
    """The output has a row per token: the sum over its experts."""

    @property
    def offsets(self) -> Tensor | None:
        return self.routing.offsets if self.routing else None

    @property
    def input_rows(self) -> Tensor | None:
        return self.routing.tokens if self.routing and self.gather else None

    def reversed(self) -> "Grouping":
        return Grouping(self.routing, self.combine, self.gather)

    def to_rows(self, x: Tensor, weight: Weight, **options: Any) -> Tensor:
        return backend_for(x.device).matmul(x, weight, self.offsets, gather=self.input_rows, **options)

    def finish(self, rows: Tensor) -> Tensor:
        return backend_for(rows.device).combine(rows, self.routing.rows) if self.routing and self.combine else rows


DENSE = Grouping()


class Operands(NamedTuple):
    """The tensors of a product that can have a gradient."""

    x: Tensor
    dropped: Tensor | None
    """x after dropout, if the adapter has any."""
    data: Tensor
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None


class GroupedProduct(NamedTuple):
    """A grouped matmul with its LoRA update, apart from its tensors. Neither method records autograd history."""

    format: Format
    shape: Shape
    scale: float
    grouping: Grouping = DENSE

    def forward(self, operands: Operands) -> tuple[Tensor, Tensor | None]:
        """The result, and the input's low-rank form, which `backward` needs."""
        x, dropped, data, bias, a, b = operands
        reduced = update = None
        if a is not None and b is not None:
            source = x if dropped is None else dropped
            reduced = self.grouping.to_rows(source, float_weight(a), out_dtype=torch.float32) * self.scale
            update = LowRank(reduced, b)
        rows = self.grouping.to_rows(x, Weight(self.format, data, self.shape), low_rank=update, bias=bias)
        return self.grouping.finish(rows), reduced

    def backward(self, operands: Any, reduced: Any, grad: Tensor, wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
        """A gradient for each wanted operand."""
        x, dropped, data, bias, a, b = operands
        wants_x, wants_dropped, wants_data, wants_bias, wants_a, wants_b = wanted
        grad_x = grad_dropped = grad_data = grad_bias = grad_a = grad_b = update = None
        grad, back = grad.contiguous(), self.grouping.reversed()
        grad_rows, x_rows = back.input_rows, self.grouping.input_rows

        def outer(like: Tensor, left: Tensor, left_rows: Tensor | None, right: Tensor, rows: Tensor | None) -> Tensor:
            options: dict[str, Any] = {"gather_left": left_rows, "gather_right": rows, "out_dtype": like.dtype}
            return backend_for(grad.device).outer(left, right, back.offsets, **options).view(like.shape)

        if a is not None:
            grad_reduced = back.to_rows(grad, float_weight(b), transpose=True, out_dtype=torch.float32) * self.scale
            if wants_a:
                grad_a = outer(a, grad_reduced, None, x if dropped is None else dropped, x_rows)
            if wants_b:
                grad_b = outer(b, grad, grad_rows, reduced, None)
            if dropped is None:
                update = LowRank(grad_reduced, a)
            elif wants_dropped:
                rows = back._replace(gather=False).to_rows(grad_reduced, float_weight(a), transpose=True)
                grad_dropped = back.finish(rows).to(dropped.dtype)
        if wants_x:
            weight = Weight(self.format, data, self.shape)
            grad_x = back.finish(back.to_rows(grad, weight, transpose=True, low_rank=update))
        if wants_data:
            transposed = self.format == Float(transposed=True)
            grad_data = outer(data, *((x, x_rows, grad, grad_rows) if transposed else (grad, grad_rows, x, x_rows)))
        if wants_bias:
            grad_bias = outer(bias, grad, grad_rows, grad.new_ones(len(grad), 1), grad_rows)
        return grad_x, grad_dropped, grad_data, grad_bias, grad_a, grad_b


def product_of(
    x: Tensor, weight: Weight, bias: Tensor | None, adapters: Sequence[Lora], grouping: Grouping = DENSE
) -> tuple[GroupedProduct, Operands]:
    """With the first of `adapters`, whose dropout is drawn here."""
    a, b, scale, dropout = adapters[0] if adapters else (None, None, 0.0, 0.0)
    operands = Operands(x, drop(x, dropout) if dropout else None, weight.data, bias, a, b)
    return GroupedProduct(weight.format, weight.shape, scale, grouping), operands


def compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def grouped_linear(
    x: Tensor, weight: Weight, grouping: Grouping = DENSE, bias: Tensor | None = None, adapters: Sequence[Lora] = ()
) -> Tensor:
    """Pass parameters themselves, not views: an engine frees and refills a parameter between forward and backward."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(compute_dtype(x))
        with torch.autocast(x.device.type, enabled=False):
            return grouped_linear(x, weight, grouping, bias, adapters)

    product, operands = product_of(x, weight, bias, adapters, grouping)
    out = _GroupedLinear.apply(product, *operands) if torch.is_grad_enabled() else product.forward(operands)[0]
    for extra in adapters[1:]:
        dropped = drop(x, extra.dropout).float()
        reduced = grouped_linear(dropped, float_weight(extra.a), grouping._replace(combine=False)) * extra.scale
        out = (out + grouped_linear(reduced, float_weight(extra.b), grouping._replace(gather=False))).to(out.dtype)
    return out


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: GroupedProduct, *tensors: Any) -> Tensor:
        operands = Operands(*tensors)
        out, reduced = product.forward(operands)
        needs_x = operands.data.requires_grad or (operands.a is not None and operands.dropped is None)
        ctx.save_for_backward(operands.x if needs_x else None, *tensors[1:], reduced)
        ctx.product = product
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, reduced = ctx.saved_tensors
        return None, *ctx.product.backward(Operands(*tensors), reduced, grad, ctx.needs_input_grad[1:])
