"""Joining, stacking and transposing entries, without reading them and without unpacking what is packed."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...formats import Joined
from .entries import CheckpointError, Entry


def join_rows(name: str, entries: Sequence[Entry]) -> Entry:
    """Matrices, stacks of matrices or biases, one after another along N."""
    if len(entries) == 1:
        return entries[0]
    first = entries[0]
    axis, format = int(len(first.shape) == 3), first.format
    halves = len(entries) == 2 and first.shape == entries[1].shape
    if halves and format and entries[1].format and entries[1].format != format:
        format = Joined(format, entries[1].format)
    else:
        any_height = format is None or format.by_rows
        if len({(e.format, e.dtype, e.shape[:axis], e.shape[axis + any_height :]) for e in entries}) > 1:
            raise CheckpointError(f"load: {name} has the shapes and types {_described(entries)}, which differ")
    starts = list(accumulate((entry.shape[axis] for entry in entries), initial=0))

    def read(part: slice) -> Tensor:
        if not (format or axis):
            start, stop, _ = part.indices(starts[-1])
            spans = (slice(max(0, start - at), max(0, stop - at)) for at in starts)
            return torch.cat([entry.read(span) for entry, span in zip(entries, spans, strict=False)])
        pieces = [entry.read(part) for entry in entries]
        if not format:
            return torch.cat(pieces, dim=1)
        if not axis:
            return format.join(pieces, first.matrix_shape)
        return torch.stack([format.join(expert, first.matrix_shape) for expert in zip(*pieces, strict=True)])

    return Entry((*first.shape[:axis], starts[-1], *first.shape[axis + 1 :]), read, format, first.dtype)


def stack_experts(name: str, experts: Sequence[Entry]) -> Entry:
    """One `[E, N, K]` entry from each expert's matrix, or `[E, N]` from each one's bias."""
    first = experts[0]
    for index, entry in enumerate(experts):
        if (entry.shape, entry.format, entry.dtype) != (first.shape, first.format, first.dtype):
            found = f"{_described([entry])}, unlike the first's {_described([first])}"
            raise CheckpointError(f"load: in {name}, expert {index} has the shapes and types {found}")

    def read(part: slice) -> Tensor:
        return torch.stack([entry.read(slice(None)) for entry in experts[part]])

    return Entry((len(experts), *first.shape), read, first.format, first.dtype)


def transposed(entry: Entry) -> Entry:
    """Swap a matrix's or a stack's last two dimensions. A format whose groups run along rows alone is decoded."""
    if entry.transposed:
        return entry.transposed()

    def read(part: slice) -> Tensor:
        return (entry.values(part).mT if len(entry.shape) == 3 else entry.whole().T[part]).contiguous()

    return Entry((*entry.shape[:-2], *entry.shape[:-3:-1]), read, dtype=entry.dtype)


def _described(entries: Sequence[Entry]) -> str:
    return " and ".join(f"{entry.format or entry.dtype} {entry.shape}" for entry in entries[:4])
