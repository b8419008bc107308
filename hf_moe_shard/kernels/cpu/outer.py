"""Per-expert `left.T @ right`: the gradient of a LoRA factor or of a float weight. Sums are in fp32."""

from . import vectors as v
from .launch import Team, kernel, tasks
from .matmul import group_bounds
from .rows import Matrix, read_row, round_up, write_row
from .target import LANES
from .tiles import HEIGHT, WIDTH, add_float_columns, evenly_spaced

_BLOCK, _DEPTH = 256, 64
_ROW_BYTES = 4 * (_BLOCK + LANES)


@kernel
def grouped_outer(
    team: Team, left: Matrix, right: Matrix, out: Matrix, offsets: int, experts: int, rows: int, height: int, width: int
) -> None:
    down, across = (height + _BLOCK - 1) // _BLOCK, (width + _BLOCK - 1) // _BLOCK
    lefts = team.scratch
    rights, sums = lefts + _DEPTH * _ROW_BYTES, lefts + 2 * _DEPTH * _ROW_BYTES
    # Tiles read past a block's edge into spare sums; stray subnormals there would be slow.
    v.zero_bytes(lefts, 2 * _DEPTH * _ROW_BYTES)
    for task in tasks(team, experts * down * across):
        expert, top, column = task // (down * across), task // across % down * _BLOCK, task % across * _BLOCK
        tall, wide = min(_BLOCK, height - top), min(_BLOCK, width - column)
        left_stride, stride = 4 * (round_up(tall, LANES) + LANES), 4 * (round_up(wide, WIDTH) + LANES)
        v.zero_bytes(sums, round_up(tall, HEIGHT) * stride)
        start, end = group_bounds(offsets, expert, rows)
        for first in range(start, end, _DEPTH):
            depth = min(_DEPTH, end - first)
            for row in range(depth):
                read_row(left, first + row, top, tall, lefts + row * left_stride)
                read_row(right, first + row, column, wide, rights + row * stride)
            for j in range(0, wide, WIDTH):
                for i in range(0, tall, HEIGHT):
                    columns, target = evenly_spaced(lefts + 4 * i, 4), sums + i * stride + 4 * j
                    add_float_columns(wide - j, columns, left_stride, rights + 4 * j, stride, depth, target, stride)
        for row in range(tall):
            write_row(out, expert * height + top + row, column, wide, sums + row * stride)
