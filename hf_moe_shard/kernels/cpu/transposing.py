"""Transposing a matrix, a block at a time."""

from . import vectors as v
from .launch import Team, kernel, share
from .rows import Matrix, read_row, write_row
from .target import LANES

_BLOCK = 64
_LINE = 4 * (_BLOCK + LANES)


@kernel
def transpose(team: Team, x: Matrix, out: Matrix, rows: int, columns: int) -> None:
    block, turned, down = team.scratch, team.scratch + _BLOCK * _LINE, (rows + _BLOCK - 1) // _BLOCK
    for task in share(team, down * ((columns + _BLOCK - 1) // _BLOCK)):
        top, left = task % down * _BLOCK, task // down * _BLOCK
        tall, wide = min(_BLOCK, rows - top), min(_BLOCK, columns - left)
        for row in range(tall):
            read_row(x, top + row, left, wide, block + row * _LINE)
        for row in range(0, tall, LANES):
            for column in range(0, wide, LANES):
                v.transpose_square(block + row * _LINE + 4 * column, _LINE, turned + column * _LINE + 4 * row, _LINE)
        for column in range(wide):
            write_row(out, left + column, top, tall, turned + column * _LINE)
