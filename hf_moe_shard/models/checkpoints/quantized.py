"""What the readers of quantized checkpoints share: one matrix is several tensors under one prefix."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .entries import CheckpointError, Entry


class Parts:
    """The tensors of one matrix. Taking one removes it from the checkpoint, so what is left over is surplus."""

    def __init__(self, entries: dict[str, Entry], prefix: str) -> None:
        self.entries, self.prefix = entries, prefix

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self.entries

    def take(self, suffix: str, shape: tuple[int | None, ...] | None = None, dtype: torch.dtype | None = None) -> Entry:
        """None in `shape` stands for any length."""
        name = self.prefix + suffix
        if name not in self.entries:
            raise CheckpointError(f"load: {name} is missing")
        entry = self.entries.pop(name)
        fits = shape is None or (
            len(shape) == len(entry.shape) and all(n in (None, m) for n, m in zip(shape, entry.shape, strict=True))
        )
        if not fits or dtype not in (None, entry.dtype):
            raise CheckpointError(
                f"load: {name} is {entry.dtype} {entry.shape}, not {dtype or entry.dtype} {shape or entry.shape}"
            )
        return entry


def each_matrix(
    entries: dict[str, Entry], marker: str, build: Callable[[Parts], Entry], suffix: str = ""
) -> dict[str, Entry]:
    """Replace the tensors around each name that ends in `marker` with one entry, named by their prefix and `suffix`."""
    entries = dict(entries)
    for prefix in [name.removesuffix(marker) for name in entries if name.endswith(marker)]:
        with naming(prefix + suffix):
            entry = build(Parts(entries, prefix))
            if entry.format:
                entry.format.expert_bytes(entry.matrix_shape)
        if prefix + suffix in entries:
            raise CheckpointError(f"load: {prefix + suffix} is stored both packed and unpacked")
        entries[prefix + suffix] = entry
    return entries


@contextmanager
def naming(tensor: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"load: {tensor} cannot be read: {error}") from None


def require(settings: Mapping[str, Any], method: str, **allowed: tuple) -> None:
    """Each named setting must have one of the allowed values, where None stands for leaving it out."""
    for name, values in allowed.items():
        value = settings.get(name)
        if (value.lower() if isinstance(value, str) else value) not in values:
            listed = " or ".join(repr(option) for option in values if option is not None) or "unset"
            raise CheckpointError(f"load: {method} with {name}={value!r} is not supported; it must be {listed}")


def nibbles(words: Tensor) -> Tensor:
    """int32 `[..., n]` as uint8 `[..., 8n]`, lowest first."""
    data = words.reshape(-1).view(torch.uint8)
    return torch.stack([data & 15, data >> 4], dim=-1).view(*words.shape[:-1], -1)
