"""Decoding whole matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import Weight
from .decoders import weight_arguments
from .launch import blocks, launch

_ROWS, _COLUMNS = 16, 256


def decode(weight: Weight, dtype: torch.dtype) -> Tensor:
    experts, outputs, inputs = weight.shape
    out = weight.data.new_empty(weight.shape, dtype=dtype)
    programs = experts * blocks(outputs, _ROWS) * blocks(inputs, _COLUMNS)
    # Without fused multiply-adds, the values are the reference's to the bit.
    launch(_decode, programs, out, *weight_arguments(weight), _ROWS, _COLUMNS, enable_fp_fusion=False)
    return out


@triton.jit(do_not_specialize=["N"])  # an embedding's N is its number of tokens
def _decode(
    out: tl.tensor,
    data: tl.tensor,
    tables: tl.tensor,
    layout: tl.tuple,
    expert_size: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    TILE: tl.constexpr,
    SETTINGS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, down, across = tl.program_id(0), tl.cdiv(N, ROWS), tl.cdiv(K, COLUMNS)
    expert = (program // across // down).to(tl.int64)
    n, k = (program // across % down).to(tl.int64) * ROWS, (program % across).to(tl.int64) * COLUMNS
    values = TILE(data + expert * expert_size, tables, layout, n, k, N, K, SETTINGS, ROWS, COLUMNS)
    rows, columns = n + tl.arange(0, ROWS)[:, None], k + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + (expert * N + rows) * K + columns, values, (rows < N) & (columns < K))
