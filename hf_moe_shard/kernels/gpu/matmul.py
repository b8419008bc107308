"""The kernels that read a weight: decoding it whole, and the grouped matmul with its gather, update and bias."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...formats import PackedFormat, Weight
from .decoders import weight_arguments
from .decoders.floats import tile as float_tile
from .dot import dot
from .launch import blocks, launch, power_of_two
from .tiles import matmul_tile

_DECODE_TILE = 16, 256


class Arguments(NamedTuple):
    """What the kernel takes apart from the weight, all contiguous."""

    out: Tensor
    x: Tensor
    gather: Tensor | None
    offsets: Tensor | None
    reduced: Tensor | None
    factor: Tensor | None
    bias: Tensor | None
    experts: int
    transpose: bool


def grouped_matmul(call: Arguments, weight: Weight, first: int = 0, few: bool = False) -> None:
    """Fill the rows of the experts in `weight`, which start at `first`. With `few`, a program takes a single row."""
    out, experts, transpose = call.out, call.experts, call.transpose
    (rows, columns), packed = out.shape, isinstance(weight.format, PackedFormat)
    fp32 = torch.float32 in (out.dtype, weight.data.dtype)
    tile = matmul_tile(out.device, columns, few, transpose, packed, fp32)
    # Rows of no expert are one more group, which goes with the last expert.
    last = first + weight.shape.experts
    last += last == experts
    # The host cannot know the groups' sizes without waiting, so it allows each a part-filled tile.
    tiles = min(rows, blocks(rows, tile.rows) + (0 if call.offsets is None else last - first))
    rank = 0 if call.reduced is None else call.reduced.shape[1]
    programs, sizes = tiles * blocks(columns, tile.columns), (rows, experts, first, last, rank)
    constants = transpose, power_of_two(experts), tile.rows, tile.columns, tile.depth
    launch(_matmul, programs, out, call[1:7], *sizes, *weight_arguments(weight), *constants, **tile.options)


@triton.jit(do_not_specialize=["experts", "row_count", "first", "last"])
def _matmul(
    out: tensor,
    operands: tl.tuple,
    row_count: tensor,
    experts: tensor,
    first: tensor,
    last: tensor,
    rank: tensor,
    stack: tl.tuple,
    N: tensor,
    TILE: constexpr,
    SETTINGS: constexpr,
    TRANSPOSE: constexpr,
    EXPERTS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
) -> None:
    x, gather, offsets, reduced, factor, bias = operands
    data, tables, layout, expert_size, K = stack
    width, depth = (K, N) if TRANSPOSE else (N, K)
    # Columns vary fastest, so that programs running together share their rows and their expert in cache.
    across = tl.cdiv(width, COLUMNS)
    index, column = tl.program_id(0) // across, (tl.program_id(0) % across).to(tl.int64) * COLUMNS
    if offsets is None:
        expert, start, end = tl.zeros((), tl.int64), index * ROWS, row_count
    else:
        expert, start, end = _locate(index, offsets, (row_count, experts, first, last), EXPERTS, ROWS)
    if start >= end:
        return

    rows, columns = start + tl.arange(0, ROWS).to(tl.int64), column + tl.arange(0, COLUMNS)
    inside, total = rows < end, tl.zeros((ROWS, COLUMNS), tl.float32)
    results, written = out + rows[:, None] * width + columns[None, :], inside[:, None] & (columns < width)[None, :]
    if expert == experts:
        tl.store(results, total, written)
        return

    sources = rows if gather is None else tl.load(gather + rows, inside, 0).to(tl.int64)
    matrix = data + (expert - first) * expert_size, tables, layout, N, K
    FP32: constexpr = out.dtype.element_ty == tl.float32
    total = _multiply(total, (x + sources * depth, inside, column), matrix, TILE, SETTINGS, TRANSPOSE, DEPTH, FP32)
    if reduced is not None:
        n, k = (rank, width) if TRANSPOSE else (width, rank)
        left, right = (reduced + rows * rank, inside, column), (factor + expert * n * k, 0, (k, 1), n, k)
        total = _multiply(total, left, right, float_tile, 0, TRANSPOSE, 16, FP32)
    if bias is not None:
        total += tl.load(bias + expert * width + columns, columns < width, 0.0).to(tl.float32)[None, :]
    tl.store(results, total, written)


@triton.jit
def _locate(
    index: tensor, offsets: tensor, bounds: tl.tuple, EXPERTS: constexpr, ROWS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The group that has tile `index`, that tile's first row, and the group's end. A spare tile has no rows."""
    row_count, experts, first, last = bounds
    groups = tl.arange(0, EXPERTS)
    wanted = (groups >= first) & (groups < tl.minimum(last, experts))
    tiles = tl.cdiv(tl.load(offsets + groups + 1, wanted, 0) - tl.load(offsets + groups, wanted, 0), ROWS)
    before = tl.cumsum(tiles, 0) <= index
    group = tl.minimum(tl.sum(before.to(tl.int32), 0), experts)
    start = tl.load(offsets + group) + (index - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS
    end = tl.minimum(tl.load(offsets + group + 1, group < experts, row_count), row_count)
    return group.to(tl.int64), start, tl.where(group < last, end, 0)


@triton.jit
def _multiply(
    total: tensor,
    place: tl.tuple,
    matrix: tl.tuple,
    TILE: constexpr,
    SETTINGS: constexpr,
    TRANSPOSE: constexpr,
    DEPTH: constexpr,
    FP32: constexpr,
) -> tensor:
    """Add the product of the rows that `rows` point at with one matrix, as precisely as the result needs."""
    rows, inside, column = place
    COLUMNS: constexpr = total.shape[1]
    depth = matrix[3] if TRANSPOSE else matrix[4]
    for step in range(tl.cdiv(depth, DEPTH)):
        terms, start = step * DEPTH + tl.arange(0, DEPTH)[None, :], tl.cast(step, tl.int64) * DEPTH
        a = tl.load(rows[:, None] + terms, inside[:, None] & (terms < depth), 0.0)
        if TRANSPOSE:
            b = TILE(matrix, start, column, SETTINGS, DEPTH, COLUMNS)
        else:
            b = tl.trans(TILE(matrix, column, start, SETTINGS, COLUMNS, DEPTH))
        if not FP32 or a.dtype == tl.float32:
            b = b.to(a.dtype)
        # tf32 has the precision of fp16 and the range of bf16.
        total = dot(a, b, total, "ieee" if FP32 else "tf32")
    return total


def decode(weight: Weight, dtype: torch.dtype) -> Tensor:
    experts, outputs, inputs = weight.shape
    out = weight.data.new_empty(weight.shape, dtype=dtype)
    programs = experts * blocks(outputs, _DECODE_TILE[0]) * blocks(inputs, _DECODE_TILE[1])
    # Without fused multiply-adds, the values are the reference's to the bit.
    launch(_decode, programs, out, *weight_arguments(weight), *_DECODE_TILE, enable_fp_fusion=False)
    return out


@triton.jit(do_not_specialize=["N"])  # an embedding's N is its number of tokens
def _decode(
    out: tensor, stack: tl.tuple, N: tensor, TILE: constexpr, SETTINGS: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    data, tables, layout, expert_size, K = stack
    program, down, across = tl.program_id(0), tl.cdiv(N, ROWS), tl.cdiv(K, COLUMNS)
    expert = (program // across // down).to(tl.int64)
    n, k = (program // across % down).to(tl.int64) * ROWS, (program % across).to(tl.int64) * COLUMNS
    values = TILE((data + expert * expert_size, tables, layout, N, K), n, k, SETTINGS, ROWS, COLUMNS)
    rows, columns = n + tl.arange(0, ROWS)[:, None], k + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + (expert * N + rows) * K + columns, values, (rows < N) & (columns < K))
