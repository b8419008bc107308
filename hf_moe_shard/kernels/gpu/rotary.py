"""The rotary embedding of queries and keys, with each head's RMS norm before it, in one launch."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..reference import check_shape
from .launch import contiguous, launcher, power_of_two


def rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, gains: tuple, epsilon: float, grads: tuple = (None, None)
) -> tuple[Tensor, Tensor]:
    (tokens, queries), keys, (period, width) = query.shape, key.shape[1], cos.shape
    if width % 2 or queries % width or keys % width or tokens % period:
        raise ValueError(f"Angles of shape {(period, width)} cannot rotate heads of shape {(tokens, queries)}")
    check_shape("sin", sin, period, width)
    for x, gain, grad, size in zip((query, key), gains, grads, (queries, keys), strict=True):
        check_shape("key", x, tokens, size)
        check_shape("gain", gain, width)
        check_shape("grad", grad, tokens, size)
    outs = query.new_empty(query.shape), key.new_empty(key.shape)
    launch = launcher(_rotate, float(epsilon), queries // width, keys // width, width // 2, power_of_two(width // 2))
    launch(tokens, (*outs, *map(contiguous, (query, key, cos, sin, *gains, *grads))), period)
    return outs


@triton.jit(do_not_specialize=["period"])
def _rotate(
    tensors: tl.tuple, period: tensor, epsilon: tensor, Q: constexpr, K: constexpr, HALF: constexpr, BLOCK: constexpr
) -> None:
    """A program takes one token's Q query heads and K key heads."""
    query_out, key_out, query, key, cos, sin, query_gain, key_gain, query_grad, key_grad = tensors
    columns = tl.arange(0, BLOCK)[None, :]
    at = (tl.program_id(0) % period).to(tl.int64) * 2 * HALF + columns
    angles = _halves(cos + at, columns < HALF, HALF), _halves(sin + at, columns < HALF, HALF)
    _rotate_heads(query_out, query, query_gain, query_grad, (angles, columns, epsilon), Q, HALF)
    _rotate_heads(key_out, key, key_gain, key_grad, (angles, columns, epsilon), K, HALF)


@triton.jit
def _rotate_heads(
    out: tensor, x: tensor, gain: tensor, grad: tensor, shared: tl.tuple, HEADS: constexpr, HALF: constexpr
) -> None:
    angles, columns, epsilon = shared
    cos, sin = angles
    for first in range(0, HEADS, 16):
        heads = first + tl.arange(0, 16)[:, None]
        at = (tl.program_id(0).to(tl.int64) * HEADS + heads) * 2 * HALF + columns
        inside = (heads < HEADS) & (columns < HALF)
        a, b = _halves(x + at, inside, HALF)
        if gain is not None:
            gains = _halves(gain + columns, columns < HALF, HALF)
            inverse = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + epsilon)[:, None]
            unit_a, unit_b = a * inverse, b * inverse
            a, b = unit_a * gains[0], unit_b * gains[1]
        if grad is None:
            a, b = a * cos[0] - b * sin[0], b * cos[1] + a * sin[1]
        else:
            a, b = _halves(grad + at, inside, HALF)
            a, b = a * cos[0] + b * sin[1], b * cos[1] - a * sin[0]
            if gain is not None:
                a, b = a * gains[0], b * gains[1]
                mean = (tl.sum(a * unit_a + b * unit_b, 1) / (2 * HALF))[:, None]
                a, b = (a - unit_a * mean) * inverse, (b - unit_b * mean) * inverse
        tl.store(out + at, a, inside)
        tl.store(out + at + HALF, b, inside)


@triton.jit
def _halves(address: tensor, inside: tensor, HALF: constexpr) -> tuple[tensor, tensor]:
    return tl.load(address, inside, 0.0).to(tl.float32), tl.load(address + HALF, inside, 0.0).to(tl.float32)
