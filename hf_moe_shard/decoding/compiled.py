"""The compiled CPU forward: its cache and its buffers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.cpu.matmul import SPAN_BYTES, TASK_ROWS
from ..kernels.cpu.rows import matrix
from ..kernels.cpu.step.cached_attention import scratch_floats
from ..kernels.cpu.step.decoder import advance
from ..kernels.cpu.step.layout import Buffers, Cache
from ..kernels.cpu.target import KINDS
from ..kernels.cpu.tiles import WIDTH
from .description import Description

BUFFER_BYTES = 160 << 20
"""For one batch of a prompt. The larger a batch, the more rows share the cost of decoding each expert."""
MAX_BATCH = 2048
FIRST_CAPACITY = 256


class CompiledForward:
    name = "compiled"

    def __init__(self, model: Any, context_length: int) -> None:
        self.description, self.context_length = Description(model), context_length
        self.rotary, self.capacity = model.model.rotary_emb, 0
        self.cache: Tensor | None = None
        self.vocabulary, self.dtype = model.config.vocab_size, model.dtype
        d = self.description.network
        widest = max(d.hidden, (d.heads + 2 * d.key_heads) * d.head_width, d.experts)
        self.line = 4 * (widest + -widest % 32 + 16)
        self.batch = min(MAX_BATCH, max(16, BUFFER_BYTES // (sum(self._sizes(1024).values()) // 1024)))
        self._few = self._allocate(4)

    def rewind(self, length: int, prompt: list[int]) -> int:
        """Later positions are simply written over."""
        return length

    def advance(self, tokens: Sequence[int], position: int, wanted: int) -> Tensor:
        """Put `tokens` into the cache from `position` on, and give the last `wanted` ones' logits."""
        if not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise IndexError(f"Token ids must be between 0 and {self.vocabulary - 1}")
        if not 0 <= position <= self.context_length - len(tokens):
            raise IndexError(f"Position {position + len(tokens) - 1} is outside a context of {self.context_length}")
        self._reserve(position + len(tokens))
        memory, buffers = self._few if len(tokens) <= 4 else self._allocate(len(tokens))
        memory[buffers.finished - memory.ctypes.data :][:8] = 0
        ids, logits = (
            np.array(tokens, np.int64),
            torch.empty(wanted, self.vocabulary, dtype=torch.float32, device="cpu"),
        )
        d = self.description.network
        room = scratch_floats(self.capacity, d.head_width) + d.heads * self.capacity
        width = max(room // 4, self.line, d.expert_width)
        advance(d, self._view, buffers, ids.ctypes.data, len(ids), position, wanted, matrix(logits), row_width=width)
        return logits if self.description.logit_scale == 1 else logits.mul_(self.description.logit_scale)

    def _reserve(self, length: int) -> None:
        if length <= self.capacity:
            return
        d = self.description.network
        capacity = min(self.context_length, max(length, 2 * self.capacity, FIRST_CAPACITY))
        # Whole pairs of panels, and one more to read past the last head.
        stored, padded = capacity + -capacity % (2 * WIDTH), d.head_width + -d.head_width % WIDTH
        runs, size = 2 * d.layer_count * d.key_heads, stored * padded
        memory = torch.from_numpy(np.zeros((runs * size + WIDTH) * self.dtype.itemsize, np.uint8))
        cache = memory.view(self.dtype)[: runs * size].view(runs, size)
        if self.cache is not None:
            cache[:, : self.cache.shape[1]] = self.cache
        cos, sin = self.rotary(
            torch.zeros(1, dtype=torch.float32, device="cpu"), torch.arange(capacity, device="cpu")[None]
        )
        self.cache, self._rotations = cache, torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], dim=-1)
        self._view = Cache(cache.data_ptr(), KINDS[self.dtype], stored, self._rotations.data_ptr())
        self.capacity = capacity

    def _sizes(self, tokens: int) -> dict[str, int]:
        d = self.description.network
        rows = tokens * d.top_k
        inputs = max(tokens * self.line, 4 * rows * d.expert_width)
        return {
            "finished": 8,
            "residual": tokens * self.line,
            "inputs": inputs,
            "outputs": max(tokens * self.line, 4 * rows * max(d.hidden, 2 * d.expert_width)),
            "integers": inputs * 5 // 8 + 1152 * rows,
            "reduced": 4 * max(rows, 3 * tokens) * (d.rank + -d.rank % WIDTH),
            "choices": 8 * rows,
            **dict.fromkeys(("weights", "slots", "tokens", "rows"), 4 * rows),
            "offsets": 4 * (d.experts + 1),
            "groups": SPAN_BYTES * (d.experts + 1 + rows // TASK_ROWS),
        }

    def _allocate(self, tokens: int) -> tuple[np.ndarray, Buffers]:
        sizes = {name: size + -size % 64 + 64 for name, size in self._sizes(tokens).items()}
        memory = np.empty(sum(sizes.values()) + 64, np.uint8)
        starts = np.cumsum([0, *sizes.values()]) + memory.ctypes.data + -memory.ctypes.data % 64
        buffers = Buffers(self.line, **dict(zip(sizes, starts.tolist(), strict=False)))
        return memory, buffers._replace(integers=0) if self.dtype == torch.float32 else buffers
