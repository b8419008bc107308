"""The RMS norm and its input's gradient."""

import triton
import triton.language as tl
from torch import Tensor

from ..reference import check_shape
from .launch import blocks, contiguous, launch, power_of_two
from .tiles import row_tile


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, grad: Tensor | None = None) -> Tensor:
    rows, width = x.shape
    if weight.numel() != width:
        raise ValueError(f"A norm over {width} values cannot take a weight of shape {tuple(weight.shape)}")
    check_shape("grad", grad, rows, width)
    out, tile = x.new_empty(x.shape), row_tile(width, power_of_two(width))
    inputs, warps = map(contiguous, (x, weight, grad)), min(max(tile[1] // 512, 4), 16)
    launch(_rms_norm, blocks(rows, tile[0]), out, *inputs, rows, width, float(epsilon), *tile, num_warps=warps)
    return out


@triton.jit(do_not_specialize=["row_count"])
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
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
