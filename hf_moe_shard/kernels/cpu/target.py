"""What the CPU that Numba compiles for can do, and how functions are compiled for it."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch

from ...upstream.numba import cpu_features

_FEATURES = cpu_features()
AVX2 = {"+avx2", "+fma", "+f16c"} <= _FEATURES
AVX512 = AVX2 and {"+avx512f", "+avx512bw"} <= _FEATURES
LANES = 16 if AVX512 else 8 if AVX2 else 4
"""32-bit values in a vector."""

FLOAT32, BFLOAT16, FLOAT16 = range(3)
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

_PACKAGE = Path(__file__).parents[2]
_SOURCES = sorted(
    [*_PACKAGE.glob("kernels/cpu/**/*.py"), *_PACKAGE.glob("formats/*.py"), _PACKAGE / "upstream/numba.py"]
)
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:8]


def cached(decorator: Callable, function: Callable, *signature: Any, **options: Any) -> Any:
    """Apply `numba.njit` or `numba.cfunc`, with a cache on disk if there is a folder that Numba can write to."""
    # That cache watches only a function's own file, so put the files that it calls into its name.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        return decorator(*signature, cache=True, error_model="numpy", **options)(function)
    except RuntimeError:
        return decorator(*signature, error_model="numpy", **options)(function)


helper: Callable[..., Any] = partial(numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""Compile a function that only other compiled code calls."""
inline = partial(helper, forceinline=True)
"""The same, for a function that must melt into its caller's loop."""


def specialized(function: Callable, name: str, constants: dict[str, Any]) -> Callable:
    """A copy with other values for some globals. A closure would put their identities into the disk cache's key."""
    copy = FunctionType(function.__code__, function.__globals__ | constants)
    copy.__qualname__ = f"{function.__name__}_{name}"
    return copy
