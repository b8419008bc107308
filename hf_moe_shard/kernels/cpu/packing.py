"""Quantizing to a table of levels, as NF4 does."""

import numpy as np

from . import vectors as v
from .launch import Team, kernel, share
from .rows import Matrix, read_row
from .rowwise import STEP


@kernel
def nearest_nibbles(team: Team, blocks: Matrix, count: int, size: int, bounds: int, codes: int, scales: int) -> None:
    """For each block: its largest magnitude, and how many of 15 bounds lie below each value once scaled by that."""
    values = team.scratch
    indices = values + 4 * size
    for block in share(team, count):
        read_row(blocks, block, 0, size, values)
        peaks = poison = v.splat(0)
        for at in range(values, indices, STEP):
            peaks = v.larger(v.absolute(v.load(at)), peaks)
            poison = poison + v.load(at) * 0
        peak = v.largest(peaks) + v.total(poison)
        v.set_float(scales + 4 * block, peak)
        inverse = np.float32(1) / max(peak, np.float32(1e-38))
        for at in range(0, 4 * size, STEP):
            scaled, index = v.load(values + at) * inverse, v.splat_word(0)
            for bound in range(15):
                index = v.where_above(scaled, v.splat(v.float_at(bounds + 4 * bound)), index + 1, index)
            v.store_bytes(indices + at // 4, index)
        for pair in range(size // 2):
            high, low = v.byte_at(indices + 2 * pair), v.byte_at(indices + 2 * pair + 1)
            v.set_byte(codes + block * (size // 2) + pair, high << 4 | low)
