"""Tile decoders, one file per format. A format without one runs through its reference decode."""

from collections.abc import Callable
from functools import cache

import torch

from ....formats import NF4, Float, Format, PackedFormat, Shape, Weight
from . import floats, nf4
from .interface import Decoder, Stored, decode_tile

_DECODERS: dict[type[Format], Callable[..., Decoder | None]] = {Float: floats.decoder, NF4: nf4.decoder}


@cache
def _prepare(format: Format, shape: Shape, dtype: torch.dtype) -> tuple[Decoder, int, int] | None:
    decoder = _DECODERS[type(format)](format, shape, dtype) if type(format) in _DECODERS else None
    if decoder is None:
        return None
    packed = isinstance(format, PackedFormat)
    expert_bytes = format.expert_bytes(shape) if packed else shape.outputs * shape.inputs * dtype.itemsize  # type: ignore[attr-defined]
    return decoder, decoder.parameters.ctypes.data, expert_bytes


def stored(weight: Weight) -> Stored | None:
    """Describe a contiguous weight to the kernels; None if its format has no decoder here."""
    data = weight.data
    prepared = _prepare(weight.format, weight.shape, data.dtype)
    if prepared is None:
        return None
    decoder, parameters, expert_bytes = prepared
    # Kernels read by address, so this is all that stands between a sharded or offloaded weight and a crash.
    if not data.is_cpu or data.nbytes != weight.shape.experts * expert_bytes:
        raise ValueError(
            f"A {weight.format.name} weight of shape {tuple(weight.shape)} needs {weight.shape.experts * expert_bytes} "
            f"bytes on the CPU, but has {data.nbytes} on {data.device}"
        )
    return decoder.address, parameters, data.data_ptr(), expert_bytes


__all__ = ["Stored", "decode_tile", "stored"]
