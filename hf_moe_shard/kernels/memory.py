"""The pages of large CPU tensors: asking for them, and handing them back. Only Linux takes this advice."""

import ctypes
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from mmap import PAGESIZE
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

_HUGE_BYTES, _SLACK_BYTES = 4 << 20, 128 << 20
_DONT_NEED, _HUGE_PAGE, _POPULATE_READ = 4, 14, 22
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_peak_bytes: int | None = None
"""The most private memory that a trim of the heap has left. None while the heap is not trimmed."""


def keep_heap_small() -> None:
    """From now on, hand freed memory back before it would raise the process's peak. That can cost a tenth of a step."""
    global _peak_bytes
    _peak_bytes = 0 if hasattr(_LIBC, "malloc_trim") else None


def empty_on_cpu(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks the kernel for huge pages and torch does not; faulting in small ones costs a tenth of a step."""
    global _peak_bytes
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # glibc keeps each layer's freed temporaries, between small blocks that outlive them, and cannot reuse them all.
    if _peak_bytes is not None and _private_bytes() > _peak_bytes + _SLACK_BYTES:
        _LIBC.malloc_trim(0)
        _peak_bytes = max(_peak_bytes, _private_bytes())
    memory = torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory, 0, shape)  # type: ignore[call-overload]


def _private_bytes() -> int:
    return (memory := psutil.Process().memory_info()).rss - memory.shared


def page_in(mapped: Tensor) -> None:
    for pages in _page_ranges(mapped):
        # In huge pages, a file is read several times as fast, and is mapped and unmapped at almost no cost.
        _advise(pages, _HUGE_PAGE)
        _advise(pages, _POPULATE_READ)


def page_out(mapped: Tensor) -> None:
    """The pages stay in the system's cache while it has room. If any was written to, or has no file, all are kept."""
    for pages in _page_ranges(mapped):
        with suppress(OSError):
            # The top three bits of a page's entry: it is present, it is swapped, it is a file's.
            states = np.fromfile("/proc/self/pagemap", np.uint64, len(pages), offset=8 * pages.start) >> 61
            if len(states) == len(pages) and not ((states != 0) & (states & 1 == 0)).any():
                _advise(pages, _DONT_NEED)


def _page_ranges(tensor: Tensor) -> Iterator[range]:
    """The pages that hold nothing else. A GGUF file's gate and up are two runs of bytes."""
    for part in [tensor] if tensor.is_contiguous() else tensor.unbind(-2):
        if _LIBC and part.is_contiguous():
            yield range(-(-part.data_ptr() // PAGESIZE), (part.data_ptr() + part.nbytes) // PAGESIZE)


def _advise(pages: range, advice: int) -> None:
    # Unlike `mmap.madvise`, this releases the GIL. Advice that the kernel does not know changes no value.
    _LIBC.madvise(ctypes.c_void_p(pages.start * PAGESIZE), ctypes.c_size_t(len(pages) * PAGESIZE), advice)
