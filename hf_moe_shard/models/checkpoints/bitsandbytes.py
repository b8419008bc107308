"""bitsandbytes NF4 checkpoints. Doubly quantized scales straddle experts, so they are held decoded, in fp32."""

import json
import math

import torch
from torch import Tensor

from ...formats import NF4
from ...formats.nf4 import LEVELS
from .entries import CheckpointError, Entry
from .parts import Parts


def read(parts: Parts, described: Entry) -> Entry:
    """`described` is the tensor whose bytes are the quantization state, as JSON."""
    state = json.loads(described.whole().numpy().tobytes())
    if not {"shape", "blocksize"} <= state.keys() or len(state["shape"]) not in (2, 3):
        raise ValueError(f"its quantization state is {state}")
    shape, format = tuple(state["shape"]), NF4(state["blocksize"])
    blocks, experts = math.prod(shape) // format.block_size, math.prod(shape[:-2])
    codes = parts.take("{name}")
    per_row = codes.dtype.itemsize * math.prod(codes.shape[1:])
    if codes.shape[0] * per_row * 2 != math.prod(shape) or math.prod(shape[-2:]) // 2 % per_row:
        raise ValueError(f"{codes.dtype} {codes.shape} does not hold a 4-bit {shape}")
    levels, nested = parts.take("{name}.quant_map", (16,)), parts.find("{name}.nested_absmax")
    absmax = parts.take("{name}.absmax", (blocks,), torch.uint8 if nested else torch.float32)
    if nested:
        group = state.get("nested_blocksize", 256)
        groups = parts.take("{name}.nested_absmax", (-(-blocks // group),))
        scale_levels = parts.take("{name}.nested_quant_map", (256,))

    def read_experts(part: slice) -> Tensor:
        first, last, _ = part.indices(experts)
        if not torch.equal(levels.whole(), LEVELS):
            raise CheckpointError(f"load: {parts.name}.quant_map does not hold NF4's levels")

        def rows(entry: Entry) -> Tensor:
            each = entry.shape[0] // experts
            return entry.read(slice(first * each, last * each)).view(last - first, -1)

        scales = rows(absmax)
        if nested:
            index = torch.arange(first * blocks // experts, last * blocks // experts).view(scales.shape) // group
            low, high = int(index.min()), int(index.max())
            factors = groups.read(slice(low, high + 1))[index - low]
            scales = scale_levels.whole()[scales.int()] * factors + state["nested_offset"]
        data = format.assemble(rows(codes).view(torch.uint8), scales)
        return data if len(shape) == 3 else data[0]

    return Entry(shape, read_experts, format)
