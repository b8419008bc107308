import torch

from ....formats import NF4, Shape
from ....formats.nf4 import BLOCKS_PER_GROUP, LEVELS, SCALE_LEVELS
from .. import vectors as v
from ..target import AVX2, AVX512, LANES
from .block_kernels import Layout, block_decoder
from .blocks import RUN, Block, Lanes, Memory, joined
from .interface import Decoder

_UNIT = 2**14
"""As int16, the levels are multiples of this fraction, which keeps four products within an int32."""
_WHOLE_LEVELS = (LEVELS * _UNIT).round().short()


def _levels(packed: Lanes) -> Lanes:
    if AVX512:
        codes = packed.viewed(v.I32).stretched(RUN) >> [4 * (lane % 8 ^ 1) for lane in range(RUN)]
        permute = packed.builder, "llvm.x86.avx512.permvar.sf.512", v.FLOATS, v.FLOATS(LEVELS.tolist())
        return joined([Lanes(packed.builder, v.call(*permute, half.value)) for half in codes.split(LANES)])
    if not AVX2:
        return _codes(packed).looked_up(LEVELS.tolist(), v.F32)
    # AVX2 permutes floats slowly, so each level's four bytes are looked up apart. Zipping them undoes this order.
    a, b, c, d = _bytes_of(LEVELS, _codes(packed.viewed(v.I16)[[0, 2, 4, 6, 1, 3, 5, 7]]))
    pairs = zip(_zipped(a, b), _zipped(c, d), strict=True)
    return joined([part for low, high in pairs for part in _zipped(low.viewed(v.I16), high.viewed(v.I16))]).viewed(
        v.F32
    )


def _whole_levels(packed: Lanes) -> Lanes:
    # In this order, zipping gives the even columns and then the odd ones, as the dot product wants them.
    codes = (packed.viewed(v.I64)[[0, 0, 1, 1]] >> [4, 0, 4, 0]).viewed(v.I8) & 15
    levels = joined(_zipped(*_bytes_of(_WHOLE_LEVELS, codes))).viewed(v.I16)
    return levels[[column // 2 + column % 2 * RUN // 2 for column in range(RUN)]]


def _codes(packed: Lanes) -> Lanes:
    pairs = packed.viewed(v.I8).widened(v.I16)
    return (pairs >> 4 | (pairs & 15) << 8).viewed(v.I8)


def _bytes_of(levels: torch.Tensor, codes: Lanes) -> list[Lanes]:
    return [codes.looked_up(plane) for plane in levels.view(torch.uint8).view(16, -1).T.tolist()]


def _zipped(a: Lanes, b: Lanes) -> list[Lanes]:
    """x86's unpack instructions, low and high: they interleave within each half of a vector."""
    count, quarter = len(a), len(a) // 4
    picks = [half + at + side for half in (0, count // 2) for at in range(quarter) for side in (0, count)]
    return [a.then(b)[[pick + start for pick in picks]] for start in (0, quarter)]


def _scale(parameters: tuple, expert: int, row: int, block: int) -> tuple[float, int]:
    _, _, per_row, shift, levels, scales, groups, offset = parameters
    index = row * per_row + (block >> shift)
    if not levels:
        return v.float_at(expert + scales + 4 * index), 0
    group = v.float_at(expert + groups + 4 * (index // BLOCKS_PER_GROUP))
    return v.float_at(levels + 4 * v.byte_at(expert + scales + index)) * group + v.float_at(expert + offset), 0


def _floats(block: Memory, scale: Lanes, zero: Lanes) -> Block:
    return Block([_levels(block.read(0, 16))], 1, scale)


def _integers(block: Memory, scale: Lanes, zero: Lanes) -> Block:
    return Block([_whole_levels(block.read(0, 16))], _UNIT, scale * (1 / _UNIT))


def decoder(format: NF4, shape: Shape, dtype: torch.dtype) -> Decoder:
    at, levels = format.sections(shape), SCALE_LEVELS.data_ptr() if format.double_quant else 0
    # A long block is read as several, which share its scale.
    layout = Layout("nf4", _floats, RUN, 16, _scale, describe_integers=_integers).widened(format.block_size)
    width = shape.inputs
    blocks = width // format.block_size, (format.block_size // layout.values).bit_length() - 1
    return block_decoder(layout, width, width // 2, *blocks, levels, at.scales, at.groups, at.offset)
