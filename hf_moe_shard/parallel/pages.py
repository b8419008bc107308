"""Bringing a mapped tensor's pages into this process, and letting them go. Only Linux takes this advice."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from mmap import PAGESIZE

import numpy as np
from torch import Tensor

_DONT_NEED, _HUGE_PAGE, _POPULATE_READ = 4, 14, 22


def page_in(tensor: Tensor) -> None:
    for pages in _page_ranges(tensor):
        # In huge pages, a file is read several times as fast, and is mapped and unmapped at almost no cost.
        _advise(pages, _HUGE_PAGE)
        _advise(pages, _POPULATE_READ)


def page_out(tensor: Tensor) -> None:
    """The pages stay in the system's cache while it has room. Any that were written to, or have no file, are kept."""
    for pages in _page_ranges(tensor):
        with suppress(OSError):
            # The top three bits of a page's entry: it is present, it is swapped, it is a file's.
            states = np.fromfile("/proc/self/pagemap", np.uint64, len(pages), offset=8 * pages.start) >> 61
            if len(states) == len(pages) and not ((states != 0) & (states & 1 == 0)).any():
                _advise(pages, _DONT_NEED)


def _page_ranges(tensor: Tensor) -> Iterator[range]:
    """The pages that hold nothing else. A GGUF file's gate and up are two runs of bytes."""
    for part in [tensor] if tensor.is_contiguous() else tensor.unbind(-2):
        if sys.platform == "linux" and part.is_contiguous():
            yield range(-(-part.data_ptr() // PAGESIZE), (part.data_ptr() + part.nbytes) // PAGESIZE)


def _advise(pages: range, advice: int) -> None:
    # Unlike `mmap.madvise`, this releases the GIL. Advice that the kernel does not know changes no value.
    ctypes.CDLL(None).madvise(ctypes.c_void_p(pages.start * PAGESIZE), ctypes.c_size_t(len(pages) * PAGESIZE), advice)
