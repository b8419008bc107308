"""ggml's block types."""

import torch

from ....formats import GGUF, Float, Shape
from ....formats.gguf import FLOAT_TYPES
from .. import vectors as v
from . import floats
from .block_kernels import Layout, block_decoder
from .blocks import Block, Description, Lanes, Memory, nibble_halves
from .interface import Decoder

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _q4_0(block: Memory, *_: Lanes) -> Block:
    return Block([nibble_halves(block.read(2, 16))], 15, block.halves(0), zero=8)


def _q4_1(block: Memory, *_: Lanes) -> Block:
    return Block([nibble_halves(block.read(4, 16))], 15, block.halves(0), block.halves(2) * -1.0)


def _five_bits(block: Memory, start: int) -> Lanes:
    """Four bytes hold each value's highest bit, and its nibble follows."""
    low, high = nibble_halves(block.read(start + 4, 16)), block.read(start, 4).stretched(32)
    return (high & [1 << lane % 8 for lane in range(32)]).below(1, low, low | 16)


def _q5_0(block: Memory, *_: Lanes) -> Block:
    return Block([_five_bits(block, 2)], 31, block.halves(0), zero=16)


def _q5_1(block: Memory, *_: Lanes) -> Block:
    return Block([_five_bits(block, 4)], 31, block.halves(0), block.halves(2) * -1.0)


def _q8_0(block: Memory, *_: Lanes) -> Block:
    return Block([block.read(2, 32)], 128, block.halves(0))


def _iq4_nl(block: Memory, *_: Lanes) -> Block:
    return Block([nibble_halves(block.read(2, 16)).looked_up(_NONLINEAR)], 127, block.halves(0))


def _mxfp4(block: Memory, *_: Lanes) -> Block:
    exponent = block.read(0, 1).widened()
    halved = exponent.below(2, (exponent + 1) << 21, (exponent - 1) << 23).viewed(v.F32)
    return Block([nibble_halves(block.read(1, 16)).looked_up(_DOUBLED_FP4)], 12, halved)


def _iq4_xs(block: Memory, *_: Lanes) -> Block:
    low = block.read(4, 1, v.I32).stretched(8) >> list(range(0, 32, 4)) & 15
    high = block.read(2, 1, v.I16).widened().stretched(8) >> list(range(0, 16, 2)) & 3
    runs = [nibble_halves(block.read(8 + 16 * run, 16)).looked_up(_NONLINEAR) for run in range(8)]
    return Block(runs, 127, block.halves(0) * ((low | high << 4) - 32).floats())


def _two_bits(block: Memory, start: int, run: int) -> Lanes:
    return block.read(start + 32 * (run // 4), 32) >> 2 * (run % 4) & 3


def _q2_k(block: Memory, *_: Lanes) -> Block:
    packed, units = block.read(0, 16), block.halves(80, 2)
    runs = [_two_bits(block, 16, run) for run in range(8)]
    return Block(runs, 3, units[:1] * (packed & 15).floats(), units[1:] * (packed >> 4).floats())


def _q3_k(block: Memory, *_: Lanes) -> Block:
    low = block.read(96, 8).widened()[[*range(8)] * 2] >> ([0] * 8 + [4] * 8) & 15
    high = block.read(104, 4).widened()[[*range(4)] * 4] >> [lane // 4 * 2 for lane in range(16)] & 3
    runs = [_two_bits(block, 32, run) | (block.read(0, 32) >> run & 1) << 2 for run in range(8)]
    return Block(runs, 7, block.halves(108) * ((low | high << 4) - 32).floats(), zero=4)


def _with_six_bit_scales(block: Memory, runs: list[Lanes], largest: int) -> Block:
    """Twelve bytes hold eight scales and eight minimums. The last four of each are split over two places."""
    words, units = block.read(4, 4, v.I32), block.halves(0, 2)
    low = words[[0, 2, 1, 2]] >> [0, 0, 0, 4] & [0x3F3F3F3F, 0x0F0F0F0F] * 2
    both = (low | words[[0, 0, 1, 1]] >> 2 & [0, 0x30303030] * 2).viewed(v.I8)
    return Block(runs, largest, units[:1] * both[:8].floats(), units[1:] * both[8:].floats())


def _nibbles(block: Memory, start: int, run: int) -> Lanes:
    return block.read(start + 32 * (run // 2), 32) >> 4 * (run % 2) & 15


def _q4_k(block: Memory, *_: Lanes) -> Block:
    return _with_six_bit_scales(block, [_nibbles(block, 16, run) for run in range(8)], 15)


def _q5_k(block: Memory, *_: Lanes) -> Block:
    runs = [_nibbles(block, 48, run) | (block.read(16, 32) >> run & 1) << 4 for run in range(8)]
    return _with_six_bit_scales(block, runs, 31)


def _q6_k(block: Memory, *_: Lanes) -> Block:
    low = [block.read(64 * (run // 4) + 32 * (run % 2), 32) >> 4 * (run // 2 % 2) & 15 for run in range(8)]
    runs = [low[run] | _two_bits(block, 128, run) << 4 for run in range(8)]
    scales = block.halves(208) * block.read(192, 16).floats(signed=True)
    return Block(runs, 63, scales, zero=32)


_DESCRIPTIONS: dict[str, Description] = {
    describe.__name__[1:].upper(): describe
    for describe in (_q4_0, _q4_1, _q5_0, _q5_1, _q8_0, _iq4_nl, _mxfp4, _iq4_xs, _q2_k, _q3_k, _q4_k, _q5_k, _q6_k)
}


def decoder(format: GGUF, shape: Shape, dtype: torch.dtype) -> Decoder | None:
    if format.type in FLOAT_TYPES:
        return floats.decoder(Float(), shape, FLOAT_TYPES[format.type])
    if format.type not in _DESCRIPTIONS:
        return None
    values, size = format.block
    layout = Layout(format.type, _DESCRIPTIONS[format.type], values, size).widened(shape.inputs)
    return block_decoder(layout, shape.inputs, shape.inputs // values * size)
