"""The grouped matmul with its low-rank update.

Threads take tasks in turn. A task is one expert's rows, up to TASK_ROWS, times one block of columns: the weight is
decoded a block at a time into cache, and every row runs over that block before the next is decoded.
"""

from typing import NamedTuple

import numpy as np

from . import vectors as v
from .decoders import Stored
from .launch import SCRATCH_BYTES, Team, kernel, next_task
from .panels import MAX_COLUMNS, MAX_DEPTH, PANELS_BYTES, STAGING_BYTES, pack_columns, pack_rows, panel_bytes, steps_for
from .rows import Matrix, add_scaled, cell, read_row, round_up, source_row, write_row
from .single_row import WORK_BYTES, already_split, multiply_row, split_bytes, split_row
from .target import LANES, helper, inline
from .tiles import HEIGHT, PANEL_STEP, WIDTH, add_float_columns, add_int16_tile, evenly_spaced, listed_at

TASK_ROWS = 170 * HEIGHT
FEW_ROWS = 3
"""Up to this many rows, laying out panels costs more than it saves."""

_ROW_BYTES = 4 * (MAX_DEPTH + LANES)
_SUMS_BYTES = round_up.py_func(TASK_ROWS * 4 * (MAX_COLUMNS + LANES), 64)
assert _SUMS_BYTES + (HEIGHT + 2) * _ROW_BYTES + STAGING_BYTES + PANELS_BYTES <= SCRATCH_BYTES


class Product(NamedTuple):
    x: Matrix
    weight: Stored
    transpose: bool
    depth: int
    depth_block: int
    rounds: bool = False
    """The result is wanted to 16 bits only."""
    narrow: int = 0
    """The address of x as int16 runs, or 0 to multiply in fp32."""
    narrow_rows: int = 0
    run_bytes: int = 0
    split: int = 0
    """If x is fp32 and already split for `multiply_row`, where."""


@kernel
def grouped_matmul(
    team: Team,
    main: Product,
    update: Product,
    bias: Matrix,
    out: Matrix,
    offsets: int,
    experts: int,
    rows: int,
    columns: int,
    task_shape: tuple[int, int],
) -> None:
    spans, column_block = split_groups(offsets, experts, rows, task_shape[0]), task_shape[1]
    blocks = (columns + column_block - 1) // column_block
    while True:
        task = next_task(team)
        if task >= len(spans) * blocks:
            break
        expert, first, count = spans[task // blocks, 0], spans[task // blocks, 1], spans[task // blocks, 2]
        column = task % blocks * column_block
        width = min(column_block, columns - column)
        stride = multiply_block(
            main, update, bias, expert if expert < experts else -1, first, count, column, width, team[3]
        )
        for row in range(count):
            write_row(out, first + row, column, width, team[3] + row * stride)


@helper
def multiply_block(
    main: Product,
    update: Product,
    bias: Matrix,
    expert: int,
    first: int,
    count: int,
    column: int,
    width: int,
    sums: int,
) -> int:
    """One task, left as fp32 at the start of the thread's scratch `sums`. Returns its rows' stride."""
    stride = 4 * (round_up(width, WIDTH) + LANES)
    v.zero_bytes(sums, (count if count <= FEW_ROWS and not main.transpose else round_up(count, HEIGHT)) * stride)
    if expert >= 0:
        for row in range(count if bias[0] else 0):
            read_row(bias, expert, column, width, sums + row * stride)
        _add_product(main, expert, first, count, column, width, sums, stride, sums + _SUMS_BYTES)
        _add_product(update, expert, first, count, column, width, sums, stride, sums + _SUMS_BYTES)
    return stride


@inline
def group_bounds(offsets: int, expert: int, rows: int) -> tuple[int, int]:
    if not offsets:
        return 0, rows
    return min(rows, v.int32_at(offsets + 4 * expert)), min(rows, v.int32_at(offsets + 4 * expert + 4))


@helper
def split_groups(offsets: int, experts: int, rows: int, limit: int) -> np.ndarray:
    """(expert, first row, row count) for even parts of each group. Rows of no expert come last, as one more."""
    spans = np.empty((experts + 1 + rows // limit, 3), np.int64)
    found = end = 0
    for expert in range(experts + 1):
        start, end = group_bounds(offsets, expert, rows) if expert < experts else (end, rows)
        if start < end:
            parts = (end - start + limit - 1) // limit
            size = round_up((end - start + parts - 1) // parts, HEIGHT)
            for first in range(start, end, size):
                spans[found, 0], spans[found, 1], spans[found, 2] = expert, first, min(size, end - first)
                found += 1
    return spans[:found]


@helper
def _add_product(
    p: Product, expert: int, first: int, count: int, column: int, width: int, sums: int, stride: int, work: int
) -> None:
    if not p.depth:
        return
    if count <= FEW_ROWS and not p.transpose:
        _add_few_rows(p, expert, first, count, column, width, sums, stride, work)
        return
    x_rows, starts, scales = work, work + HEIGHT * _ROW_BYTES, work + (HEIGHT + 1) * _ROW_BYTES
    staging = scales + _ROW_BYTES
    panels, narrow = staging + STAGING_BYTES, p.narrow != 0
    for start in range(0, p.depth, p.depth_block):
        depth = min(p.depth_block, p.depth - start)
        if p.transpose:
            pack_columns(p.weight, expert, column, width, start, depth, narrow, staging, panels, scales)
        else:
            pack_rows(p.weight, expert, column, width, start, depth, narrow, staging, panels, scales)
        runs = p.narrow + start // p.depth_block * p.narrow_rows * p.run_bytes + 64
        for top in range(0, count, HEIGHT):
            # A short last tile repeats the last row into spare sums.
            for row in range(HEIGHT):
                index = first + min(top + row, count - 1)
                if narrow:
                    v.set_int64(starts + 8 * row, runs + source_row(p.x, index) * p.run_bytes)
                else:
                    read_row(p.x, index, start, depth, x_rows + row * _ROW_BYTES)
            for left in range(0, width, WIDTH):
                panel, target = panels + left // WIDTH * panel_bytes(depth, narrow), sums + top * stride + 4 * left
                if narrow:
                    add_int16_tile(listed_at(starts), panel, steps_for(depth, True), scales + 4 * left, target, stride)
                else:
                    rows = evenly_spaced(x_rows, _ROW_BYTES)
                    add_float_columns(width - left, rows, 4, panel, PANEL_STEP, depth, target, stride)


@helper
def _add_few_rows(
    p: Product, expert: int, first: int, count: int, column: int, width: int, sums: int, stride: int, work: int
) -> None:
    products, values = work + WORK_BYTES, work + WORK_BYTES + _ROW_BYTES
    for row in range(count):
        if p.split:
            at = p.split + source_row(p.x, first + row) * split_bytes(p.depth)
            x = already_split(cell(p.x, first + row, 0), p.depth, at)
        else:
            read_row(p.x, first + row, 0, p.depth, values)
            needs_split = p.rounds and p.weight[4] and not p.weight[5]
            x = split_row(values, p.depth, values + 4 * round_up(p.depth, 64)) if needs_split else (values, 0, 0, 1.0)
        v.store(products + 4 * (width // LANES * LANES), v.splat(0))
        multiply_row(p.weight, expert, column, width, x, p.depth, products, work)
        add_scaled(sums + row * stride, products, 1.0, width)
