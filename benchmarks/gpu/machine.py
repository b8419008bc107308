"""The device under test, and timing on it."""

import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
import triton.testing

from hf_moe_shard.kernels import backend_for
from hf_moe_shard.kernels.gpu import TritonBackend

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bf16 arithmetic
BACKEND: Any = TritonBackend()
"""Without the first-use checks, which would hide a wrong kernel."""

Row = dict[str, Any]


def describe() -> Row:
    card = torch.cuda.get_device_name() if ON_GPU else "none"
    versions = {name: version(name) for name in ("torch", "triton", "transformers", "peft")}
    return {"card": card, "backend": backend_for(DEVICE).name} | versions


def random(*size: int, dtype: torch.dtype = DTYPE) -> torch.Tensor:
    return torch.randn(size, device=DEVICE, dtype=dtype)


def wall_seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    """The median, host time included."""
    times = []
    for _ in range(repeats):
        _wait()
        start = time.perf_counter()
        work()
        _wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def device_seconds(work: Callable[[], Any]) -> float:
    """The median between device events, after warming up, with the cache flushed each time."""
    return (
        triton.testing.do_bench(work, warmup=10, rep=60, return_mode="median") / 1e3 if ON_GPU else wall_seconds(work)
    )


def peak_gb() -> float:
    """Since the last call."""
    if not ON_GPU:
        return 0.0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / 1e9


def _wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()
