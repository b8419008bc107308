"""The gated activation, times each row's routing weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import check_shape
from .launch import blocks, contiguous, launch
from .tiles import row_tile


def swiglu(gate_up: Tensor, row_weights: Tensor) -> Tensor:
    out = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
    _launch(out, None, gate_up, row_weights, None)
    return out


def swiglu_backward(grad: Tensor, gate_up: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
    grads = gate_up.new_empty(gate_up.shape), gate_up.new_empty(gate_up.shape[0], dtype=torch.float32)
    _launch(*grads, gate_up, row_weights, grad)
    return grads


def _launch(out: Tensor, grad_weights: Tensor | None, gate_up: Tensor, weights: Tensor, grad: Tensor | None) -> None:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    check_shape("row_weights", weights, rows)
    check_shape("grad", grad, rows, width)
    tile, inputs = row_tile(width, 256), map(contiguous, (gate_up, weights, grad))
    launch(_swiglu, blocks(rows, tile[0]), out, grad_weights, *inputs, rows, width, *tile)


@triton.jit(do_not_specialize=["row_count"])
def _swiglu(
    out: tl.tensor,
    grad_weights: tl.tensor,
    gate_up: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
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
