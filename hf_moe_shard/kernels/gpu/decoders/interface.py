"""What a format gives the GPU kernels.

Its file has a function `decoder(format, shape, device) -> Decoder | None` and a Triton function

    tile(matrix, n, k, SETTINGS, ROWS, COLUMNS), where matrix is (data, tables, layout, N, K),

that returns rows `n` to `n + ROWS` and columns `k` to `k + COLUMNS` of one expert's `[N, K]` matrix, unrounded, with
zeros outside the matrix. `data` points at that expert, aligned as its size allows, up to 16 bytes. ROWS and COLUMNS
are powers of two, COLUMNS is at least 16, and `n` and `k` are int64 multiples of them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Decoder(NamedTuple):
    tile: Any
    layout: tuple[int, ...]
    """Strides and offsets. They are passed at run time, so that matrices of many shapes share one compiled kernel."""
    settings: tuple[Any, ...] = (0,)
    """Constants to compile in. Triton 3.6 needs strings, and what a nested tuple holds, wrapped in `tl.constexpr`."""
    tables: Tensor | None = None
    """On the weight's device, and cached, so that a launch copies nothing and a CUDA graph can keep its address."""


@triton.jit
def look_up(table: tensor, index: tensor) -> tensor:
    """`table[index]`, for a small fp32 table."""
    if _INTERPRETED:
        values = tl.load(table + index)
    else:
        # The compiler gives a `tl.load` its own layout and pipeline stage, which sends each tile through shared memory.
        address = (table + index).to(tl.int64)
        values = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [address], tl.float32, True, 1)
    return values
