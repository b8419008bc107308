"""How a model is sharded from loading until a trainer hands it to an engine.

The engine is not known while the checkpoint streams in, and inference needs none. So each parameter rests as this
rank's flat slice of itself, and is gathered only while its layer runs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .ranks import stage


class Slice(NamedTuple):
    """This rank's even part of a flattened tensor. The last parts are padded."""

    shape: tuple[int, ...]
    group: Any

    @property
    def size(self) -> int:
        return -(-math.prod(self.shape) // self.group.size())

    @property
    def span(self) -> range:
        start = self.size * self.group.rank()
        return range(math.prod(self.shape))[start : start + self.size]

    def cut(self, values: Tensor, first: int = 0) -> Tensor:
        """`values` hold the tensor's elements from number `first` on, at least through this slice."""
        own = values.reshape(-1)[self.span.start - first : self.span.stop - first]
        return torch.cat([own, own.new_zeros(self.size - len(own))])


def slice_of(parameter: Tensor) -> Slice | None:
    return getattr(parameter, "resting_slice", None)


def assemble(parts: list[tuple[Tensor, Slice]], name: str) -> list[Tensor]:
    """Whole tensors from their slices, in one collective. All share a group."""
    group, own = parts[0][1].group, [part.detach().view(torch.uint8) for part, _ in parts]
    mine = torch.cat(own)
    everyone = mine.new_empty(group.size(), len(mine))
    with stage(f"gather: {name}"):
        dist.all_gather_into_tensor(everyone.view(-1), mine, group=group)
    columns = everyone.split([len(part) for part in own], dim=1)
    flat = (column.clone(memory_format=torch.contiguous_format).view(-1) for column in columns)
    return [x.view(part.dtype)[: math.prod(s.shape)].view(s.shape) for x, (part, s) in zip(flat, parts, strict=True)]


def gather(parameters: Iterable[Any], name: str) -> None:
    by_group = defaultdict(list)
    for parameter in parameters:
        if (own := slice_of(parameter)) and not hasattr(parameter, "resting_data"):
            by_group[own.group].append(parameter)
    for members in by_group.values():
        for parameter, whole in zip(members, assemble([(p.data, p.resting_slice) for p in members], name), strict=True):
            swap_in(parameter, whole)


def swap_in(parameter: Any, whole: Tensor) -> None:
    """Until `release`. What autograd has saved is the parameter, so it follows both."""
    parameter.resting_data, parameter.data = parameter.data, whole


def release(parameters: Iterable[Any]) -> None:
    for parameter in parameters:
        if hasattr(parameter, "resting_data"):
            parameter.data = vars(parameter).pop("resting_data")


@contextmanager
def gathered(parameters: list[nn.Parameter], name: str) -> Iterator[None]:
    gather(parameters, name)
    try:
        yield
    finally:
        release(parameters)
