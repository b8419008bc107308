"""The CPU backend: checks tensors, and hands their addresses to Numba kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import NF4, Float, PackedFormat, Weight, float_weight
from ...formats.nf4 import LEVELS, midpoints
from ..memory import empty_on_cpu
from ..reference import Backend, LogitTransform, Matmul, Routing, check_shape, note_slow_path, spans
from . import delta_rule, rowwise
from .attention import Heads, Scoring, Sizes, attention, scratch_floats
from .convolution import convolve
from .decoders import column_step, readable, stored
from .dropout import dropout
from .matmul import FEW_ROWS, NO_PRODUCT, TASK_ROWS, Product, depth_block, grouped_matmul
from .outer import grouped_outer
from .packing import nearest_nibbles
from .panels import MAX_COLUMNS, narrow_rows, run_at
from .rows import ABSENT, Matrix, check_indices, matrix, pointer
from .target import AVX2, KINDS, LANES
from .transposing import transpose as transpose_squares

_WIDE = 64
_NF4_BOUNDS = midpoints(LEVELS)


class NumbaBackend(Backend):
    name = "numba"

    def pack(self, format: PackedFormat, values: Tensor) -> Tensor:
        if not isinstance(format, NF4):
            return super().pack(format, values)
        blocks = _floats(values).view(-1, format.block_size)
        codes = torch.empty(len(values), values[0].numel() // 2, dtype=torch.uint8, device="cpu")
        scales = values.new_empty(len(values), len(blocks) // len(values), dtype=torch.float32)
        nearest_nibbles(matrix(blocks), *blocks.shape, pointer(_NF4_BOUNDS), pointer(codes), pointer(scales))
        return format.assemble(codes, scales)

    def decode(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        weight = readable(weight)
        if isinstance(weight.format, Float) or (described := stored(weight)) is None:
            return super().decode(weight, dtype)
        out = weight.data.new_empty(weight.shape, dtype=dtype)
        rowwise.decode(described, matrix(out), *weight.shape, row_width=weight.shape.inputs)
        return out

    def route(self, choices: Tensor, experts: int) -> Routing:
        choices = choices.long().contiguous()
        routing = Routing.empty(choices, experts)
        count = rowwise.route(pointer(choices), choices.numel(), choices.shape[1], experts, *map(pointer, routing))
        return routing if count == choices.numel() else routing.first(count)

    def multiply(self, call: Matmul) -> Tensor:
        (x, weight, offsets, gather, transpose, low_rank, bias, out_dtype), (rows, columns) = call, call.checked_shape()
        weight = readable(weight)
        if (described := stored(weight)) is None:
            note_slow_path(weight.format, self.name)
            return super().multiply(call)
        check_indices("offsets", offsets, rising=True)
        check_indices("gather", gather, len(x))
        x, experts, (stored_rows, depth) = _floats(x), weight.shape.experts, x.shape
        out = _empty(x, rows, columns, out_dtype)

        along_depth = transpose != (isinstance(weight.format, Float) and weight.format.transposed)
        runs, update, exact = None, NO_PRODUCT, out.dtype == torch.float32
        if AVX2 and not exact and stored_rows > FEW_ROWS:
            block = depth_block.py_func(along_depth)
            runs = empty_on_cpu((run_at.py_func(0, block, -(-depth // block) * stored_rows),), torch.uint8)
            narrow_rows(matrix(x), stored_rows, depth, block, pointer(runs))
        main = Product(matrix(x, gather), described, along_depth, depth, exact, pointer(runs), stored_rows)
        if low_rank is not None:
            reduced, factor = _floats(low_rank.rows), float_weight(_floats(low_rank.factor))
            update = Product(matrix(reduced), stored(factor), transpose, reduced.shape[1])  # type: ignore[arg-type]
        bias = None if bias is None else _floats(bias).view(experts, columns)
        # Wide blocks stream best, but every thread needs a few tasks.
        few_tasks = experts * columns < 4 * MAX_COLUMNS * torch.get_num_threads()
        wide = (along_depth or stored_rows <= FEW_ROWS) and not (few_tasks and column_step(weight.format) < MAX_COLUMNS)
        task = TASK_ROWS if columns >= _WIDE else TASK_ROWS // 10, MAX_COLUMNS if wide else MAX_COLUMNS // 2
        operands = main, update, ABSENT if bias is None else matrix(bias), matrix(out), pointer(offsets)
        grouped_matmul(*operands, experts, rows, columns, *task, row_width=max(depth, update.depth))
        return out

    def outer(
        self,
        left: Tensor,
        right: Tensor,
        offsets: Tensor | None = None,
        gather_left: Tensor | None = None,
        gather_right: Tensor | None = None,
        out_dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        left, right = _floats(left), _floats(right)
        experts, rows = 1 if offsets is None else len(offsets) - 1, len(left if gather_left is None else gather_left)
        check_indices("offsets", offsets, rising=True)
        for x, gather in ((left, gather_left), (right, gather_right)):
            check_indices("gather", gather, len(x))
            if (count := len(x if gather is None else gather)) != rows:
                raise ValueError(f"The two sides of a weight's gradient have {rows} and {count} rows")
        out = _empty(left, experts * left.shape[1], right.shape[1], out_dtype).view(experts, left.shape[1], -1)
        if AVX2 and out_dtype != torch.float32 and min(*out.shape[1:], rows // experts) >= _WIDE:
            # A 16-bit weight's gradient: the matmul's integer tile is twice as fast, which repays a transposition.
            if offsets is not None:
                out.index_fill_(0, (offsets.diff() == 0).nonzero()[:, 0], 0)
            for expert, span in spans(offsets, rows):
                a, b = (
                    x[span] if at is None else x[at[span]] for x, at in ((left, gather_left), (right, gather_right))
                )
                out[expert] = self.matmul(self.transposed(a), float_weight(b), transpose=True, out_dtype=out_dtype)
            return out
        operands = matrix(left, gather_left), matrix(right, gather_right), matrix(out)
        grouped_outer(*operands, pointer(offsets), experts, rows, *out.shape[1:])
        return out

    def swiglu(self, gate_up: Tensor, row_weights: Tensor) -> Tensor:
        gate_up, row_weights = _floats(gate_up), row_weights.float().contiguous()
        check_shape("row_weights", row_weights, len(gate_up))
        out = _empty(gate_up, gate_up.shape[0], gate_up.shape[1] // 2)
        rowwise.swiglu(matrix(gate_up), pointer(row_weights), matrix(out), *out.shape, row_width=out.shape[1])
        return out

    def swiglu_backward(self, grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        grad, gate_up, row_weights = _floats(grad), _floats(gate_up), row_weights.float().contiguous()
        check_shape("gate_up", gate_up, len(grad), 2 * grad.shape[1])
        check_shape("row_weights", row_weights, len(grad))
        out, grad_weights = _empty(gate_up, *gate_up.shape), torch.empty_like(row_weights)
        operands = matrix(grad), matrix(gate_up), pointer(row_weights), matrix(out), pointer(grad_weights)
        rowwise.swiglu_backward(*operands, *grad.shape, row_width=grad.shape[1])
        return out, grad_weights

    def combine(self, values: Tensor, rows: Tensor) -> Tensor:
        values = _floats(values)
        check_indices("rows", rows)
        out = values.new_empty((rows.shape[0], values.shape[1]))
        count, width = values.shape
        rowwise.combine(matrix(values), count, pointer(rows), matrix(out), *rows.shape, width, row_width=width)
        return out

    def cross_entropy_(self, logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float) -> Tensor:
        labels, losses = labels.long().contiguous(), logits.new_empty(len(logits), dtype=torch.float32)
        check_shape("labels", labels, len(logits))
        if _floats(first := logits[:1]) is not first:
            raise ValueError("The loss overwrites the logits, whose rows must be contiguous")
        if len(labels) and labels.max() >= logits.shape[1]:
            raise ValueError(f"The label {int(labels.max())} is outside the vocabulary of {logits.shape[1]} tokens")
        options = map(float, (*transform, smoothing))
        operands = matrix(logits), pointer(labels), pointer(losses)
        rowwise.cross_entropy(*operands, *logits.shape, *options, row_width=logits.shape[1])
        return losses

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, grad: Tensor | None = None) -> Tensor:
        x, weight, grad = _floats(x), _floats(weight), None if grad is None else _floats(grad)
        check_shape("grad", grad, *x.shape)
        out, grads = torch.empty_like(x), ABSENT if grad is None else matrix(grad)
        operands = matrix(x), matrix(weight.view(x.shape[1])), grads, matrix(out)
        rowwise.rms_norm(*operands, *x.shape, float(epsilon), row_width=x.shape[1])
        return out

    def transposed(self, x: Tensor) -> Tensor:
        """`x.T`, contiguous. Several times as fast as torch's copy."""
        x = _floats(x)
        out = _empty(x, x.shape[1], x.shape[0])
        transpose_squares(matrix(x), matrix(out), *x.shape)
        return out

    def dropout(self, x: Tensor, rate: float, seed: int) -> Tensor:
        """Other backends leave dropout to torch."""
        x = _floats(x)
        out = _empty(x, x.shape[0], x.shape[1])
        dropout(matrix(x), matrix(out), *x.shape, float(rate), seed, row_width=x.shape[1])
        return out

    def attention(self, heads: Sequence[Tensor], visible: Tensor, bias: Tensor | None, *scoring: Any) -> Tensor:
        """Query, key and value are contiguous `[batch, length, heads, width]`, and `bias` is `[heads, queries, keys]`.

        `scoring` is the heads' sinks or None, the scale, the dropout rate and its seed.
        Other backends leave attention to torch.
        """
        out = torch.empty_like(heads[0])
        _attend(heads, out, None, visible, bias, *scoring)
        return out

    def attention_backward(self, grad: Tensor, heads: Sequence[Tensor], *rest: Any) -> list[Tensor]:
        grads = [torch.empty_like(x) for x in heads]
        _attend(heads, _floats(grad), grads, *rest)
        return grads

    def convolve(
        self, x: Tensor, taps: Tensor, owners: Tensor, silu: bool, grad: Tensor | None = None, step: int = 1
    ) -> Tensor:
        """x is `[tokens, channels]`; see the kernel. Other backends leave this and the delta rule to the family."""
        x, taps, grad = _floats(x), F.pad(_floats(taps).float(), (0, LANES)), None if grad is None else _floats(grad)
        check_shape("taps", taps, len(taps), x.shape[1] + LANES)
        check_shape("owners", owners, len(x))
        out, grads = _empty(x, *x.shape), ABSENT if grad is None else matrix(grad)
        convolve(matrix(x), matrix(taps), pointer(owners), grads, matrix(out), (*x.shape, len(taps) - 1, step), silu)
        return out

    def delta_rule(self, tokens: Sequence[Tensor], bounds: Tensor, state: Tensor | None, final: bool) -> tuple:
        """The output and, if `final`, the last state. States are `[documents, value heads, key width, value width]`.

        `tokens` are query, key and value, `[tokens, heads, width]`, then log decay and beta, `[tokens, value heads]`.
        """
        out, (_, heads, width) = empty_on_cpu(tokens[2].shape, tokens[2].dtype), tokens[2].shape
        last = out.new_empty(len(bounds) - 1, heads, tokens[1].shape[2], width, dtype=torch.float32) if final else None
        _run_delta_rule(tokens, out, None, (state, last), bounds)
        return out, last

    def delta_rule_backward(self, grad: Tensor, grad_state: Any, tokens: Sequence[Tensor], bounds: Tensor) -> list:
        """For a rule that started from no state."""
        grads = [empty_on_cpu(x.shape, x.dtype if x.dim() == 3 else torch.float32) for x in tokens]
        states = grad_state, None if grad_state is None else grad_state.mT
        _run_delta_rule(tokens, _floats(grad), grads, states, bounds)
        return grads


def _run_delta_rule(x: Sequence[Tensor], out: Tensor, grads: list | None, states: Sequence, bounds: Tensor) -> None:
    (count, key_heads, key_width), (_, heads, width) = x[0].shape, out.shape
    shapes = [x[0].shape, (count, heads, width), (count, heads), (count, heads)]
    if heads % key_heads or len(out) != count or [part.shape for part in x[1:]] != shapes:
        raise ValueError(f"The delta rule cannot take the shapes {[tuple(part.shape) for part in x]}")
    check_indices("bounds", bounds, count + 1, rising=True)
    if states[0] is not None:
        check_shape("state", states[0], len(bounds) - 1, heads, key_width, width)
    sizes = delta_rule.Sizes(len(bounds) - 1, int(bounds.diff().max()), key_heads, heads // key_heads, key_width, width)
    # Query, key and value are usually slices of one projection, and are read where they lie. Beta is divided by.
    inputs = [part if part.is_cpu and part[0].is_contiguous() else _floats(part) for part in x[:3]]
    inputs += [_floats(x[3]).float(), _floats(x[4]).float().clamp(min=1e-20)]
    states = [None if state is None else _floats(state) for state in states]

    def described(parts: Sequence[Tensor]) -> delta_rule.Tokens:
        return delta_rule.Tokens._make(matrix(part.flatten(1)) if part.dim() == 3 else pointer(part) for part in parts)

    written = described(grads) if grads else delta_rule.Tokens(ABSENT, ABSENT, ABSENT, 0, 0)
    ends = tuple(ABSENT if state is None else matrix(state) for state in states)
    operands = described(inputs), matrix(out.flatten(1)), written, ends, pointer(bounds)
    delta_rule.delta_rule(*operands, sizes, row_width=delta_rule.scratch_floats(sizes) // 4)


def _attend(
    x: Sequence[Tensor],
    out: Tensor,
    grads: Sequence[Tensor] | None,
    visible: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    rate: float,
    seed: int,
) -> None:
    (batch, queries, heads, width), (_, keys, key_heads, _) = x[0].shape, x[1].shape
    if heads % key_heads or out.shape != x[0].shape or {x[1].shape, x[2].shape} != {(batch, keys, key_heads, width)}:
        raise ValueError(f"Attention cannot take the shapes {[tuple(part.shape) for part in x]}")
    check_shape("visible", visible, batch, queries, 2)
    check_indices("visible", visible, keys + 1)
    sizes = Sizes(batch, queries, keys, key_heads, heads // key_heads, width)
    bias = None if bias is None else _floats(bias).view(heads * queries, keys)
    sinks = None if sinks is None else _floats(sinks).float().view(heads)
    scoring = Scoring(float(scale), ABSENT if bias is None else matrix(bias), pointer(sinks), float(rate), seed)

    def rows(tensor: Tensor) -> Matrix:
        return matrix(tensor.view(-1, tensor.shape[2] * width))

    written = Heads(*map(rows, grads)) if grads else Heads(ABSENT, ABSENT, ABSENT)
    operands = Heads(*map(rows, x)), rows(out), written, pointer(visible)
    attention(*operands, sizes, scoring, row_width=scratch_floats(sizes) // 4)


def _empty(like: Tensor, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    return empty_on_cpu((rows, columns), dtype or like.dtype)


def _floats(tensor: Tensor) -> Tensor:
    if tensor.dtype not in KINDS or not tensor.is_cpu:
        raise TypeError(f"The CPU kernels take fp32, bf16 or fp16 on the CPU, not {tensor.dtype} on {tensor.device}")
    return tensor.contiguous()
