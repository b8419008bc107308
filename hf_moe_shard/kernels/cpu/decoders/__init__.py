"""Tile decoders, one file per format. A format without one runs through its reference decode."""

import threading
from collections.abc import Callable
from functools import cache

import torch

from ....formats import FP8, GGUF, NF4, NVFP4, Float, Format, Int4, Int8, Joined, PackedFormat, Shape, Weight
from ....formats.joined import half, halves_step
from . import floats, fp8, gguf, halves, int4, nf4, nvfp4
from .interface import DOT, NOTHING, Decoder, Stored, decode_tile, dot_rows

_DECODERS: dict[type[Format], Callable[..., Decoder | None]] = {
    Float: floats.decoder,
    NF4: nf4.decoder,
    Int4: int4.decoder,
    Int8: int4.decoder,
    FP8: fp8.decoder,
    NVFP4: nvfp4.decoder,
    GGUF: gguf.decoder,
}


def _decoder(format: Format, shape: Shape, dtype: torch.dtype, distance: int = 0, step: int = 1) -> Decoder | None:
    if not (distance or isinstance(format, Joined)):
        return _DECODERS[type(format)](format, shape, dtype) if type(format) in _DECODERS else None
    parts = (format.first, format.second) if isinstance(format, Joined) else (format, format)
    top, bottom = (_decoder(part, half(shape), dtype) for part in parts)
    distance = distance or parts[0].expert_bytes(half(shape))  # type: ignore[attr-defined]
    return top and bottom and halves.decoder(top, bottom, shape.outputs // 2, distance, step)


_PREPARING = threading.Lock()
"""Two threads that missed the cache together would each make a decoder, and one would be freed while in use."""


@cache
def _prepare(
    format: Format, shape: Shape, dtype: torch.dtype, distance: int, step: int
) -> tuple[Decoder, int, int] | None:
    decoder = _decoder(format, shape, dtype, distance, step)
    if isinstance(format, PackedFormat):
        return decoder and (decoder, decoder.parameters.ctypes.data, format.expert_bytes(shape))
    return decoder and (decoder, decoder.parameters.ctypes.data, shape.outputs * shape.inputs * dtype.itemsize)


def column_step(format: Format) -> int:
    """A tile must start at a multiple of this."""
    if isinstance(format, Joined):
        return max(column_step(format.first), column_step(format.second))
    return max(128, format.block[0]) if isinstance(format, GGUF) else 128


def readable(weight: Weight) -> Weight:
    """The weight itself if kernels can read it in place: contiguous, or as halves that lie apart."""
    data = weight.data
    return weight if data.is_contiguous() or halves_step(weight) else weight._replace(data=data.contiguous())


def stored(weight: Weight) -> Stored | None:
    """Describe a `readable` weight to the kernels; None if its format has no decoder here."""
    data, apart = weight.data, not weight.data.is_contiguous()
    distance, step = (data.stride(-2), halves_step(weight)) if apart else (0, 1)
    with _PREPARING:
        prepared = _prepare(weight.format, weight.shape, data.dtype, distance, step)
    if prepared is None:
        return None
    decoder, parameters, expert_bytes = prepared
    # Kernels read by address, so this is all that stands between a sharded or offloaded weight and a crash.
    if not data.is_cpu or data.nbytes != weight.shape.experts * expert_bytes:
        raise ValueError(
            f"A {weight.format.name} weight of shape {tuple(weight.shape)} needs "
            f"{weight.shape.experts * expert_bytes} bytes on the CPU, but has {data.nbytes} on {data.device}"
        )
    stride = data.stride(0) if apart else expert_bytes
    return decoder.address, parameters, data.data_ptr(), stride, decoder.dot
