"""The kernels that read a weight: decoding it whole, and the grouped matmul with its gather, update and bias."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...formats import PackedFormat, Weight
from .decoders import aligned, weight_arguments
from .decoders.floats import tile as float_tile
from .dot import dot
from .launch import Launcher, blocks, launcher, power_of_two
from .tiles import Tile, matmul_tile

_DECODE_TILE = 16, 256
PLANS: dict[tuple, tuple[Launcher, Tile, bool]] = {}
"""What is worked out once for each kind of product."""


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
    scale: float


def grouped_matmul(call: Arguments, weight: Weight, first: int = 0, few: bool = False) -> None:
    """Fill the rows of the experts in `weight`, which start at `first`. With `few`, a program takes a single row."""
    (out, _, _, offsets, reduced, _, _, experts, transpose, scale), (format, data, shape) = call, weight
    (rows, columns), rank = out.shape, 0 if reduced is None else reduced.shape[1]
    stored = format, shape, data.dtype, data.device, data.shape, data.stride(), data.data_ptr() % 16
    if (plan := PLANS.get(key := (stored, out.dtype, experts, transpose, few, rank))) is None:
        fp32, packed = torch.float32 in (out.dtype, data.dtype), isinstance(format, PackedFormat)
        tile = matmul_tile(out.device, columns, few, transpose, packed, fp32)
        in_place, described = weight_arguments(weight)
        # At least 128, so that the kernel that a first use checks on a few experts is the one that then runs.
        constants = transpose, max(128, power_of_two(experts)), tile.rows, tile.columns, tile.depth
        launch = Launcher(_matmul, rank, shape.outputs, *described, *constants, **tile.options)
        plan = PLANS[key] = launch, tile, in_place or aligned(data) is data
    launch, tile, in_place = plan
    # Rows of no expert are one more group, which goes with the last expert.
    last = first + shape.experts
    last += last == experts
    # The host cannot know the groups' sizes without waiting, so it allows each a part-filled tile.
    tiles = min(rows, blocks(rows, tile.rows) + (0 if offsets is None else last - first))
    tensors = *call[:7], data if in_place else aligned(data)
    launch(tiles * blocks(columns, tile.columns), tensors, rows, experts, first, last, scale)


@triton.jit(do_not_specialize=["experts", "row_count", "first", "last", "scale"])
def _matmul(
    tensors: tl.tuple,
    row_count: tensor,
    experts: tensor,
    first: tensor,
    last: tensor,
    scale: tensor,
    rank: tensor,
    N: tensor,
    stack: tl.tuple,
    TILE: constexpr,
    SETTINGS: constexpr,
    TRANSPOSE: constexpr,
    EXPERTS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
) -> None:
    out, x, gather, offsets, reduced, factor, bias, data = tensors
    tables, layout, expert_size, K = stack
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
    tl.store(results, total * scale, written)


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
    in_place, described = weight_arguments(weight)
    # Without fused multiply-adds, the values are the reference's to the bit.
    launch = launcher(_decode, *described, *_DECODE_TILE, enable_fp_fusion=False)
    launch(programs, (out, weight.data if in_place else aligned(weight.data)), outputs)
    return out


@triton.jit(do_not_specialize=["N"])  # an embedding's N is its number of tokens
def _decode(
    tensors: tl.tuple,
    N: tensor,
    stack: tl.tuple,
    TILE: constexpr,
    SETTINGS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    out, data = tensors
    tables, layout, expert_size, K = stack
    program, down, across = tl.program_id(0), tl.cdiv(N, ROWS), tl.cdiv(K, COLUMNS)
    expert = (program // across // down).to(tl.int64)
    n, k = (program // across % down).to(tl.int64) * ROWS, (program % across).to(tl.int64) * COLUMNS
    values = TILE((data + expert * expert_size, tables, layout, N, K), n, k, SETTINGS, ROWS, COLUMNS)
    rows, columns = n + tl.arange(0, ROWS)[:, None], k + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + (expert * N + rows) * K + columns, values, (rows < N) & (columns < K))
