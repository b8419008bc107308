"""FP8 checkpoints, as Qwen3 and DeepSeek publish them. Activations are not quantized, so their scales go unused."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import FP8
from .entries import CheckpointError, Entry
from .quantized import Parts, each_matrix, require


def check(settings: dict[str, Any]) -> FP8:
    require(settings, "FP8", fmt=("e4m3", None))
    return FP8()


def read(entries: dict[str, Entry], settings: dict[str, Any]) -> dict[str, Entry]:
    return read_blocks(entries, "_scale_inv", settings.get("weight_block_size"))


def read_blocks(entries: dict[str, Entry], marker: str, block: Sequence[int] | None) -> dict[str, Entry]:
    """Without a `block`, there is a scale for each row or one for the matrix."""

    def build(parts: Parts) -> Entry:
        values = parts.take("", dtype=torch.float8_e4m3fn)
        if len(values.shape) not in (2, 3):
            raise CheckpointError(f"load: {parts.prefix} has the shape {values.shape}, which is no matrix")
        *stack, outputs, inputs = values.shape
        per_row = parts.entries[parts.prefix + marker].shape == (*stack, outputs, 1)
        height, width = block or (1 if per_row else outputs, inputs)
        grid = (*stack, -(-outputs // height), -(-inputs // width))
        scales = parts.take(marker, grid if block or stack or per_row else None)
        if torch.Size(scales.shape).numel() != torch.Size(grid).numel():
            raise CheckpointError(f"load: {parts.prefix}{marker} has the shape {scales.shape}, not {grid}")
        if not (scales.dtype.is_floating_point or scales.dtype == torch.uint8):
            raise CheckpointError(f"load: {parts.prefix}{marker} is {scales.dtype}, which is no scale")
        format = FP8(width)

        def read(part: slice) -> Tensor:
            stored = scales.read(part)
            # Bytes are powers of two, in checkpoints that predate a dtype for those.
            by_block = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
            by_block = by_block.view(-1, *grid[1:])
            return format.assemble(values.read(part), by_block.repeat_interleave(height, dim=-2)[..., :outputs, :])

        return Entry(values.shape, read, format)

    kept = {name: entry for name, entry in entries.items() if not name.endswith((".input_scale", "activation_scale"))}
    return each_matrix(kept, marker, build)
