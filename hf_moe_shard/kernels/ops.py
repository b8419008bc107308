"""The ops as `torch.library` operators, so that torch.compile can keep them in its graph.

They are used only while compiling: the dispatcher would add tens of microseconds to each eager call.
"""

from ast import literal_eval
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ..formats import Format, Shape, Weight, format_from_dict
from . import eager_backend
from .reference import Backend, LogitTransform, LowRank, Routing


class TracedBackend(Backend):
    """When the graph runs, each operator calls the backend that eager code would."""

    name = "traced"

    def decode(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return _decode(weight.data, spell_format(weight.format), list(weight.shape), dtype)

    def route(self, choices: Tensor, experts: int) -> Routing:
        return Routing(*_route(choices, experts))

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
        reduced, factor = (None, None) if low_rank is None else low_rank
        stored = weight.data, spell_format(weight.format), list(weight.shape)
        return _matmul(x, *stored, offsets, gather, transpose, reduced, factor, bias, out_dtype or x.dtype)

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
        return _outer(left, right, offsets, gather_left, gather_right, out_dtype)

    def swiglu(self, gate_up: Tensor, row_weights: Tensor) -> Tensor:
        return _swiglu(gate_up, row_weights)

    def swiglu_backward(self, grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        return _swiglu_backward(grad, gate_up, row_weights)

    def combine(self, values: Tensor, rows: Tensor) -> Tensor:
        return _combine(values, rows)

    def cross_entropy_(self, logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float) -> Tensor:
        return _cross_entropy(logits, labels, transform.scale, transform.soft_cap, smoothing)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, grad: Tensor | None = None) -> Tensor:
        return _rms_norm(x, weight, epsilon, grad)


TRACED = TracedBackend()


def spell_format(format: Format) -> str:
    """A schema has no type for a format, so it travels as the text of its dict."""
    # Dynamo in torch 2.11 cannot follow `vars` here. A dataclass lists its arguments in `__match_args__`.
    text = ""
    for key in ("name", *format.__match_args__):
        value = getattr(format, key)
        text += f"{key!r}: {spell_format(value)}," if isinstance(value, Format) else f"{key!r}: {value!r},"
    return "{" + text + "}"


@cache
def parse_format(format: str) -> Format:
    return format_from_dict(literal_eval(format))


@custom_op("hf_moe_shard::decode", mutates_args=())
def _decode(data: Tensor, format: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    values = eager_backend(data.device).decode(Weight(parse_format(format), data, Shape(*shape)), dtype)
    # An operator may not return a view of its input.
    return values.clone(memory_format=torch.contiguous_format) if dtype == data.dtype else values.contiguous()


@custom_op("hf_moe_shard::route", mutates_args=())
def _route(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    routing = eager_backend(choices.device).route(choices, experts)
    # A backend may leave out the rows of no expert, but a graph's sizes cannot depend on values.
    return (*(routing if len(routing.slots) == choices.numel() else Backend().route(choices, experts)),)


@custom_op("hf_moe_shard::matmul", mutates_args=())
def _matmul(
    x: Tensor,
    data: Tensor,
    format: str,
    shape: Sequence[int],
    offsets: Tensor | None,
    gather: Tensor | None,
    transpose: bool,
    reduced: Tensor | None,
    factor: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    weight = Weight(parse_format(format), data, Shape(*shape))
    update = None if reduced is None or factor is None else LowRank(reduced, factor)
    return eager_backend(x.device).matmul(
        x, weight, offsets, gather=gather, transpose=transpose, low_rank=update, bias=bias, out_dtype=dtype
    )


@custom_op("hf_moe_shard::outer", mutates_args=())
def _outer(
    left: Tensor,
    right: Tensor,
    offsets: Tensor | None,
    gather_left: Tensor | None,
    gather_right: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    backend = eager_backend(left.device)
    return backend.outer(left, right, offsets, gather_left=gather_left, gather_right=gather_right, out_dtype=dtype)


@custom_op("hf_moe_shard::swiglu", mutates_args=())
def _swiglu(gate_up: Tensor, row_weights: Tensor) -> Tensor:
    return eager_backend(gate_up.device).swiglu(gate_up.contiguous(), row_weights)


@custom_op("hf_moe_shard::swiglu_backward", mutates_args=())
def _swiglu_backward(grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
    return eager_backend(grad.device).swiglu_backward(grad.contiguous(), gate_up.contiguous(), row_weights)


@custom_op("hf_moe_shard::combine", mutates_args=())
def _combine(values: Tensor, rows: Tensor) -> Tensor:
    return eager_backend(values.device).combine(values.contiguous(), rows)


@custom_op("hf_moe_shard::cross_entropy_", mutates_args=("logits",))
def _cross_entropy(logits: Tensor, labels: Tensor, scale: float, soft_cap: float, smoothing: float) -> Tensor:
    return eager_backend(logits.device).cross_entropy_(logits, labels, LogitTransform(scale, soft_cap), smoothing)


@custom_op("hf_moe_shard::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor, epsilon: float, grad: Tensor | None) -> Tensor:
    return eager_backend(x.device).rms_norm(x, weight, epsilon, grad).contiguous()


_decode.register_fake(lambda data, format, shape, dtype: data.new_empty(shape, dtype=dtype))
_swiglu.register_fake(lambda gate_up, row_weights: gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2))
_combine.register_fake(lambda values, rows: values.new_empty(rows.shape[0], values.shape[1]))
_cross_entropy.register_fake(lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.float32))
_rms_norm.register_fake(lambda x, *_: x.new_empty(x.shape))


@_route.register_fake
def _(choices: Tensor, experts: int) -> tuple[Tensor, ...]:
    sizes = (experts + 1,), (choices.numel(),), (choices.numel(),), choices.shape
    return tuple(choices.new_empty(size, dtype=torch.int32) for size in sizes)


@_matmul.register_fake
def _(*arguments: Any) -> Tensor:
    x, _, _, shape, _, gather, transpose, *_, dtype = arguments
    return x.new_empty((x if gather is None else gather).shape[0], shape[2 if transpose else 1], dtype=dtype)


@_outer.register_fake
def _(left: Tensor, right: Tensor, offsets: Tensor | None, *rest: Any) -> Tensor:
    experts = 1 if offsets is None else offsets.shape[0] - 1
    return left.new_empty(experts, left.shape[1], right.shape[1], dtype=rest[-1])


@_swiglu_backward.register_fake
def _(grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
    return gate_up.new_empty(gate_up.shape), gate_up.new_empty(gate_up.shape[0], dtype=torch.float32)
