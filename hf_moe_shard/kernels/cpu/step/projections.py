"""A projection as phases of the step, on the same tiles as training."""

from typing import NamedTuple

from .. import vectors as v
from ..launch import Team
from ..matmul import NO_PRODUCT, SPAN_BYTES, TASK_ROWS, Product, Task, multiply_block
from ..panels import MAX_COLUMNS, MAX_DEPTH, narrow_row
from ..rows import ABSENT, Matrix, add_scaled, cell, float_rows, round_up, write_row
from ..target import AVX2, helper, inline
from ..tiles import WIDTH
from .layout import Buffers, projection_at
from .phases import Schedule, phase


class Inputs(NamedTuple):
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
def prepare(b: Buffers, x: Inputs, row: int, depth: int, scratch: int) -> None:
    """Make the int16 form of one row."""
    if AVX2 and b.integers and not x.few:
        narrow_row(x.x, row, x.stored_rows, depth, MAX_DEPTH, b.integers, scratch)


@inline
def _span(x: Inputs, index: int, spans: int) -> tuple[int, int, int]:
    if x.groups:
        at = x.groups + SPAN_BYTES * index
        return v.int64_at(at), v.int64_at(at + 8), v.int64_at(at + 16)
    return 0, x.rows * index // spans, x.rows * (index + 1) // spans - x.rows * index // spans


@helper
def project(
    team: Team, schedule: Schedule, b: Buffers, table: int, count: int, rank: int, x: Inputs, out: Matrix, gain: float
) -> None:
    """Run a table of `count` projections of one input. With a `gain`, add that multiple of the result to `out`."""
    spans = x.spans if x.groups else (x.rows + TASK_ROWS - 1) // TASK_ROWS
    line, sums = 4 * round_up(rank, WIDTH), team.scratch
    for task in phase(schedule, count * spans if rank else 0):
        p, (expert, top, rows) = projection_at(table, task % count), _span(x, task // count, spans)
        if p.rank and rows:
            down = Product(x.x, p.a, False, p.inputs, True, 0, 0)
            stride = multiply_block(down, NO_PRODUCT, ABSENT, Task(expert, top, rows, 0, p.rank), sums)
            for row in range(rows):
                at = b.reduced + ((top + row) * count + task % count) * line
                v.zero_bytes(at, line)
                add_scaled(at, sums + row * stride, p.scale, p.rank)

    widest = total = 0
    for index in range(count):
        outputs = projection_at(table, index).outputs
        widest, total = max(widest, outputs), total + outputs
    # Long runs of a weight stream best, but every thread needs a few.
    even = round_up(max(1, total * spans // (4 * team.size)), WIDTH)
    block = min(MAX_DEPTH if x.few else MAX_COLUMNS // 2, even)
    blocks = (widest + block - 1) // block
    # Rounding could change which experts a router chooses, and routers are small.
    exact = total <= 256 or not b.integers
    runs = b.integers if AVX2 and not (exact or x.few) else 0
    for task in phase(schedule, count * spans * blocks):
        index, column = task // blocks % count, task % blocks * block
        p, (expert, top, rows) = projection_at(table, index), _span(x, task // (blocks * count), spans)
        width = min(block, p.outputs - column)
        if width <= 0 or rows == 0:
            continue
        main = Product(x.x, p.weight, False, p.inputs, exact, runs, x.stored_rows)
        update = Product(float_rows(b.reduced + index * line, count * line), p.b, False, p.rank, True, 0, 0)
        stride = multiply_block(main, update, float_rows(p.bias, 0), Task(expert, top, rows, column, width), sums)
        for row in range(rows):
            if gain:
                add_scaled(cell(out, top + row, column), sums + row * stride, gain, width)
            else:
                write_row(out, top + row, p.column + column, width, sums + row * stride)
