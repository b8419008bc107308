"""Tile decoders, one file per format. A format without one runs through its reference decode."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ....formats import NF4, Float, Format, PackedFormat, Shape, Weight
from . import floats, nf4
from .interface import Decoder

DECODERS: dict[type[Format], Callable[..., Decoder]] = {Float: floats.decoder, NF4: nf4.decoder}


def has_decoder(format: Format) -> bool:
    return type(format) in DECODERS


def weight_arguments(weight: Weight) -> tuple[Any, ...]:
    """A weight as kernels take it: `data, tables, layout, expert_size, N, K, TILE, SETTINGS`."""
    format, data, shape = weight
    decoder, expert_size = _prepare(format, shape, data.device)
    # Kernels read by address, so this is all that stands between a sharded weight and a crash.
    if data.numel() != shape.experts * expert_size:
        raise ValueError(
            f"A {format.name} weight of shape {tuple(shape)} needs {shape.experts * expert_size} elements, "
            f"but has {data.numel()}"
        )
    data = data.contiguous()
    if data.dtype == torch.uint8 and data.data_ptr() % 16:
        data = data.clone()
    return data, decoder.tables, decoder.layout, expert_size, *shape[1:], decoder.tile, decoder.settings


@cache
def _prepare(format: Format, shape: Shape, device: torch.device) -> tuple[Decoder, int]:
    size = format.expert_bytes(shape) if isinstance(format, PackedFormat) else shape.outputs * shape.inputs
    return DECODERS[type(format)](format, shape, device), size
