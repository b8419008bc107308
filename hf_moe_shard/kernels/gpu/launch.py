"""Starting a kernel on the device that holds its tensors."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """The first argument decides the device. Grids are flat, since only their first dimension may pass 65,535."""
    if not programs:
        return
    constants.setdefault("enable_fp_fusion", True)  # Triton is changing its default
    device = args[0].device
    for arg in (item for group in args for item in (group if isinstance(group, tuple) else (group,))):
        if isinstance(arg, Tensor) and arg.device != device:
            raise ValueError(f"{kernel.__name__} was given tensors on both {device} and {arg.device}")
    # Triton uses the current device, whatever the pointers.
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[(programs,)](*args, **constants)
    else:
        kernel[(programs,)](*args, **constants)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


# Triton's own versions of these two take microseconds a call.
def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
