"""bitsandbytes NF4 checkpoints. Doubly quantized scales straddle experts, so they are held decoded, in fp32."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from ...formats import NF4
from ...formats.nf4 import LEVELS
from .entries import CheckpointError, Entry
from .quantized import Parts, each_matrix, require

_STATE = ".quant_state.bitsandbytes__nf4"


def check(settings: dict[str, Any]) -> NF4:
    require(settings, "bitsandbytes", load_in_8bit=(False, None), bnb_4bit_quant_type=("nf4",))
    return NF4()


def read(entries: dict[str, Entry], settings: dict[str, Any]) -> dict[str, Entry]:
    return each_matrix(entries, _STATE, _build)


def _build(parts: Parts) -> Entry:
    state = json.loads(parts.take(_STATE, (None,), torch.uint8).whole().numpy().tobytes())
    if not {"shape", "blocksize"} <= state.keys() or len(state["shape"]) not in (2, 3):
        raise ValueError(f"its quantization state is {state}")
    shape, format = tuple(state["shape"]), NF4(state["blocksize"])
    blocks, experts = math.prod(shape) // format.block_size, math.prod(shape[:-2])
    codes = parts.take("")
    per_row = codes.dtype.itemsize * math.prod(codes.shape[1:])
    if codes.shape[0] * per_row * 2 != math.prod(shape) or math.prod(shape[-2:]) // 2 % per_row:
        raise ValueError(f"{codes.dtype} {codes.shape} does not hold a 4-bit {shape}")
    levels, nested = parts.take(".quant_map", (16,)), ".nested_absmax" in parts
    absmax = parts.take(".absmax", (blocks,), torch.uint8 if nested else torch.float32)
    if nested:
        group = state.get("nested_blocksize", 256)
        groups, scale_levels = (
            parts.take(".nested_absmax", (-(-blocks // group),)),
            parts.take(".nested_quant_map", (256,)),
        )

    def read(part: slice) -> Tensor:
        first, last, _ = part.indices(experts)
        if not torch.equal(levels.whole(), LEVELS):
            raise CheckpointError(f"load: {parts.prefix}.quant_map does not hold NF4's levels")

        def rows(entry: Entry) -> Tensor:
            each = entry.shape[0] // experts
            return entry.read(slice(first * each, last * each)).view(last - first, -1)

        scales = rows(absmax)
        if nested:
            index = torch.arange(first * blocks // experts, last * blocks // experts).view(scales.shape) // group
            scales = scale_levels.whole()[scales.int()] * groups.whole()[index] + state["nested_offset"]
        data = format.assemble(rows(codes).view(torch.uint8), scales)
        return data if len(shape) == 3 else data[0]

    return Entry(shape, read, format)
