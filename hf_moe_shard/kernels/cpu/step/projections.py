"""A projection as phases of the step, on the same tiles as training."""

from typing import NamedTuple

from .. import vectors as v
from ..launch import Team
from ..matmul import TASK_ROWS, Product, multiply_block
from ..panels import MAX_COLUMNS, MAX_DEPTH, narrow_row, narrow_run_bytes
from ..rows import Matrix, add_scaled, read_run, round_up, write_row
from ..single_row import split_bytes, split_row
from ..target import AVX2, FLOAT32, helper, inline
from ..tiles import WIDTH
from .layout import PROJECTION_BYTES, Buffers, projection
from .phases import Schedule, claim

RUN_BYTES = narrow_run_bytes(MAX_DEPTH)


class Operand(NamedTuple):
    """Prepared fp32 rows, and how a projection's rows are drawn from them."""

    x: Matrix
    stored_rows: int
    few: bool
    """No expert has more than FEW_ROWS."""
    rows: int
    groups: int = 0
    """Spans of (expert, first row, count), or 0 for a dense layer."""
    spans: int = 0


@helper
def prepare(b: Buffers, values: int, depth: int, row: int, rows: int, few: bool, scratch: int) -> None:
    """Make the integer form of one of `rows` input rows."""
    if few:
        split_row(values, depth, b.integers + row * split_bytes(depth))
    elif AVX2:
        for start in range(0, depth, MAX_DEPTH):
            count = min(MAX_DEPTH, depth - start)
            read_run(values + 4 * start, FLOAT32, count, scratch)
            narrow_row(scratch, count, b.integers + (start // MAX_DEPTH * rows + row) * RUN_BYTES + 64)


@inline
def _span(x: Operand, index: int, spans: int) -> tuple[int, int, int]:
    if x.groups:
        at = x.groups + 24 * index
        return v.int64_at(at), v.int64_at(at + 8), v.int64_at(at + 16)
    return 0, x.rows * index // spans, x.rows * (index + 1) // spans - x.rows * index // spans


@helper
def project(
    team: Team, schedule: Schedule, b: Buffers, first: int, count: int, rank: int, x: Operand, out: Matrix, gain: float
) -> None:
    """Run `count` neighbouring projections of one input. With a `gain`, add that multiple of the result to `out`."""
    spans = x.spans if x.groups else (x.rows + TASK_ROWS - 1) // TASK_ROWS
    line, sums, absent = 4 * round_up(rank, WIDTH), team[3], (0, 0, 0, 0)
    nothing = Product(absent, (0, 0, 0, 0, 0, 0), False, 0, MAX_DEPTH, False, 0, 0, 0, 0)
    while rank:
        task = claim(schedule, count * spans)
        if task < 0:
            break
        p, (expert, top, rows) = projection(first + task % count * PROJECTION_BYTES), _span(x, task // count, spans)
        if p.rank and rows:
            down = Product(x.x, p.a, False, p.inputs, MAX_DEPTH, False, 0, 0, 0, 0)
            stride = multiply_block(down, nothing, absent, expert, top, rows, 0, p.rank, sums)
            for row in range(rows):
                at = b.reduced + ((top + row) * count + task % count) * line
                v.zero_bytes(at, line)
                add_scaled(at, sums + row * stride, p.scale, p.rank)

    widest = total = 0
    for index in range(count):
        outputs = projection(first + index * PROJECTION_BYTES).outputs
        widest, total = max(widest, outputs), total + outputs
    # Long runs of a weight stream best, but every thread needs a few.
    even = round_up(max(1, total * spans // (4 * team[1])), WIDTH)
    block = min(MAX_DEPTH if x.few else MAX_COLUMNS // 2, even)
    blocks = (widest + block - 1) // block
    # Rounding could change which experts a router chooses, and routers are small.
    rounds = total > 256
    while True:
        task = claim(schedule, count * spans * blocks)
        if task < 0:
            break
        index, column = task // blocks % count, task % blocks * block
        p, (expert, top, rows) = projection(first + index * PROJECTION_BYTES), _span(x, task // (blocks * count), spans)
        width = min(block, p.outputs - column)
        if width <= 0 or rows == 0:
            continue
        narrow, split = b.integers if AVX2 and rounds and not x.few else 0, b.integers if x.few else 0
        main = Product(x.x, p.weight, False, p.inputs, MAX_DEPTH, True, narrow, x.stored_rows, RUN_BYTES, split)
        update = Product(
            (b.reduced + index * line, count * line, FLOAT32, 0), p.b, False, p.rank, MAX_DEPTH, False, 0, 0, 0, 0
        )
        stride = multiply_block(main, update, p.bias, expert, top, rows, column, width, sums)
        for row in range(rows):
            if gain:
                add_scaled(out[0] + (top + row) * out[1] + 4 * column, sums + row * stride, gain, width)
            else:
                write_row(out, top + row, p.column + column, width, sums + row * stride)
