"""NF4, with or without double quantization."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ....formats import NF4, Shape
from ....formats.nf4 import BLOCKS_PER_GROUP, LEVELS, SCALE_LEVELS
from .interface import Decoder, look_up

_GROUP = tl.constexpr(BLOCKS_PER_GROUP)
_SCALE_TABLE = tl.constexpr(len(LEVELS))


def decoder(format: NF4, shape: Shape, device: torch.device) -> Decoder:
    at = format.sections(shape)
    layout = shape.inputs // 2, at.scales, at.groups, at.offset
    return Decoder(tile, layout, (format.block_size, format.double_quant), _tables(device))


@cache
def _tables(device: torch.device) -> Tensor:
    return torch.cat([LEVELS, SCALE_LEVELS]).to(device)


@triton.jit
def tile(matrix: tl.tuple, n: tensor, k: tensor, SETTINGS: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    data, tables, layout, N, K = matrix
    BLOCK: constexpr = SETTINGS[0]
    RUN: constexpr = BLOCK if BLOCK < COLUMNS else COLUMNS  # values that share a scale
    row_bytes, scales_at, groups_at, offset_at = layout
    rows, pairs = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS // 2)[None, :]
    rows_inside = rows < (N - n).to(tl.int32)

    start = tl.multiple_of(k // 2, COLUMNS // 2)
    inside = rows_inside & (pairs < (row_bytes - start).to(tl.int32))
    codes = tl.load(data + n * row_bytes + start + (rows * row_bytes + pairs), inside, 0).to(tl.int32)
    levels = tl.interleave(look_up(tables, codes >> 4), look_up(tables, codes & 15))

    runs = k + tl.arange(0, COLUMNS // RUN)[None, :] * RUN
    block, inside = (n + rows) * (K // BLOCK) + runs // BLOCK, rows_inside & (runs < K)
    if SETTINGS[1]:
        scales = look_up(tables + _SCALE_TABLE, tl.load(data + scales_at + block, inside, 0).to(tl.int32))
        groups = tl.load(_floats(data + groups_at) + block // _GROUP, inside, 0.0)
        scales = tl.where(inside, scales * groups + tl.load(_floats(data + offset_at)), 0.0)
    else:
        scales = tl.load(_floats(data + scales_at) + block, inside, 0.0)
    return tl.reshape(tl.reshape(levels, (ROWS, COLUMNS // RUN, RUN)) * scales[:, :, None], (ROWS, COLUMNS))


@triton.jit
def _floats(address: tensor) -> tensor:
    return address.to(tl.pointer_type(tl.float32))
