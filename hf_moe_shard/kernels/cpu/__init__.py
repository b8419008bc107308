"""The CPU backend: checks tensors, and hands their addresses to Numba kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import NF4, Float, PackedFormat, Weight, float_weight
from ...formats.nf4 import LEVELS, midpoints
from ..memory import empty_on_cpu
from ..reference import Backend, LogitTransform, LowRank, Routing, note_slow_path, spans
from . import rowwise
from .attention import Heads, Scoring, Sizes, attention, scratch_floats
from .decoders import NOTHING, column_step, readable, stored
from .dropout import dropout
from .matmul import FEW_ROWS, TASK_ROWS, Product, grouped_matmul
from .outer import grouped_outer
from .packing import nearest_nibbles
from .panels import MAX_COLUMNS, MAX_DEPTH, narrow_rows, narrow_run_bytes
from .rows import ABSENT, Matrix, matrix, pointer
from .target import AVX2, KINDS
from .transposing import transpose as transpose_squares

_NO_PRODUCT = Product(ABSENT, NOTHING, False, 0, MAX_DEPTH)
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
        sizes = (experts + 1,), (choices.numel(),), (choices.numel(),), choices.shape
        routing = Routing(*(choices.new_empty(size, dtype=torch.int32) for size in sizes))
        count = rowwise.route(pointer(choices), choices.numel(), choices.shape[1], experts, *map(pointer, routing))
        return routing if count == choices.numel() else routing.first(count)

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
        weight = readable(weight)
        if (described := stored(weight)) is None:
            note_slow_path(weight.format, self.name)
            options = {"gather": gather, "low_rank": low_rank, "bias": bias, "out_dtype": out_dtype}
            return super().matmul(x, weight, offsets, transpose=transpose, **options)  # type: ignore[arg-type]
        x, (experts, columns, depth) = _floats(x), weight.shape
        if transpose:
            columns, depth = depth, columns
        if x.shape[1] != depth:
            raise ValueError(f"Rows of width {x.shape[1]} cannot multiply a weight that takes {depth}")
        rows = x.shape[0] if gather is None else gather.shape[0]
        out = _empty(x, rows, columns, out_dtype)

        along_depth = transpose != (isinstance(weight.format, Float) and weight.format.transposed)
        main = Product(
            matrix(x, gather), described, along_depth, depth, _depth_block(along_depth), out.dtype != torch.float32
        )
        if AVX2 and main.rounds and x.shape[0] > FEW_ROWS:
            run_bytes = narrow_run_bytes(main.depth_block)
            runs = _empty(x, -(-depth // main.depth_block) * x.shape[0], run_bytes, torch.uint8)
            narrow_rows(matrix(x), x.shape[0], depth, main.depth_block, pointer(runs), run_bytes)
            main = main._replace(narrow=pointer(runs), narrow_rows=x.shape[0], run_bytes=run_bytes)
        update = _NO_PRODUCT
        if low_rank is not None:
            reduced, factor = _floats(low_rank.rows), float_weight(_floats(low_rank.factor))
            rank = reduced.shape[1]
            if reduced.shape[0] != rows or factor.shape != (
                experts,
                *((rank, columns) if transpose else (columns, rank)),
            ):
                raise ValueError(f"A LoRA factor of shape {tuple(factor.shape)} does not fit {tuple(weight.shape)}")
            update = Product(matrix(reduced), stored(factor), transpose, rank, _depth_block(transpose))  # type: ignore[arg-type]
        bias = None if bias is None else _floats(bias).view(experts, columns)
        # Wide blocks stream best, but every thread needs a few tasks.
        few_tasks = experts * columns < 4 * MAX_COLUMNS * torch.get_num_threads()
        wide = along_depth and not (few_tasks and column_step(weight.format) < MAX_COLUMNS)
        task = TASK_ROWS if columns >= _WIDE else TASK_ROWS // 10, MAX_COLUMNS if wide else MAX_COLUMNS // 2
        biases = ABSENT if bias is None else matrix(bias)
        grouped_matmul(
            main, update, biases, matrix(out), pointer(offsets), experts, rows, columns, task, row_width=depth
        )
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
        left, right = _floats(left), _floats(right)
        experts, rows = 1 if offsets is None else len(offsets) - 1, len(left if gather_left is None else gather_left)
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
        out = _empty(gate_up, gate_up.shape[0], gate_up.shape[1] // 2)
        rowwise.swiglu(matrix(gate_up), pointer(row_weights), matrix(out), *out.shape, row_width=out.shape[1])
        return out

    def swiglu_backward(self, grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        grad, gate_up, row_weights = _floats(grad), _floats(gate_up), row_weights.float().contiguous()
        out, grad_weights = _empty(gate_up, *gate_up.shape), torch.empty_like(row_weights)
        operands = matrix(grad), matrix(gate_up), pointer(row_weights), matrix(out), pointer(grad_weights)
        rowwise.swiglu_backward(*operands, *grad.shape, row_width=grad.shape[1])
        return out, grad_weights

    def combine(self, values: Tensor, rows: Tensor) -> Tensor:
        values = _floats(values)
        out = values.new_empty((rows.shape[0], values.shape[1]))
        count, width = values.shape
        rowwise.combine(matrix(values), count, pointer(rows), matrix(out), *rows.shape, width, row_width=width)
        return out

    def cross_entropy_(self, logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float) -> Tensor:
        labels, losses = labels.long().contiguous(), logits.new_empty(len(logits), dtype=torch.float32)
        if len(labels) and labels.max() >= logits.shape[1]:
            raise ValueError(f"The label {int(labels.max())} is outside the vocabulary of {logits.shape[1]} tokens")
        options = map(float, (*transform, smoothing))
        operands = matrix(logits), pointer(labels), pointer(losses)
        rowwise.cross_entropy(*operands, *logits.shape, *options, row_width=logits.shape[1])
        return losses

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, grad: Tensor | None = None) -> Tensor:
        x, weight, grad = _floats(x), _floats(weight), None if grad is None else _floats(grad)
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

        `scoring` is the scale, the dropout rate and its seed. Other backends leave attention to torch.
        """
        out = torch.empty_like(heads[0])
        _attend(heads, out, None, visible, bias, *scoring)
        return out

    def attention_backward(self, grad: Tensor, heads: Sequence[Tensor], *rest: Any) -> list[Tensor]:
        grads = [torch.empty_like(x) for x in heads]
        _attend(heads, _floats(grad), grads, *rest)
        return grads


def _attend(
    x: Sequence[Tensor],
    out: Tensor,
    grads: Sequence[Tensor] | None,
    visible: Tensor,
    bias: Tensor | None,
    scale: float,
    rate: float,
    seed: int,
) -> None:
    (batch, queries, heads, width), (_, keys, key_heads, _) = x[0].shape, x[1].shape
    if heads % key_heads or not x[1].shape == x[2].shape == (batch, keys, key_heads, width):
        raise ValueError(f"Attention cannot take the shapes {[tuple(part.shape) for part in x]}")
    sizes = Sizes(batch, queries, keys, key_heads, heads // key_heads, width)
    bias = None if bias is None else _floats(bias).view(heads * queries, keys)
    scoring = Scoring(float(scale), ABSENT if bias is None else matrix(bias), float(rate), seed)

    def rows(tensor: Tensor) -> Matrix:
        return matrix(tensor.view(-1, tensor.shape[2] * width))

    written = Heads(*map(rows, grads)) if grads else Heads(ABSENT, ABSENT, ABSENT)
    operands = Heads(*map(rows, x)), rows(out), written, pointer(visible)
    attention(*operands, sizes, scoring, row_width=scratch_floats(sizes) // 4)


def _empty(like: Tensor, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    return empty_on_cpu((rows, columns), dtype or like.dtype)


def _depth_block(along_depth: bool) -> int:
    return MAX_DEPTH // 2 if along_depth else MAX_DEPTH


def _floats(tensor: Tensor) -> Tensor:
    if tensor.dtype not in KINDS or not tensor.is_cpu:
        raise TypeError(f"The CPU kernels take fp32, bf16 or fp16 on the CPU, not {tensor.dtype} on {tensor.device}")
    return tensor.contiguous()
