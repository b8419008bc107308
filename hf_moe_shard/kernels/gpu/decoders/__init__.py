"""Tile decoders, one file per format. A format without one runs through its reference decode."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ....formats import (
    FP8,
    GGUF,
    NF4,
    NVFP4,
    Float,
    Format,
    Int4,
    Int8,
    Joined,
    PackedFormat,
    Shape,
    Weight,
    float_weight,
)
from ....formats.gguf import FLOAT_TYPES
from ....formats.joined import halves_step
from . import floats, fp8, gguf, halves, int4, nf4, nvfp4
from .interface import Decoder

DECODERS: dict[type[Format], Callable[..., Decoder | None]] = {
    Float: floats.decoder,
    NF4: nf4.decoder,
    Int4: int4.decoder,
    Int8: int4.decoder,
    FP8: fp8.decoder,
    NVFP4: nvfp4.decoder,
    GGUF: gguf.decoder,
    Joined: halves.decoder,
}


def unwrapped(weight: Weight) -> Weight:
    """GGUF's float types as the floats that they are, which need no decoder of their own."""
    if type(weight.format) is not GGUF or weight.format.type not in FLOAT_TYPES:
        return weight
    _checked_size(weight)
    return float_weight(aligned(weight.data).view(-1).view(FLOAT_TYPES[weight.format.type]).view(weight.shape))


def has_decoder(weight: Weight) -> bool:
    return _decoder(weight.format, weight.shape, weight.data.device) is not None


def weight_arguments(weight: Weight) -> tuple[bool, tuple[Any, ...]]:
    """Whether a kernel reads `data` in place or needs it `aligned`; `(tables, layout, stride, K), TILE, SETTINGS`."""
    (format, data, shape), stride, halves = weight, _checked_size(weight), _halves_in_place(weight)
    decoder = halves or _decoder(format, shape, data.device)
    assert decoder is not None
    # An embedding's rows come as one expert of any size, and Triton would compile for each size's alignment.
    stride = (data.stride(0) if halves else stride) * (shape.experts > 1)
    return bool(halves), ((decoder.tables, decoder.layout, stride, shape.inputs), decoder.tile, decoder.settings)


@lru_cache(maxsize=1024)  # an embedding has a new shape for each number of tokens
def _decoder(format: Format, shape: Shape, device: torch.device) -> Decoder | None:
    make = DECODERS.get(type(format))
    return None if make is None else make(format, shape, device)


def _halves_in_place(weight: Weight) -> Decoder | None:
    """Strided halves would otherwise be copied whole for every product."""
    (format, data, shape), step = weight, halves_step(weight)
    if not step or not isinstance(format, GGUF) or data.data_ptr() % 16:
        return None
    if step == 2:
        return gguf.decoder(format, shape, data.device, (data.stride(0),), odd_rows=data.stride(2))
    return halves.spaced(format, format, shape, data.device, data.stride(1), data.stride(0))


def _checked_size(weight: Weight) -> int:
    """One expert's elements. Kernels read by address, so only this stands between a sharded weight and a crash."""
    format, data, shape = weight
    size = format.expert_bytes(shape) if isinstance(format, PackedFormat) else shape.outputs * shape.inputs
    if data.numel() != shape.experts * size:
        raise ValueError(
            f"A {format.name} weight of shape {tuple(shape)} needs {shape.experts * size} elements, "
            f"but has {data.numel()}"
        )
    return size


def aligned(data: Tensor) -> Tensor:
    data = data.contiguous()
    return data.clone() if data.dtype == torch.uint8 and data.data_ptr() % 16 else data
