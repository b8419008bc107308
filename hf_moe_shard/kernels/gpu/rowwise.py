"""The ops that work a row at a time: routing, activation, combine, RMS norm and loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..reference import LogitTransform, Routing, check_shape
from .launch import blocks, contiguous, launcher, power_of_two
from .tiles import row_tile

_SORT_BLOCK, _LOSS_BLOCK = 2048, 8192


def route(choices: Tensor, experts: int) -> Routing:
    routing, launch = Routing.empty(choices, experts), launcher(_sort, choices.shape[1], _SORT_BLOCK, num_warps=8)
    launch(experts + 1, (choices.contiguous(), *routing), choices.numel(), experts)
    return routing


def combine(values: Tensor, rows: Tensor) -> Tensor:
    (count, width), (tokens, per_token) = values.shape, rows.shape
    out, tile = values.new_empty((tokens, width)), row_tile(width)
    programs = blocks(tokens, tile[0]) * blocks(width, tile[1])
    launcher(_combine, width, per_token, *tile)(programs, (out, values.contiguous(), rows.contiguous()), count, tokens)
    return out


@triton.jit(do_not_specialize=["count", "experts"])
def _sort(tensors: tl.tuple, count: tensor, experts: tensor, PER_TOKEN: constexpr, BLOCK: constexpr) -> None:
    """A program per expert reads every choice, twice. That needs one launch and no atomics, and the sort is stable."""
    choices, offsets, slots, tokens, rows = tensors
    expert, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        earlier += (_groups(choices, start + tl.arange(0, BLOCK), count, experts) < expert).to(tl.int32)
    row = tl.sum(earlier, 0)
    tl.store(offsets + expert, row)
    for start in range(0, count, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        mine = (_groups(choices, slot, count, experts) == expert) & (slot < count)
        places = row + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(slots + places, slot, mine)
        tl.store(tokens + places, slot // PER_TOKEN, mine)
        tl.store(rows + slot, places, mine)
        row += tl.sum(mine.to(tl.int32), 0)


@triton.jit
def _groups(choices: tensor, slot: tensor, count: tensor, experts: tensor) -> tensor:
    choice = tl.load(choices + slot, slot < count, -1)
    return tl.where((choice < 0) | (choice >= experts), experts, choice).to(tl.int32)


@triton.jit(do_not_specialize=["row_count", "token_count"])
def _combine(
    tensors: tl.tuple,
    row_count: tensor,
    token_count: tensor,
    width: tensor,
    PER_TOKEN: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    out, values, rows = tensors
    across = tl.cdiv(width, COLUMNS)
    tokens = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(PER_TOKEN):
        row = tl.load(rows + tokens * PER_TOKEN + choice, tokens < token_count, row_count).to(tl.int64)
        total += tl.load(values + row * width + columns, (row < row_count) & (columns < width), 0.0).to(tl.float32)
    tl.store(out + tokens * width + columns, total, (tokens < token_count) & (columns < width))


def swiglu(gate_up: Tensor, row_weights: Tensor) -> Tensor:
    out = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
    _run_swiglu(out, None, gate_up, row_weights, None)
    return out


def swiglu_backward(grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
    grads = gate_up.new_empty(gate_up.shape), gate_up.new_empty(gate_up.shape[0], dtype=torch.float32)
    _run_swiglu(*grads, gate_up, row_weights, grad)
    return grads


def _run_swiglu(
    out: Tensor, grad_weights: Tensor | None, gate_up: Tensor, weights: Tensor, grad: Tensor | None
) -> None:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    check_shape("row_weights", weights, rows)
    check_shape("grad", grad, rows, width)
    tile, inputs = row_tile(width, 256), map(contiguous, (gate_up, weights, grad))
    launcher(_swiglu, width, *tile)(blocks(rows, tile[0]), (out, *inputs, grad_weights), rows)


@triton.jit(do_not_specialize=["row_count"])
def _swiglu(tensors: tl.tuple, row_count: tensor, width: tensor, ROWS: constexpr, COLUMNS: constexpr) -> None:
    out, gate_up, weights, grad, grad_weights = tensors
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weight = tl.load(weights + rows, rows < row_count, 0.0).to(tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < row_count) & (columns < width)
        narrow, wide = rows * width + columns, rows * 2 * width + columns
        gate = tl.load(gate_up + wide, inside, 0.0).to(tl.float32)
        up = tl.load(gate_up + wide + width, inside, 0.0).to(tl.float32)
        decay = tl.exp(-tl.abs(gate))
        sigmoid = tl.where(gate < 0, decay, 1.0) / (1 + decay)
        silu = gate * sigmoid
        if grad is None:
            tl.store(out + narrow, silu * up * weight, inside)
        else:
            slope = tl.load(grad + narrow, inside, 0.0).to(tl.float32)
            tl.store(out + wide, slope * weight * up * (sigmoid + silu * (1 - sigmoid)), inside)
            tl.store(out + wide + width, slope * weight * silu, inside)
            total += slope * silu * up
    if grad is not None:
        tl.store(grad_weights + rows, tl.sum(total, 1)[:, None], rows < row_count)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, grad: Tensor | None = None) -> Tensor:
    rows, width = x.shape
    if weight.numel() != width:
        raise ValueError(f"A norm over {width} values cannot take a weight of shape {tuple(weight.shape)}")
    check_shape("grad", grad, rows, width)
    out, tile = x.new_empty(x.shape), row_tile(width, power_of_two(width))
    inputs, warps = map(contiguous, (x, weight, grad)), min(max(tile[1] // 512, 4), 16)
    launcher(_rms_norm, width, float(epsilon), *tile, num_warps=warps)(blocks(rows, tile[0]), (out, *inputs), rows)
    return out


@triton.jit(do_not_specialize=["row_count"])
def _rms_norm(
    tensors: tl.tuple, row_count: tensor, width: tensor, epsilon: tensor, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    out, x, weight, grad = tensors
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * width + columns, (rows < row_count) & (columns < width)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1) / width + epsilon)[:, None]
    unit = values * inverse
    if grad is None:
        result = unit * gains
    else:
        weighted = tl.load(grad + at, inside, 0.0).to(tl.float32) * gains
        result = (weighted - unit * (tl.sum(weighted * unit, 1) / width)[:, None]) * inverse
    tl.store(out + at, result, inside)


def cross_entropy_(logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float) -> Tensor:
    """Leaves the gradient where the logits were."""
    rows, width = logits.shape
    if labels.shape != (rows,):
        raise ValueError(f"{rows} rows of logits cannot take labels of shape {tuple(labels.shape)}")
    losses = logits.new_empty(rows, dtype=torch.float32)
    others = width, logits.stride(), *map(float, (*transform, smoothing))
    constants = bool(transform.soft_cap), bool(smoothing), min(power_of_two(width), _LOSS_BLOCK)
    launch = launcher(_cross_entropy, others, *constants, num_warps=16)
    # A chunk's labels start at any address, so they go with the counts.
    launch(rows, (logits, losses), labels.to(logits.device, torch.int64).contiguous())
    return losses


@triton.jit(do_not_specialize=["labels"])
def _cross_entropy(
    tensors: tl.tuple, labels: tensor, others: tl.tuple, CAPPED: constexpr, SMOOTHED: constexpr, BLOCK: constexpr
) -> None:
    logits, losses = tensors
    width, strides, scale, cap, smoothing = others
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
def _transformed(logits: tensor, inside: tensor, scale: tensor, cap: tensor, CAPPED: constexpr) -> tensor:
    values = tl.load(logits, inside, 0.0).to(tl.float32) * scale
    if CAPPED:
        decay = tl.exp(-2 * tl.abs(values) / cap)
        values = tl.where(values < 0, -cap, cap) * (1 - decay) / (1 + decay)
    return values
