"""The tile decoder and the row dots of every format that describes its blocks."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
from llvmlite import ir
from numba import types

from .. import vectors as v
from ..target import AVX2, AVX512, inline, specialized
from . import dots
from .blocks import RUN, Block, Description, Lanes, Memory, joined
from .interface import AHEAD, Decoder, row_dots, tile_decoder

_ROUNDS = AVX2 and not AVX512
"""Whether int16 is tried first. On sixteen lanes, fp32 already keeps up with memory."""
_TRUSTED = 2.0**9
"""How many times the error's RMS the partial sums must be. Rounding a sum to bf16 may cost twice that error."""
parameters_at = v.reader(types.UniTuple(types.int64, 8), ir.ArrayType(v.I64, 8))


class Layout(NamedTuple):
    """A format whose rows are blocks, one after another."""

    name: str
    """With `parts`, tells its kernels from all others in the cache on disk."""
    describe: Description
    values: int
    bytes: int
    scale_and_zero: Callable = lambda parameters, expert, row, block: (1.0, 0)
    """What `describe` takes besides the block."""
    describe_integers: Description | None = None
    """For a format whose codes are floats: the same with int16 codes."""
    parts: int = 1
    """How many of the format's own blocks make one."""

    def widened(self, *sizes: int) -> "Layout":
        """Take short blocks up to four at a time, as all `sizes` allow, so that they share their overheads."""
        parts = max(1, math.gcd(4 * RUN, *sizes) // self.values)
        return self._replace(values=parts * self.values, bytes=parts * self.bytes, parts=parts)

    def block(self, at: Memory, scale: Lanes, zero: Lanes, exact: bool) -> Block:
        describe = self.describe if exact else self.describe_integers or self.describe
        parts = (describe(at.after(start), scale, zero) for start in range(0, self.bytes, self.bytes // self.parts))
        runs, (largest, *_), scales, minimums, (zero, *_) = zip(*parts, strict=True)
        block = Block([*chain(*runs)], largest, joined(scales), minimums[0] and joined(minimums), zero)
        return block.without_zero(exact)


def block_decoder(layout: Layout, width: int, row_bytes: int, *more: int) -> Decoder:
    """The numbers are the parameters that `layout.scale_and_zero` gets, padded to eight."""
    decode, dot = _compiled(layout)
    return Decoder(decode(), np.array([width, row_bytes, *more] + [0] * (6 - len(more)), np.int64), dot())


def _on_block(layout: Layout, emit: Callable, result: Any, *parameters: Any, exact: bool = True) -> Any:
    """A primitive `(address, scale, zero, *arguments)` for `emit(block, *arguments)`, which takes Memory and Lanes."""

    @v.primitive(result, v.address, types.float32, types.uint8, *parameters)
    def unpack(builder: ir.IRBuilder, at: ir.Value, scale: ir.Value, zero: ir.Value, *arguments: ir.Value) -> Any:
        scales, zeros = (Lanes(builder, builder.bitcast(x, ir.VectorType(x.type, 1))) for x in (scale, zero))
        rest = ((Memory if argument.type == v.I64 else Lanes)(builder, argument) for argument in arguments)
        lanes = emit(layout.block(Memory(builder, at), scales, zeros, exact), *rest)
        return lanes and lanes.value

    return unpack


def _write_block(block: Block, out: Memory) -> None:
    for run in range(len(block.runs)):
        out.after(4 * RUN * run).write(block.values(run))


@cache
def _compiled(layout: Layout) -> tuple[Callable[[], int], Callable[[], int]]:
    floats, integers = partial(_on_block, layout), partial(_on_block, layout, exact=False)
    constants = {
        "_VALUES": layout.values,
        "_BYTES": layout.bytes,
        "_scale_and_zero": inline(specialized(layout.scale_and_zero, layout.name, {})),
        "_write_values": floats(_write_block, types.void, v.address),
        "_lay_out_floats": floats(dots.lay_out_floats, types.void, *[v.address] * 3),
        "_lay_out_integers": integers(dots.lay_out_integers, types.void, *[v.address] * 4),
        "_add_floats": floats(dots.add_floats, v.floats, *[v.address] * 2, v.floats),
        "_add_integers": integers(dots.add_integers, v.floats, *[v.address] * 3, v.floats),
        "_add_variances": integers(dots.add_variances, v.floats, v.address, v.floats),
        "_squared_error": integers(dots.squared_error, v.floats, v.floats),
    }
    decode, dot = (specialized(kernel, f"{layout.name}x{layout.parts}", constants) for kernel in (_decode, _dot))
    return tile_decoder(decode), row_dots(dot)


# Each layout's copy of the two kernels below has its own values for these.
_VALUES = _BYTES = 0
_scale_and_zero = _write_values = _lay_out_floats = _lay_out_integers = cast(Any, None)
_add_floats = _add_integers = _add_variances = _squared_error = cast(Any, None)


def _decode(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    numbers = parameters_at(parameters)
    for index in range(rows):
        first, target = expert + (row + index) * numbers[1], out + index * stride - 4 * column
        for block in range(column // _VALUES, (column + columns) // _VALUES):
            for line in range(0, _BYTES + 32, 64):
                v.prefetch(first + 8 * numbers[1] + block * _BYTES + line)
            scale, zero = _scale_and_zero(numbers, expert, row + index, block)
            _write_values(first + block * _BYTES, scale, zero, target + 4 * _VALUES * block)


def _dot(
    parameters: int, expert: int, row: int, rows: int, x: int, exact: int, work: int, out: int, stride: int
) -> None:
    """Blocks add to two vectors in turn, which hides the latency of each addition and gives two partial sums."""
    numbers, rounds, floats_ready = parameters_at(parameters), _ROUNDS and not exact, False
    width, blocks = numbers[0], numbers[0] // _VALUES
    floats, integers, totals, units = work, work + 4 * width, work + 6 * width, work + 8 * width
    if rounds:
        for block in range(blocks):
            k, unit = _VALUES * block, units + _VALUES // 8 * block
            _lay_out_integers(expert, 0, 0, x + 4 * k, integers + 2 * k, unit, totals + 2 * k)
    for index in range(rows):
        first = expert + (row + index) * numbers[1]
        if rounds:
            # The variances' start stands for squares too small for fp32.
            sums, others, variances = v.splat(0), v.splat(0), v.splat(1e-36)
            for block in range(blocks):
                at, k, unit = _fetch(first + block * _BYTES, _BYTES), _VALUES * block, units + _VALUES // 8 * block
                scale, zero = _scale_and_zero(numbers, expert, row + index, block)
                variances = _add_variances(at, scale, zero, unit, variances)
                sums, others = others, _add_integers(at, scale, zero, integers + 2 * k, unit, totals + 2 * k, sums)
            one, other = v.total(sums), v.total(others)
            # The total is often small by chance. Both of its parts hardly ever are.
            allowed = (abs(one) + abs(other)) * np.float32(1 / _TRUSTED)
            if v.total(_squared_error(expert, 0, 0, variances)) < allowed * allowed:
                v.set_float(out + index * stride, one + other)
                continue
        for k in range(0, 0 if floats_ready else width, _VALUES):
            _lay_out_floats(expert, 0, 0, x + 4 * k, floats + 4 * k, totals + 2 * k)
        sums, others, floats_ready = v.splat(0), v.splat(0), True
        for block in range(blocks):
            at, k = _fetch(first + block * _BYTES, _BYTES), _VALUES * block
            scale, zero = _scale_and_zero(numbers, expert, row + index, block)
            sums, others = others, _add_floats(at, scale, zero, floats + 4 * k, totals + 2 * k, sums)
        v.set_float(out + index * stride, v.total(sums + others))


@inline
def _fetch(block: int, size: int) -> int:
    """Prefetch what lies ahead of a block, and give its address."""
    for line in range(0, size, 64):
        v.prefetch(block + AHEAD + line)
    return block
