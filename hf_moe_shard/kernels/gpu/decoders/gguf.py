"""ggml's types.

Each type's function takes the address of each run's block and the run's index in it. A block is aligned only as its
size is, which sets the size of the words that it is read in.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ....formats import GGUF, Shape
from .interface import Decoder, look_up
from .runs import RUN, centred, locate, read, read_nibbles, read_words, spread

BLOCK_TYPES: tuple[str, ...] = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4")  # of 32 values
BLOCK_TYPES += ("IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")  # of 256
_FP4_TABLE = tl.constexpr(16)


def decoder(
    format: GGUF, shape: Shape, device: torch.device, offsets: tuple[int, ...] = (), odd_rows: int = 0
) -> Decoder | None:
    """`offsets` are any steps on the way to a matrix that are not whole blocks of it.

    With `odd_rows`, the even rows follow one another, and so do the odd ones, from that many bytes further on.
    """
    if format.type not in BLOCK_TYPES:
        return None
    values, size = format.block
    word = math.gcd(4, size, odd_rows, *offsets)
    if word == 1 and format.type != "MXFP4":  # the others have fp16 scales
        return None
    settings = tuple(map(tl.constexpr, (format.type, values, size, word, odd_rows > 0)))
    return Decoder(tile, (odd_rows,), settings, _tables(device))


@cache
def _tables(device: torch.device) -> Tensor:
    from gguf.quants import IQ4_NL, MXFP4

    return torch.tensor([*IQ4_NL.kvalues, *MXFP4.kvalues], dtype=torch.float32, device=device)


@triton.jit
def tile(matrix: tl.tuple, n: tensor, k: tensor, SETTINGS: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    data, tables, layout, N, K = matrix
    TYPE: constexpr = SETTINGS[0]
    RUNS: constexpr = SETTINGS[1] // RUN
    WORD: constexpr = SETTINGS[3]
    rows, runs, inside = locate(n, k, N, K, ROWS, COLUMNS)
    if SETTINGS[4]:
        data, rows = data + (rows & 1).to(tl.int64) * layout[0], rows >> 1
    blocks = rows.to(tl.int64) * (K // SETTINGS[1]) + runs // RUNS
    at, run = data + blocks * SETTINGS[2], runs & (RUNS - 1)
    if TYPE == "Q4_0":
        values = centred(spread(read_nibbles(at + 2, run, inside, WORD)), 8) * read(at, inside, tl.float16)
    elif TYPE == "Q4_1":
        values = _with_offset(at, inside, read_nibbles(at + 4, run, inside, WORD))
    elif TYPE == "Q5_0":
        values = centred(spread(_five_bits(at + 2, run, inside, WORD)), 16) * read(at, inside, tl.float16)
    elif TYPE == "Q5_1":
        values = _with_offset(at, inside, _five_bits(at + 4, run, inside, WORD))
    elif TYPE == "Q8_0":
        codes = spread(read_words(at + 2 + run * RUN, inside, WORD)) ^ 128
        values = centred(codes, 128) * read(at, inside, tl.float16)
    elif TYPE == "IQ4_NL":
        values = look_up(tables, spread(read_nibbles(at + 2, run, inside, WORD))) * read(at, inside, tl.float16)
    elif TYPE == "MXFP4":
        values = _mxfp4(at, run, inside, tables + _FP4_TABLE, WORD)
    elif TYPE == "IQ4_XS":
        values = _iq4_xs(at, run, inside, tables, WORD)
    elif TYPE == "Q2_K":
        values = _q2_k(at, run, inside, WORD)
    elif TYPE == "Q3_K":
        values = _q3_k(at, run, inside, WORD)
    elif TYPE == "Q4_K":
        values = _with_six_bit_scales(at, run, inside, _four_bits(at + 16, run, inside, WORD))
    elif TYPE == "Q5_K":
        words = _four_bits(at + 48, run, inside, WORD) | _one_bit(at + 16, run, inside, WORD) << 4
        values = _with_six_bit_scales(at, run, inside, words)
    else:
        tl.static_assert(TYPE == "Q6_K")
        values = _q6_k(at, run, inside, WORD)
    return tl.reshape(values, (ROWS, COLUMNS))


@triton.jit
def _with_offset(at: tensor, inside: tensor, words: tensor) -> tensor:
    return centred(spread(words), 0) * read(at, inside, tl.float16) + read(at + 2, inside, tl.float16)


@triton.jit
def _five_bits(at: tensor, run: tensor, inside: tensor, WORD: constexpr) -> tensor:
    """Four bytes hold each value's highest bit, and its nibble follows. The product deals four bits to four bytes."""
    bits = read(at + 2 * run, inside, tl.uint16) >> WORD * tl.arange(0, RUN // WORD)[None, None, :] & 15
    return read_nibbles(at + 4, run, inside, WORD) | (bits * 0x00204081 & 0x01010101) << 4


@triton.jit
def _mxfp4(at: tensor, run: tensor, inside: tensor, table: tensor, WORD: constexpr) -> tensor:
    # The table's values are doubled, so the scale is halved, which makes the lowest two subnormal.
    exponent = read(at, inside, tl.uint8)
    scales = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).to(tl.float32, bitcast=True)
    return look_up(table, spread(read_nibbles(at + 1, run, inside, WORD))) * scales


@triton.jit
def _iq4_xs(at: tensor, run: tensor, inside: tensor, table: tensor, WORD: constexpr) -> tensor:
    low = read(at + 4 + (run >> 2), inside, tl.uint8) >> (run & 2) * 2 & 15
    high = read(at + 2, inside, tl.uint16) >> (run & 14) & 3
    scales = read(at, inside, tl.float16) * ((low | high << 4) - 32)
    return look_up(table, spread(read_nibbles(at + 8 + (run >> 1) * RUN, run, inside, WORD))) * scales


@triton.jit
def _q2_k(at: tensor, run: tensor, inside: tensor, WORD: constexpr) -> tensor:
    packed = read(at + run, inside, tl.uint8)
    scales = read(at + 80, inside, tl.float16) * (packed & 15)
    minimums = read(at + 82, inside, tl.float16) * (packed >> 4)
    return centred(spread(_two_bits(at + 16, run, inside, WORD)), 0) * scales - minimums


@triton.jit
def _q3_k(at: tensor, run: tensor, inside: tensor, WORD: constexpr) -> tensor:
    low = read(at + 96 + (run & 7), inside, tl.uint8) >> (run >> 3) * 4 & 15
    high = read(at + 104 + (run & 3), inside, tl.uint8) >> (run >> 2) * 2 & 3
    words = _two_bits(at + 32, run, inside, WORD) | _one_bit(at, run, inside, WORD) << 2
    return centred(spread(words), 4) * (read(at + 108, inside, tl.float16) * ((low | high << 4) - 32))


@triton.jit
def _q6_k(at: tensor, run: tensor, inside: tensor, WORD: constexpr) -> tensor:
    low = read_nibbles(at + ((run >> 3) * 4 + (run & 3)) * RUN, run >> 2, inside, WORD)
    scales = read(at + 208, inside, tl.float16) * read(at + 192 + run, inside, tl.int8)
    return centred(spread(low | _two_bits(at + 128, run, inside, WORD) << 4), 32) * scales


@triton.jit
def _with_six_bit_scales(at: tensor, run: tensor, inside: tensor, words: tensor) -> tensor:
    """Twelve bytes hold eight scales and eight minimums. The last four of each are split over two places."""
    own, early = at + (run >> 1 & 3), run < 8
    first, second = read(own + 4, inside, tl.uint8), read(own + 8, inside, tl.uint8)
    third = read(own + 12, inside, tl.uint8)
    scales = read(at, inside, tl.float16) * tl.where(early, first & 63, third & 15 | first >> 2 & 48)
    minimums = read(at + 2, inside, tl.float16) * tl.where(early, second & 63, third >> 4 | second >> 2 & 48)
    return centred(spread(words), 0) * scales - minimums


# In these three, 32 bytes hold a field for 32 values, and their higher bits hold it for the values that follow.
@triton.jit
def _one_bit(at: tensor, run: tensor, inside: tensor, WORD: constexpr) -> tensor:
    return read_words(at + (run & 1) * RUN, inside, WORD) >> (run >> 1) & 0x01010101


@triton.jit
def _two_bits(at: tensor, run: tensor, inside: tensor, WORD: constexpr) -> tensor:
    return read_words(at + ((run >> 3) * 2 + (run & 1)) * RUN, inside, WORD) >> (run & 6) & 0x03030303


@triton.jit
def _four_bits(at: tensor, run: tensor, inside: tensor, WORD: constexpr) -> tensor:
    return read_nibbles(at + ((run >> 2) * 2 + (run & 1)) * RUN, run >> 1, inside, WORD)
