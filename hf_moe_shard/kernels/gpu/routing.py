"""From tokens to rows sorted by expert, and back."""

import triton
import triton.language as tl
from torch import Tensor

from ..reference import Routing
from .launch import blocks, launch
from .tiles import row_tile

_SORT_BLOCK = 2048


def route(choices: Tensor, experts: int) -> Routing:
    routing, sizes = Routing.empty(choices, experts), (choices.numel(), experts, choices.shape[1])
    launch(_sort, experts + 1, choices.contiguous(), *routing, *sizes, _SORT_BLOCK, num_warps=8)
    return routing


def combine(values: Tensor, rows: Tensor) -> Tensor:
    (count, width), (tokens, per_token) = values.shape, rows.shape
    out, tile = values.new_empty((tokens, width)), row_tile(width)
    programs = blocks(tokens, tile[0]) * blocks(width, tile[1])
    launch(_combine, programs, out, values.contiguous(), rows.contiguous(), count, tokens, width, per_token, *tile)
    return out


@triton.jit(do_not_specialize=["choices", "count", "experts"])
def _sort(
    choices: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program per expert reads every choice, twice. That needs one launch and no atomics, and the sort is stable."""
    expert, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        earlier += (_groups(choices, start + tl.arange(0, BLOCK), count, experts) < expert).to(tl.int32)
    row = tl.sum(earlier, 0)
    tl.store(offsets + expert, row)
    for start in range(0, count, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        mine = (_groups(choices, slot, count, experts) == expert) & (slot < count)
        places = row + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(slots + places, slot, mine)
        tl.store(tokens + places, slot // PER_TOKEN, mine)
        tl.store(rows + slot, places, mine)
        row += tl.sum(mine.to(tl.int32), 0)


@triton.jit
def _groups(choices: tl.tensor, slot: tl.tensor, count: tl.tensor, experts: tl.tensor) -> tl.tensor:
    choice = tl.load(choices + slot, slot < count, -1)
    return tl.where((choice < 0) | (choice >= experts), experts, choice).to(tl.int32)


@triton.jit(do_not_specialize=["row_count", "token_count"])
def _combine(
    out: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    token_count: tl.tensor,
    width: tl.tensor,
    PER_TOKEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    tokens = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(PER_TOKEN):
        row = tl.load(rows + tokens * PER_TOKEN + choice, tokens < token_count, row_count).to(tl.int64)
        total += tl.load(values + row * width + columns, (row < row_count) & (columns < width), 0.0).to(tl.float32)
    tl.store(out + tokens * width + columns, total, (tokens < token_count) & (columns < width))
