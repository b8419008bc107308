"""Recognising each quantized matrix by its tensors, so that a checkpoint may mix formats from layer to layer."""

from collections.abc import Callable
from typing import Any

import torch

from . import bitsandbytes, fp4, integers, scaled
from .entries import CheckpointError, Entry
from .methods import scheme_of
from .parts import Parts


def _plain(parts: Parts, codes: Entry) -> Entry:
    """Codes under the matrix's own name. Integers with 8-bit scales hold two FP4 values each."""
    scales = parts.find(scaled.SCALES)
    is_fp4 = not codes.dtype.is_floating_point and scales and scales.dtype.itemsize == 1
    return (fp4.read if is_fp4 or codes.dtype == torch.uint8 else scaled.read)(parts, codes)


_LAYOUTS: list[tuple[str, str, tuple[torch.dtype, ...], Callable[[Parts, Entry], Entry]]] = [
    (".qweight", ".weight", (torch.int32,), integers.read_qweight),
    ("_packed", "", (torch.int32,), integers.read_compressed),
    ("_packed", "", (torch.uint8,), fp4.read),
    ("_blocks", "", (torch.uint8,), fp4.read),
    (".quant_state.bitsandbytes__nf4", "", (torch.uint8,), bitsandbytes.read),
    ("", "", (torch.uint8, torch.int8, torch.float8_e4m3fn), _plain),
]
"""How the name of a layout's telltale tensor ends, how the matrix's own ends instead, its types, and its reader."""


def read_matrices(stored: dict[str, Entry], settings: dict[str, Any]) -> dict[str, Entry]:
    """Replace the tensors of each quantized matrix with one entry, under the name that a float checkpoint gives it."""
    entries, scheme = dict(stored), scheme_of(settings)
    for ending, own_ending, dtypes, read in _LAYOUTS:
        for key in [key for key, entry in entries.items() if entry.dtype in dtypes and key.endswith(ending)]:
            parts = Parts(entries, key.removesuffix(ending) + own_ending, scheme)
            if key not in entries or not (ending or parts.find(scaled.SCALES)):
                continue
            try:
                entry = read(parts, entries.pop(key))
            except ValueError as error:
                raise CheckpointError(f"load: {parts.name} cannot be read: {error}") from None
            if entries.setdefault(parts.name, entry) is not entry:
                raise CheckpointError(f"load: {parts.name} is stored both packed and unpacked")
    return entries
