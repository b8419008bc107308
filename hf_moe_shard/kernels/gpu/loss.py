"""Cross-entropy that leaves its gradient where the logits were."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import LogitTransform
from .launch import launch, power_of_two

_BLOCK = 8192


def cross_entropy_(logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float) -> Tensor:
    rows, width = logits.shape
    if labels.shape != (rows,):
        raise ValueError(f"{rows} rows of logits cannot take labels of shape {tuple(labels.shape)}")
    losses = logits.new_empty(rows, dtype=torch.float32)
    operands = logits, labels.contiguous(), losses, width, logits.stride(), *map(float, (*transform, smoothing))
    constants = bool(transform.soft_cap), bool(smoothing), min(power_of_two(width), _BLOCK)
    launch(_cross_entropy, rows, *operands, *constants, num_warps=16)
    return losses


# A chunk's labels start at any address.
@triton.jit(do_not_specialize=["labels"])
def _cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    width: tl.tensor,
    strides: tl.tuple,
    scale: tl.tensor,
    cap: tl.tensor,
    smoothing: tl.tensor,
    CAPPED: tl.constexpr,
    SMOOTHED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * strides[0]
    label = tl.load(labels + row)
    needed = tl.where(label >= 0, width, 0)

    # The lowest float, not minus infinity, which a block of masked logits would subtract from itself.
    peak, mass = tl.full((), -3.4e38, tl.float32), tl.zeros((), tl.float32)
    expected = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, needed, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _transformed(logits + columns * strides[1], columns < width, scale, cap, CAPPED)
        expected += tl.where(columns == label, values * (1 - smoothing), 0.0)
        if SMOOTHED:
            expected += values * (smoothing / width)
        values = tl.where(columns < width, values, -float("inf"))
        higher = tl.maximum(peak, tl.max(values, 0))
        peak, mass = higher, mass * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher), 0)
    mass = tl.where(label >= 0, mass, 1.0)
    tl.store(losses + row, tl.where(label >= 0, peak - tl.sum(expected, 0) + tl.log(mass), 0.0))

    peak = tl.where(label >= 0, peak, 0.0)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _transformed(logits + columns * strides[1], columns < needed, scale, cap, CAPPED)
        targets = tl.where(columns == label, 1 - smoothing, 0.0) + smoothing / width
        slopes = (tl.exp(values - peak) / mass - targets) * scale
        if CAPPED:
            slopes *= 1 - (values / cap) * (values / cap)
        tl.store(logits + columns * strides[1], tl.where(label >= 0, slopes, 0.0), columns < width)


@triton.jit
def _transformed(
    logits: tl.tensor, inside: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr
) -> tl.tensor:
    values = tl.load(logits, inside, 0.0).to(tl.float32) * scale
    if CAPPED:
        decay = tl.exp(-2 * tl.abs(values) / cap)
        values = tl.where(values < 0, -cap, cap) * (1 - decay) / (1 + decay)
    return values
