"""The grouped matmul with its low-rank update.

Threads take tasks in turn. A task is one expert's rows, up to TASK_ROWS, times one block of columns: the weight is
decoded a block at a time into cache, and every row runs over that block before the next is decoded.
"""

from typing import NamedTuple

import numpy as np

from . import panels
from . import vectors as v
from .decoders import DOT, NOTHING, Stored, decode_tile, dot_rows
from .launch import SCRATCH_BYTES, Team, kernel, tasks
from .panels import MAX_COLUMNS, MAX_DEPTH, PANELS_BYTES, STAGING_BYTES, Window, pack_columns, pack_rows, panel_bytes
from .rows import ABSENT, Matrix, add_scaled, dot, read_row, round_up, source_row, write_row
from .target import LANES, helper, inline
from .tiles import HEIGHT, PANEL_STEP, WIDTH, add_float_columns, evenly_spaced, listed_at, try_int16_tile

TASK_ROWS = 170 * HEIGHT
FEW_ROWS = 3
"""Up to this many rows, laying out panels costs more than it saves."""
SPAN_BYTES = 24
"""A row of what `split_groups` gives."""

_ROW_BYTES = 4 * (MAX_DEPTH + LANES)
_SUMS_BYTES = round_up.py_func(TASK_ROWS * 4 * (MAX_COLUMNS + LANES), 64)
assert _SUMS_BYTES + (HEIGHT + 2) * _ROW_BYTES + STAGING_BYTES + 2 * PANELS_BYTES <= SCRATCH_BYTES


class Product(NamedTuple):
    """Rows times a weight: one of a matmul's two terms."""

    x: Matrix
    weight: Stored
    transpose: bool
    depth: int
    exact: bool = True
    """False if the result need only be as fine as bf16."""
    runs: int = 0
    """The address of x as int16 runs, or 0 for tiles in fp32."""
    stored_rows: int = 0
    """How many rows those runs hold."""


NO_PRODUCT = Product(ABSENT, NOTHING, False, 0)


@inline
def depth_block(transpose: bool) -> int:
    return MAX_DEPTH // 2 if transpose else MAX_DEPTH


class Task(NamedTuple):
    """`rows` of one expert from `first` on, and `width` columns from `column` on. Expert -1 is none."""

    expert: int
    first: int
    rows: int
    column: int
    width: int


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
    row_block: int,
    column_block: int,
) -> None:
    spans = split_groups(offsets, experts, rows, row_block)
    blocks = (columns + column_block - 1) // column_block
    for task in tasks(team, len(spans) * blocks):
        expert, first, count = spans[task // blocks, 0], spans[task // blocks, 1], spans[task // blocks, 2]
        column = task % blocks * column_block
        width = min(column_block, columns - column)
        block = Task(expert if expert < experts else -1, first, count, column, width)
        stride = multiply_block(main, update, bias, block, team.scratch)
        for row in range(count):
            write_row(out, first + row, column, width, team.scratch + row * stride)


@helper
def multiply_block(main: Product, update: Product, bias: Matrix, task: Task, sums: int) -> int:
    """One task, left as fp32 at the start of the thread's scratch `sums`. Returns its rows' stride."""
    expert, _, count, column, width = task
    stride = 4 * (round_up(width, WIDTH) + LANES)
    v.zero_bytes(sums, (count if count <= FEW_ROWS and not main.transpose else round_up(count, HEIGHT)) * stride)
    if expert >= 0:
        for row in range(count if bias.address else 0):
            read_row(bias, expert, column, width, sums + row * stride)
        _add_product(main, task, sums, stride, sums + _SUMS_BYTES)
        _add_product(update, task, sums, stride, sums + _SUMS_BYTES)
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
def _add_product(p: Product, task: Task, sums: int, stride: int, work: int) -> None:
    if p.depth and task.rows <= FEW_ROWS and not p.transpose:
        _add_few_rows(p, task, sums, stride, work)
        return
    expert, first, count, column, width = task
    x_rows, starts, scales = work, work + HEIGHT * _ROW_BYTES, work + (HEIGHT + 1) * _ROW_BYTES
    staging = scales + _ROW_BYTES
    float_panels, int_panels, narrow = staging + STAGING_BYTES, staging + STAGING_BYTES + PANELS_BYTES, p.runs != 0
    block = depth_block(p.transpose)
    for start in range(0, p.depth, block):
        depth = min(block, p.depth - start)
        window = Window(p.weight, expert, column, width, start, depth)
        if p.transpose:
            pack_columns(window, narrow, staging, int_panels, scales)
        elif narrow:
            pack_rows(window, narrow, staging, int_panels, scales)
        # A bit for each fp32 panel. Those, and fp32 rows, are made when a tile first needs them.
        packed = 0
        for top in range(0, count, HEIGHT):
            # A short last tile repeats the last row into spare sums.
            for row in range(HEIGHT if narrow else 0):
                run = start // block * p.stored_rows + source_row(p.x, first + min(top + row, count - 1))
                v.set_int64(starts + 8 * row, panels.run_at(p.runs, block, run))
                # A long batch's runs lie beyond the second-level cache, so fetch those of the next tiles now.
                run = start // block * p.stored_rows + source_row(p.x, first + min(top + HEIGHT + row, count - 1))
                for at in range(-64, 2 * depth, 64):
                    v.prefetch(panels.run_at(p.runs, block, run) + at)
            rows_read = False
            for left in range(0, width, WIDTH):
                index, columns, target = left // WIDTH, min(WIDTH, width - left), sums + top * stride + 4 * left
                if narrow and columns == WIDTH:
                    panel, pairs = int_panels + index * panel_bytes(depth, True), panels.steps_for(depth, True)
                    if try_int16_tile(listed_at(starts), panel, pairs, scales + 4 * left, target, stride):
                        continue
                for row in range(0 if rows_read else HEIGHT):
                    read_row(p.x, first + min(top + row, count - 1), start, depth, x_rows + row * _ROW_BYTES)
                rows_read, panel, step = True, float_panels + index * panel_bytes(depth, False), PANEL_STEP
                if p.transpose:
                    panel, step = staging + 4 * left, panels.staging_stride(width)
                elif not packed >> index & 1:
                    window = Window(p.weight, expert, column + left, columns, start, depth)
                    pack_rows(window, np.bool_(False), staging, panel, scales)
                    packed |= 1 << index
                add_float_columns(columns, evenly_spaced(x_rows, _ROW_BYTES), 4, panel, step, depth, target, stride)


@helper
def _add_few_rows(p: Product, task: Task, sums: int, stride: int, work: int) -> None:
    """Memory sets the pace here, so each row is multiplied with the weight as it lies."""
    (expert, first, count, column, width), products, values = task, work, work + _ROW_BYTES
    spare = values + 4 * round_up(p.depth, LANES)
    for row in range(count):
        read_row(p.x, first + row, 0, p.depth, values)
        v.zero_bytes(products, 4 * round_up(width, LANES))
        if p.weight[DOT]:
            dot_rows(p.weight, expert, column, width, values, p.exact, spare, products, 4)
        else:
            _decode_and_dot(p, expert, column, width, values, products, spare)
        add_scaled(sums + row * stride, products, 1.0, width)


@helper
def _decode_and_dot(p: Product, expert: int, column: int, width: int, values: int, out: int, tile: int) -> None:
    for top in range(0, width, 4):
        for start in range(0, p.depth, MAX_DEPTH):
            height, count = min(4, width - top), min(MAX_DEPTH, p.depth - start)
            decode_tile(p.weight, expert, column + top, height, start, count, tile, _ROW_BYTES)
            for line in range(height):
                at = out + 4 * (top + line)
                v.set_float(at, v.float_at(at) + dot(values + 4 * start, tile + line * _ROW_BYTES, count))
