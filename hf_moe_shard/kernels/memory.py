"""Large CPU tensors."""

import math

import numpy as np
import torch
from torch import Tensor

_HUGE_BYTES = 4 << 20


def empty_on_cpu(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks the kernel for huge pages and torch does not; faulting in small ones costs a tenth of a step."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory, 0, shape)  # type: ignore[call-overload]
