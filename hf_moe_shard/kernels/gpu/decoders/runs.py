"""A tile as `[ROWS, runs, 16]`, for formats in which a run of 16 values has one scale and lies in 16 adjacent bytes.

Addresses and scales are worked out once a run, and bit fields once a word.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

RUN = tl.constexpr(16)
_TWO_TO_23, _TWO_TO_23_BITS = tl.constexpr(float(1 << 23)), tl.constexpr(0x4B000000)


@triton.jit
def locate(
    n: tensor, k: tensor, N: tensor, K: tensor, ROWS: constexpr, COLUMNS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Each run's row, its index in that row, and whether it is in the matrix. `n` may be any row, even below zero."""
    rows = n.to(tl.int32) + tl.arange(0, ROWS)[:, None, None]
    runs = k.to(tl.int32) // RUN + tl.arange(0, COLUMNS // RUN)[None, :, None]
    return rows, runs, (rows >= 0) & (rows < N) & (runs < K // RUN)


@triton.jit
def read(at: tensor, inside: tensor, TYPE: constexpr) -> tensor:
    """The number at each byte address, which must be aligned for it, widened to 32 bits."""
    return tl.load(at.to(tl.pointer_type(TYPE)), inside, 0.0).to(tl.float32 if TYPE.is_floating() else tl.int32)


@triton.jit
def read_words(at: tensor, inside: tensor, SIZE: constexpr) -> tensor:
    """A run's bytes, SIZE to each int32. A card faults unless SIZE divides the address."""
    TYPE: constexpr = tl.int32 if SIZE == 4 else tl.uint16 if SIZE == 2 else tl.uint8
    at = at.to(tl.pointer_type(TYPE))
    if SIZE == 4:
        words = tl.load(at + tl.arange(0, RUN // SIZE)[None, None, :], inside, 0)
    else:
        # Seeing that these are adjacent, the compiler would deal them among threads, which then trade the run's scale.
        steps = tl.max_contiguous(tl.arange(0, RUN // SIZE), 1)[:, None, None]
        words = tl.permute(tl.load(tl.permute(at, 2, 0, 1) + steps, tl.permute(inside, 2, 0, 1), 0), 1, 2, 0)
    return words.to(tl.int32)


@triton.jit
def read_nibbles(at: tensor, half: tensor, inside: tensor, SIZE: constexpr) -> tensor:
    """Words with each byte's low nibble where `half` is even, and its high one where it is odd."""
    return read_words(at, inside, SIZE) >> (half & 1) * 4 & 0x0F0F0F0F


@triton.jit
def spread(words: tensor) -> tensor:
    """From words to a byte for each value. Joins keep a word's bytes in the thread that read it."""
    if words.shape[2] == RUN // 4:
        words = tl.join(words, words >> 16)
    if words.shape[2] < RUN:
        words = tl.join(words, words >> 8)
    return tl.reshape(words & 255, (words.shape[0], words.shape[1], RUN))


@triton.jit
def centred(codes: tensor, zero: tensor) -> tensor:
    """`codes - zero` in fp32. Writing the bits into a mantissa avoids a conversion, which is slow on sm_80."""
    return (codes | _TWO_TO_23_BITS).to(tl.float32, bitcast=True) - (zero + _TWO_TO_23)
