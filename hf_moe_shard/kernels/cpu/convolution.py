"""A short depthwise convolution along the tokens, which stops at the edges of each document."""

from . import vectors as v
from .launch import Team, kernel, share
from .rows import Matrix, read_row, write_row
from .rowwise import sigmoid_of

BLOCK = 1024


@kernel
def convolve(team: Team, x: Matrix, taps: Matrix, owners: int, grad: Matrix, out: Matrix, n: tuple, silu: bool) -> None:
    """`out[t]` is `taps[0]` plus each `taps[1 + lag] · x[t - step · lag]` of t's document, through SiLU if asked.

    Given the gradient of SiLU's result, it is that of SiLU's input instead. `owners` is each row's document, as int32.
    `taps` is fp32, padded to whole vectors.
    """
    (rows, width, lags, step), sums, values = n, team.scratch, team.scratch + 4 * BLOCK
    for task in share(team, (width + BLOCK - 1) // BLOCK * rows):
        column, row = task // rows * BLOCK, task % rows
        count = min(BLOCK, width - column)
        read_row(taps, 0, column, count, sums)
        for lag in range(lags):
            source, tap = row - step * lag, taps.address + (1 + lag) * taps.stride + 4 * column
            if 0 <= source < rows and v.int32_at(owners + 4 * source) == v.int32_at(owners + 4 * row):
                read_row(x, source, column, count, values)
                for at in range(0, 4 * count, v.VECTOR_BYTES):
                    v.store(sums + at, v.fma(v.load(values + at), v.load(tap + at), v.load(sums + at)))
        if grad.address:
            read_row(grad, row, column, count, values)
        for at in range(0, 4 * count if silu else 0, v.VECTOR_BYTES):
            sigmoid = sigmoid_of(v.load(sums + at))
            result = v.load(sums + at) * sigmoid
            v.store(sums + at, (sigmoid + result - result * sigmoid) * v.load(values + at) if grad.address else result)
        write_row(out, row, column, count, sums)
