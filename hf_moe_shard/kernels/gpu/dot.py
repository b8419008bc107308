"""The product of two tiles, by the cheapest instructions that lose nothing of either."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def dot(a: tensor, b: tensor, total: tensor, FP32: constexpr) -> tensor:
    """`total + a @ b`. `FP32` is Triton's `input_precision` for when both tiles are fp32."""
    if a.shape[0] == 1:
        total += tl.sum(tl.trans(a).to(tl.float32) * b.to(tl.float32), 0)[None, :]
    elif a.dtype == tl.float32 and b.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision=FP32)
    elif a.dtype == b.dtype:
        total = tl.dot(a, b, total)
    elif a.dtype == tl.bfloat16:
        high, low = _split(b)
        total = tl.dot(a, high, tl.dot(a, low, total))
    elif b.dtype == tl.bfloat16:
        high, low = _split(a)
        total = tl.dot(high, b, tl.dot(low, b, total))
    else:
        # Split in fp16, a small factor would underflow.
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="tf32x3")
    return total


@triton.jit
def _split(values: tensor) -> tuple[tensor, tensor]:
    """Two bf16 tiles whose sum has 16 bits of precision."""
    high = values.to(tl.bfloat16)
    return high, (values.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
