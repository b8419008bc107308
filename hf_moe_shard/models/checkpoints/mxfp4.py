"""gpt-oss checkpoints. Their blocks are ggml's MXFP4 with the nibbles in another order."""

from typing import Any

import torch
from torch import Tensor

from ...formats import GGUF
from .entries import Entry
from .quantized import Parts, each_matrix


def read(entries: dict[str, Entry], settings: dict[str, Any]) -> dict[str, Entry]:
    def build(parts: Parts) -> Entry:
        blocks = parts.take("_blocks", (None, None, None, 16), torch.uint8)
        scales = parts.take("_scales", blocks.shape[:-1], torch.uint8)

        def read(part: slice) -> Tensor:
            pairs = blocks.read(part)
            codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
            return torch.cat([scales.read(part)[..., None], codes[..., :16] | codes[..., 16:] << 4], dim=-1).flatten(1)

        return Entry((*blocks.shape[:2], 32 * blocks.shape[2]), read, GGUF("MXFP4"))

    return each_matrix(entries, "_blocks", build)
