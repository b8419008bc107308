"""Starting a kernel on the device that holds its tensors."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver


class Launcher:
    """A kernel that takes `(tensors, *counts, *fixed)`, with its fixed arguments and Triton's options.

    Triton looks through every argument to find the compiled kernel, which takes longer than the launch. Here only the
    tensors' types and alignments can change its answer, so the kernel must list the counts in `do_not_specialize`.
    """

    def __init__(self, kernel: Any, *fixed: Any, **options: Any) -> None:
        self.kernel, self.fixed = kernel, fixed
        self.options = {"enable_fp_fusion": True} | options  # Triton is changing its default
        self.compiled: dict[tuple, Any] = {}

    def __call__(self, programs: int, tensors: tuple[Any, ...], *counts: Any) -> None:
        """Grids are flat, since only their first dimension may pass 65,535."""
        index = tensors[0].get_device()
        # Triton uses the current device, whatever the pointers.
        if tensors[0].is_cuda and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(programs, tensors, *counts)
        key = tuple([x is not None and (x.dtype, x.get_device(), x.data_ptr() % 16) for x in tensors])
        if programs and (compiled := self.compiled.get(key)) is not None:
            # As `JITFunction.run` ends, without the metadata and two hooks that serve Triton's own profiler.
            start = driver.active.get_current_stream(index), compiled.function, compiled.packed_metadata
            compiled.run(programs, 1, 1, *start, None, None, None, tensors, *counts, *self.fixed)
        elif programs:
            self.compiled[key] = self._dispatch(programs, tensors, counts)

    def _dispatch(self, programs: int, tensors: tuple[Any, ...], counts: tuple) -> Any:
        name, device = self.kernel.__name__, tensors[0].device
        if stray := next((x.device for x in tensors if x is not None and x.device != device), None):
            raise ValueError(f"{name} was given tensors on both {device} and {stray}")
        try:
            return self.kernel[(programs,)](tensors, *counts, *self.fixed, **self.options)
        except Exception as error:
            raise RuntimeError(
                f"Triton could not build or start the kernel {name}: {error}\nTriton needs a C compiler and Python's "
                "headers (`apt install gcc python3-dev`, or set CC) and a TRITON_CACHE_DIR that it can write. "
                "HF_MOE_SHARD_BACKEND=reference runs without Triton, several times slower."
            ) from error


launcher = lru_cache(maxsize=1024)(Launcher)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


# Triton's own versions of these two take microseconds a call.
def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
