import numpy as np
import torch

from ....formats import NF4, Shape
from ....formats.nf4 import BLOCKS_PER_GROUP, LEVELS, SCALE_LEVELS
from .. import vectors as v
from ..target import AVX512, LANES, inline
from . import blocks
from .blocks import RUN, Block, Lanes, Memory, block_dot
from .interface import AHEAD, Decoder, row_dots, tile_decoder


def _run(block: Memory, scale: Lanes, zero: Lanes) -> Block:
    if AVX512:
        codes = block.read(0, 4, v.I32).stretched(RUN) >> [4 * (lane % 8 ^ 1) for lane in range(RUN)]
        table = v.FLOATS(LEVELS.tolist())
        low, high = (v.permuted(block.builder, table, half.value) for half in codes.split(LANES))
        return Block([Lanes(block.builder, low).then(Lanes(block.builder, high))], scale)
    # AVX2 permutes floats slowly, so each level's four bytes are looked up apart. Zipping them undoes this order.
    packed = block.read(0, 8, v.I16)[[0, 2, 4, 6, 1, 3, 5, 7]].viewed(v.I8).widened(v.I16)
    codes = (packed >> 4 | (packed & 15) << 8).viewed(v.I8)
    a, b, c, d = (codes.looked_up(plane) for plane in LEVELS.view(torch.uint8).view(16, 4).T.tolist())
    pairs = zip(_zipped(a, b), _zipped(c, d), strict=True)
    first, second = (Lanes.then(*_zipped(low.viewed(v.I16), high.viewed(v.I16))) for low, high in pairs)
    return Block([first.then(second).viewed(v.F32)], scale)


def _zipped(a: Lanes, b: Lanes) -> list[Lanes]:
    """x86's unpack instructions, low and high: they interleave within each half of a vector."""
    count, quarter = len(a), len(a) // 4
    picks = [half + at + side for half in (0, count // 2) for at in range(quarter) for side in (0, count)]
    return [a.then(b)[[pick + start for pick in picks]] for start in (0, quarter)]


_dot_run = block_dot(_run)


@inline
def _read(parameters: int, expert: int) -> tuple[int, int, tuple[int, int, int, float]]:
    """The width, the block size's logarithm, and what `_scale` needs."""
    levels, scales, groups = v.int64_at(parameters + 24), v.int64_at(parameters + 32), v.int64_at(parameters + 40)
    offset = v.float_at(expert + v.int64_at(parameters + 48)) if levels else np.float32(0)
    return v.int64_at(parameters), v.int64_at(parameters + 8), (levels, expert + scales, expert + groups, offset)  # type: ignore[return-value]


@inline
def _scale(where: tuple[int, int, int, float], block: int) -> float:
    levels, scales, groups, offset = where
    if not levels:
        return v.float_at(scales + 4 * block)
    return (
        v.float_at(levels + 4 * v.byte_at(scales + block)) * v.float_at(groups + 4 * (block // BLOCKS_PER_GROUP))
        + offset
    )


@tile_decoder
def _decode(
    parameters: int, expert: int, row: int, rows: int, column: int, columns: int, out: int, stride: int
) -> None:
    width, block_bits, scales = _read(parameters, expert)
    levels = v.load_table(v.int64_at(parameters + 16))
    for index in range(rows):
        first = (row + index) * width + column
        for ahead in range(0, columns, 128):
            v.prefetch(expert + (first + 8 * width + ahead >> 1))
        for done in range(0, columns, RUN):
            scale = _scale(scales, first + done >> block_bits)
            codes, target = expert + (first + done >> 1), out + index * stride + 4 * done
            for lane in range(0, RUN, LANES):
                v.store(target + 4 * lane, v.look_up(levels, v.load_nibbles(codes + lane // 2)) * scale)


@row_dots
def _dot(parameters: int, expert: int, row: int, rows: int, x: int, x_sums: int, out: int) -> None:
    width, block_bits, scales = _read(parameters, expert)
    for index in range(rows):
        first, sums = (row + index) * width, blocks.no_sums()
        for done in range(0, width, RUN):
            codes = expert + (first + done >> 1)
            v.prefetch(codes + AHEAD)
            sums = _dot_run(codes, _scale(scales, first + done >> block_bits), 0, x + 2 * done, x_sums, sums)
        v.set_float(out + 4 * index, blocks.total(sums))


def decoder(format: NF4, shape: Shape, dtype: torch.dtype) -> Decoder:
    at = format.sections(shape)
    tables = LEVELS.data_ptr(), SCALE_LEVELS.data_ptr() if format.double_quant else 0
    parameters = [shape.inputs, format.block_size.bit_length() - 1, *tables, at.scales, at.groups, at.offset]
    return Decoder(_decode(), np.array(parameters, np.int64), _dot())
