"""The one primitive and its gradients: rows sorted by expert, times that expert's weight, plus its low-rank update."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import Float, Format, Shape, Weight, float_weight
from ..kernels import Backend, LowRank, Matmul, Routing, backend_for
from .rowwise import drop
from .saving import save, saved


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

    def indices(self) -> tuple[Tensor | None, ...]:
        """The experts' offsets, then each row's token in the input and in the output, where those have tokens."""
        if (routing := self.routing) is None:
            return None, None, None
        return routing.offsets, routing.tokens if self.gather else None, routing.tokens if self.combine else None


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

    def for_backward(self) -> tuple[Tensor | None, ...]:
        needs_x = self.data.requires_grad or (self.a is not None and self.dropped is None)
        return self if needs_x else (None, *self[1:])


class GroupedProduct(NamedTuple):
    """A grouped matmul with its LoRA update, apart from its tensors. No method records autograd history."""

    format: Format
    shape: Shape
    scale: float
    backend: Backend
    grouping: Grouping = DENSE

    def reduce(self, operands: Operands) -> Tensor | None:
        """The input's low-rank form, which `multiply` and `backward` need."""
        if operands.a is None:
            return None
        (offsets, x_rows, _), source = (
            self.grouping.indices(),
            operands.x if operands.dropped is None else operands.dropped,
        )
        return self.backend.reduce(source, operands.a, offsets, x_rows, False, self.scale)

    def multiply(self, operands: Any, reduced: Tensor | None) -> Tensor:
        (x, _, data, bias, _, b), (offsets, x_rows, out_rows) = operands, self.grouping.indices()
        weight, update = Weight(self.format, data, self.shape), None if reduced is None else LowRank(reduced, b)
        return self._summed(self.backend.multiply(Matmul(x, weight, offsets, x_rows, False, update, bias)), out_rows)

    def backward(self, operands: Any, reduced: Any, grad: Tensor, wanted: Sequence[bool]) -> tuple[Any, ...]:
        """A gradient for each wanted operand."""
        x, dropped, data, bias, a, b = operands
        wants_x, wants_dropped, wants_data, wants_bias, wants_a, wants_b = wanted
        grad_x = grad_dropped = grad_data = grad_bias = grad_a = grad_b = update = None
        grad, backend, (offsets, x_rows, grad_rows) = grad.contiguous(), self.backend, self.grouping.indices()

        def outer(like: Tensor, left: Tensor, left_rows: Tensor | None, right: Tensor, rows: Tensor | None) -> Tensor:
            stack = backend.outer(left, right, offsets, left_rows, rows, like.dtype)
            return stack if stack.shape == like.shape else stack.view_as(like)

        if a is not None:
            grad_reduced = backend.reduce(grad, b, offsets, grad_rows, True, self.scale)
            if wants_a:
                grad_a = outer(a, grad_reduced, None, x if dropped is None else dropped, x_rows)
            if wants_b:
                grad_b = outer(b, grad, grad_rows, reduced, None)
            if dropped is None:
                update = LowRank(grad_reduced, a)
            elif wants_dropped:
                rows = backend.matmul(grad_reduced, float_weight(a), offsets, transpose=True)
                grad_dropped = self._summed(rows, x_rows).to(dropped.dtype)
        if wants_x:
            weight = Weight(self.format, data, self.shape)
            grad_x = self._summed(backend.multiply(Matmul(grad, weight, offsets, grad_rows, True, update)), x_rows)
        if wants_data:
            transposed = self.format == Float(transposed=True)
            grad_data = outer(data, *((x, x_rows, grad, grad_rows) if transposed else (grad, grad_rows, x, x_rows)))
        if wants_bias:
            grad_bias = outer(bias, grad, grad_rows, grad.new_ones(len(grad), 1), grad_rows)
        return grad_x, grad_dropped, grad_data, grad_bias, grad_a, grad_b

    def _summed(self, rows: Tensor, tokens: Tensor | None) -> Tensor:
        routing = self.grouping.routing
        return rows if tokens is None or routing is None else self.backend.combine(rows, routing.rows)


def product_of(
    x: Tensor, weight: Weight, bias: Tensor | None, adapters: Sequence[Lora], grouping: Grouping = DENSE
) -> tuple[GroupedProduct, Operands]:
    """With the first of `adapters`, whose dropout is drawn here."""
    a, b, scale, dropout = adapters[0] if adapters else (None, None, 0.0, 0.0)
    operands = Operands(x, drop(x, dropout) if dropout else None, weight.data, bias, a, b)
    return GroupedProduct(weight.format, weight.shape, scale, backend_for(x.device), grouping), operands


def compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def grouped_linear(
    x: Tensor, weight: Weight, grouping: Grouping = DENSE, bias: Tensor | None = None, adapters: Sequence[Lora] = ()
) -> Tensor:
    """Pass parameters themselves, not views: an engine frees and refills a parameter between forward and backward."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(compute_dtype(x))
        with torch.autocast(x.device.type, enabled=False):
            return grouped_linear(x, weight, grouping, bias, adapters)

    (out,) = multiply_together([product_of(x, weight, bias, adapters, grouping)])
    for extra in adapters[1:]:
        dropped = drop(x, extra.dropout).float()
        reduced = grouped_linear(dropped, float_weight(extra.a), grouping._replace(combine=False)) * extra.scale
        out = (out + grouped_linear(reduced, float_weight(extra.b), grouping._replace(gather=False))).to(out.dtype)
    return out


def multiply_together(products: Sequence[tuple[GroupedProduct, Operands]]) -> Sequence[Tensor]:
    """Several products as one node of the autograd graph, with autocast off."""
    if not torch.is_grad_enabled():
        return [product.multiply(operands, product.reduce(operands)) for product, operands in products]
    return _GroupedLinear.apply([pair[0] for pair in products], *[x for _, operands in products for x in operands])


class _GroupedLinear(torch.autograd.Function):
    """Its inputs are each product's six operands in turn."""

    @staticmethod
    def forward(ctx: Any, products: list[GroupedProduct], *tensors: Any) -> tuple[Tensor, ...]:
        outs, kept = [], []
        for index, product in enumerate(products):
            operands = Operands(*tensors[6 * index : 6 * index + 6])
            outs.append(product.multiply(operands, reduced := product.reduce(operands)))
            kept += [*operands.for_backward(), reduced]
        save(ctx, *kept)
        ctx.products = products
        return tuple(outs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept, wanted, found = saved(ctx), ctx.needs_input_grad[1:], [None]
        for index, product in enumerate(ctx.products):
            *operands, reduced = kept[7 * index : 7 * index + 7]
            found += product.backward(operands, reduced, grads[index], wanted[6 * index : 6 * index + 6])
        return tuple(found)
