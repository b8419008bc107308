"""The ops, and the choice of a backend for them."""

import os
from functools import cache
from importlib.util import find_spec

import torch

from .reference import Backend, LogitTransform, LowRank, Matmul, Routing

BACKEND_VARIABLE = "HF_MOE_SHARD_BACKEND"


def backend_for(device: torch.device) -> Backend:
    """The fastest backend that `device` can run, unless the environment names one."""
    if torch.compiler.is_compiling():
        from .ops import TRACED

        return TRACED
    return eager_backend(device)


def eager_backend(device: torch.device) -> Backend:
    return _choose(device, os.environ.get(BACKEND_VARIABLE) or "auto")


@cache
def _choose(device: torch.device, name: str) -> Backend:
    if name == "auto" and _runs_triton(device):
        from .gpu.checked import CheckedBackend

        return CheckedBackend(device)
    if name == "auto":
        name = "numba" if device.type == "cpu" else "reference"
    if name == "reference":
        return Backend()
    if name == "numba":
        if device.type != "cpu":
            raise ValueError(f"{BACKEND_VARIABLE}=numba runs on the CPU, but the tensors are on {device}")
        from .cpu import NumbaBackend

        return NumbaBackend()
    if name == "triton":
        from .gpu import TritonBackend

        return TritonBackend()
    raise ValueError(f"{BACKEND_VARIABLE} must be auto, numba, triton or reference, not {name!r}")


def _runs_triton(device: torch.device) -> bool:
    on_nvidia = device.type == "cuda" and torch.version.hip is None
    return on_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton") is not None
