"""Tile decoders, one file per format. A format without one runs through its reference decode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....formats import FP8, GGUF, NF4, NVFP4, Float, Format, Int4, Int8, Joined, PackedFormat, Weight, float_weight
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
    if not (isinstance(weight.format, GGUF) and weight.format.type in FLOAT_TYPES):
        return weight
    _checked_size(weight)
    return float_weight(_aligned(weight.data).view(-1).view(FLOAT_TYPES[weight.format.type]).view(weight.shape))


def has_decoder(weight: Weight) -> bool:
    return _decoder(weight) is not None


def weight_arguments(weight: Weight) -> tuple[Any, ...]:
    """A weight with a decoder, as kernels take it: `(data, tables, layout, expert_size, K), N, TILE, SETTINGS`."""
    data, shape, expert_size = weight.data, weight.shape, _checked_size(weight)
    if decoder := _halves_in_place(weight):
        expert_size = data.stride(0)
    else:
        data, decoder = _aligned(data), _decoder(weight)
    assert decoder is not None
    # An embedding's rows come as one expert of any size, and Triton would compile for each size's alignment.
    expert_size *= shape.experts > 1
    stack = data, decoder.tables, decoder.layout, expert_size, shape.inputs
    return stack, shape.outputs, decoder.tile, decoder.settings


def _decoder(weight: Weight) -> Decoder | None:
    """Not cached: it is a few sums, and an embedding has a new shape for each number of tokens."""
    make = DECODERS.get(type(weight.format))
    return None if make is None else make(weight.format, weight.shape, weight.data.device)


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


def _aligned(data: Tensor) -> Tensor:
    data = data.contiguous()
    return data.clone() if data.dtype == torch.uint8 and data.data_ptr() % 16 else data
