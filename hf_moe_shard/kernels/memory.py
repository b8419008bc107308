"""Large CPU tensors."""

import ctypes
import math
import sys

import numpy as np
import psutil
import torch
from torch import Tensor

_HUGE_BYTES, _SLACK_BYTES = 4 << 20, 128 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_most_needed = 0


def empty_on_cpu(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks the kernel for huge pages and torch does not; faulting in small ones costs a tenth of a step."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    _release_holes()
    memory = torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory, 0, shape)  # type: ignore[call-overload]


def _release_holes() -> None:
    """glibc keeps each layer's freed temporaries between the small blocks that outlive them, and cannot reuse them all.

    They are handed back only when they would raise the process's peak, so most of a step pays nothing.
    """
    global _most_needed
    if _trim and _private_bytes() > _most_needed + _SLACK_BYTES:
        _trim(0)
        _most_needed = max(_most_needed, _private_bytes())


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared
