"""The ops as `torch.library` operators, so that torch.compile can keep them in its graph.

They are used only while compiling: the dispatcher would add tens of microseconds to each eager call.
"""

from ast import literal_eval
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op, infer_schema

from ..formats import Format, Shape, Weight, format_from_dict
from . import eager_backend
from .reference import Backend, LogitTransform, LowRank, Matmul, Routing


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
    return eager_backend(x.device).multiply(Matmul(x, weight, offsets, gather, transpose, update, bias, dtype))


@custom_op("hf_moe_shard::cross_entropy_", mutates_args=("logits",))
def _cross_entropy(logits: Tensor, labels: Tensor, scale: float, soft_cap: float, smoothing: float) -> Tensor:
    return eager_backend(logits.device).cross_entropy_(logits, labels, LogitTransform(scale, soft_cap), smoothing)


_decode.register_fake(lambda data, format, shape, dtype: data.new_empty(shape, dtype=dtype))
_route.register_fake(lambda choices, experts: tuple(Routing.empty(choices, experts)))
_cross_entropy.register_fake(lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.float32))


@_matmul.register_fake
def _(*arguments: Any) -> Tensor:
    x, _, _, shape, _, gather, transpose, *_, dtype = arguments
    return x.new_empty((x if gather is None else gather).shape[0], shape[2 if transpose else 1], dtype=dtype)


def _operator(fake: Callable) -> Any:
    """Make an op whose arguments fit a schema as they are, from a function that gives its result's shape."""

    def run(first: Tensor, *rest: Any) -> Any:
        return getattr(eager_backend(first.device), fake.__name__)(first.contiguous(), *rest)

    schema = infer_schema(fake, mutates_args=())
    operator = custom_op(f"hf_moe_shard::{fake.__name__}", run, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    return staticmethod(operator)


class TracedBackend(Backend):
    """When the graph runs, each operator calls the backend that eager code would."""

    name = "traced"

    def decode(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return _decode(weight.data, spell_format(weight.format), list(weight.shape), dtype)

    def route(self, choices: Tensor, experts: int) -> Routing:
        return Routing(*_route(choices, experts))

    def multiply(self, call: Matmul) -> Tensor:
        x, weight, offsets, gather, transpose, low_rank, bias, out_dtype = call
        reduced, factor = (None, None) if low_rank is None else low_rank
        stored = weight.data, spell_format(weight.format), list(weight.shape)
        return _matmul(x, *stored, offsets, gather, transpose, reduced, factor, bias, out_dtype or x.dtype)

    def cross_entropy_(self, logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float) -> Tensor:
        return _cross_entropy(logits, labels, transform.scale, transform.soft_cap, smoothing)

    @_operator
    def outer(
        left: Tensor,
        right: Tensor,
        offsets: Tensor | None = None,
        gather_left: Tensor | None = None,
        gather_right: Tensor | None = None,
        out_dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        experts = 1 if offsets is None else offsets.shape[0] - 1
        return left.new_empty(experts, left.shape[1], right.shape[1], dtype=out_dtype)

    @_operator
    def swiglu(gate_up: Tensor, row_weights: Tensor) -> Tensor:
        return gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)

    @_operator
    def swiglu_backward(grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        return gate_up.new_empty(gate_up.shape), gate_up.new_empty(gate_up.shape[0], dtype=torch.float32)

    @_operator
    def combine(values: Tensor, rows: Tensor) -> Tensor:
        return values.new_empty(rows.shape[0], values.shape[1])

    @_operator
    def rms_norm(x: Tensor, weight: Tensor, epsilon: float, grad: Tensor | None = None) -> Tensor:
        return x.new_empty(x.shape)


TRACED = TracedBackend()
