"""Per expert, the sum over its rows of one row's outer product with another: a weight's gradient."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .dot import dot
from .launch import Launcher, blocks, contiguous
from .tiles import outer_tile

_PROGRAMS, _SHARE_ROWS = 512, 512


def grouped_outer(
    left: Tensor,
    right: Tensor,
    offsets: Tensor | None = None,
    gather_left: Tensor | None = None,
    gather_right: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    rows = (left if gather_left is None else gather_left).shape[0]
    if rows != (others := (right if gather_right is None else gather_right).shape[0]):
        raise ValueError(f"An outer product cannot pair {rows} rows with {others}")
    outputs, inputs = left.shape[1], right.shape[1]
    launch, tiles = _plan(outputs, inputs, left.dtype, right.dtype)
    # One expert has too few tiles to fill the card, so programs share its rows. Atomic adds would not be repeatable.
    groups = max(1, min(_PROGRAMS // tiles, rows // _SHARE_ROWS)) if offsets is None else offsets.shape[0] - 1
    shared = offsets is None and groups > 1
    out = left.new_empty(groups, outputs, inputs, dtype=torch.float32 if shared else out_dtype)
    tensors = out, left.contiguous(), right.contiguous(), *map(contiguous, (gather_left, gather_right, offsets))
    launch(groups * tiles, tensors, rows, blocks(rows, max(groups, 1)))
    return out.sum(0, keepdim=True).to(out_dtype) if shared else out


@cache
def _plan(outputs: int, inputs: int, left: torch.dtype, right: torch.dtype) -> tuple[Launcher, int]:
    tile = outer_tile(outputs, inputs, (left == torch.float32, right == torch.float32))
    launch = Launcher(_outer, (outputs, inputs), tile.rows, tile.columns, tile.depth, **tile.options)
    return launch, blocks(outputs, tile.rows) * blocks(inputs, tile.columns)


@triton.jit(do_not_specialize=["row_count", "share"])
def _outer(
    sides: tl.tuple,
    row_count: tensor,
    share: tensor,
    shape: tl.tuple,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
) -> None:
    out, left, right, gather_left, gather_right, offsets = sides
    N, K = shape
    program, down, across = tl.program_id(0), tl.cdiv(N, ROWS), tl.cdiv(K, COLUMNS)
    group = program // across // down
    n = program // across % down * ROWS + tl.arange(0, ROWS)
    k = program % across * COLUMNS + tl.arange(0, COLUMNS)
    if offsets is None:
        start, end = group * share, (group + 1) * share
    else:
        start, end = tl.load(offsets + group), tl.load(offsets + group + 1)
    end = tl.minimum(end, row_count)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in range(start, end, DEPTH):
        rows = row + tl.arange(0, DEPTH)
        a, b = _load(left, gather_left, rows, end, n, N), _load(right, gather_right, rows, end, k, K)
        total = dot(tl.trans(a), b, total, "ieee")
    results = out + (group.to(tl.int64) * N + n[:, None]) * K + k[None, :]
    tl.store(results, total, (n < N)[:, None] & (k < K)[None, :])


@triton.jit
def _load(x: tensor, gather: tensor, rows: tensor, end: tensor, columns: tensor, width: tensor) -> tensor:
    sources = rows if gather is None else tl.load(gather + rows, rows < end, 0)
    inside = (rows < end)[:, None] & (columns < width)[None, :]
    return tl.load(x + sources.to(tl.int64)[:, None] * width + columns[None, :], inside, 0.0)
