"""A quantized matrix is several tensors with related names: its codes, its scales, and perhaps more."""

import torch
from torch import Tensor

from .entries import Entry
from .methods import Scheme


class Parts:
    """The tensors of one matrix. Taking one removes it from the checkpoint, so what is left over is surplus.

    They are asked for by patterns, in which `{name}` is what a float checkpoint calls the matrix and `{module}` is that
    without its ".weight". A pattern may give several spellings, with spaces between.
    """

    def __init__(self, entries: dict[str, Entry], name: str, scheme: Scheme) -> None:
        self.entries, self.name, self.scheme = entries, name, scheme

    def find(self, pattern: str) -> Entry | None:
        return self.entries.get(self._key(pattern))

    def take(self, pattern: str, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None) -> Entry:
        if (key := self._key(pattern)) not in self.entries:
            raise ValueError(f"{key} is missing")
        entry = self.entries.pop(key)
        if shape not in (None, entry.shape) or dtype not in (None, entry.dtype):
            raise ValueError(f"{key} is {entry.dtype} {entry.shape}, not {dtype or entry.dtype} {shape or entry.shape}")
        return entry

    def _key(self, pattern: str) -> str:
        keys = [each.format(name=self.name, module=self.name.removesuffix(".weight")) for each in pattern.split()]
        return next((key for key in keys if key in self.entries), keys[0])

    def group_size(self, length: int, groups: int) -> int:
        """How many of `length` rows or columns share each of `groups` scales. The last group may be short."""
        if groups in (1, length):
            return length // groups
        fitting = [size for size in self.scheme.sizes if -(-length // size) == groups]
        if len(fitting) != 1:
            sizes = " or ".join(map(str, sorted(self.scheme.sizes)))
            raise ValueError(f"it has {groups} scales for {length} values, and the config names groups of {sizes}")
        return fitting[0]


def fields(words: Tensor, bits: int) -> Tensor:
    """Split the last dimension's integers into fields of 4 or 8 bits, lowest first, as uint8."""
    data = words.reshape(-1).view(torch.uint8)
    return (data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1)).view(*words.shape[:-1], -1)
