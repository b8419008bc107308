"""A checkpoint's tensors, described first and read later, a piece at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...formats import Format, PackedFormat, Shape


class CheckpointError(ValueError):
    """The files cannot be read exactly as the model that was asked for."""


class Entry(NamedTuple):
    shape: tuple[int, ...]
    """Of the values, whatever their format."""
    read: Callable[[slice], Tensor]
    """That part of a stack's experts; `slice(None)` for any whole tensor. A packed matrix is a flat run of bytes."""
    format: PackedFormat | None = None
    dtype: str = "F32"

    @property
    def matrix_shape(self) -> Shape:
        return Shape(*(1, *self.shape)[-3:])

    def whole(self) -> Tensor:
        """Its values, decoded if need be."""
        data = self.read(slice(None))
        return data if self.format is None else self.format.decode(data, self.matrix_shape).view(self.shape)


def read_safetensors(paths: Sequence[str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for path in paths:
        try:
            # Mapped pages would count against the process until the whole file was closed.
            file = safe_open(path, framework="pt", device="cpu", backend="pread")
        except SafetensorError as error:
            raise CheckpointError(f"load: {path} is truncated or corrupt ({error})") from None
        for name in file.keys():  # noqa: SIM118
            if name in entries:
                raise CheckpointError(f"load: {name} is in {path} and in another file too")
            entries[name] = _entry(file, name)
    return entries


def _entry(file: safe_open, name: str) -> Entry:
    view = file.get_slice(name)

    def read(part: slice) -> Tensor:
        return file.get_tensor(name) if part == slice(None) else view[part]

    return Entry(tuple(view.get_shape()), read, dtype=view.get_dtype())


def stack_experts(name: str, experts: Sequence[Sequence[Entry]]) -> Entry:
    """One `[E, N, K]` entry from each expert's matrices, which follow one another along N."""
    first = experts[0]
    for index, parts in enumerate(experts):
        alike = [(p.shape, p.format) for p in parts] == [(p.shape, first[0].format) for p in first]
        if not alike or any(len(part.shape) != 2 or part.shape[1] != first[0].shape[1] for part in parts):
            raise CheckpointError(f"load: in {name}, expert {index} has the shapes {[p.shape for p in parts]}")
    format: Format | None = first[0].format

    def read(part: slice) -> Tensor:
        return torch.stack([torch.cat([entry.read(slice(None)) for entry in parts]) for parts in experts[part]])

    return Entry((len(experts), sum(p.shape[0] for p in first), first[0].shape[1]), read, format, first[0].dtype)  # type: ignore[arg-type]
