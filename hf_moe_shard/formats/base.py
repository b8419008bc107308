"""What a weight format is.

Shape letters, here and in every folder above:
E experts, N output width, K input width, T tokens, C experts chosen per token, R rows sorted by expert, r LoRA rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor


class Shape(NamedTuple):
    """The shape that a stack of weights decodes to."""

    experts: int
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Format(ABC):
    """How a stack of matrices is stored: in one tensor, with the expert on its first dimension."""

    name: ClassVar[str]

    @abstractmethod
    def decode(self, data: Tensor, shape: Shape) -> Tensor:
        """The values of `data`, `[E, N, K]`, unrounded. This is the reference for every kernel."""

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}


@dataclass(frozen=True)
class PackedFormat(Format):
    """A format that keeps each expert, scales included, as one run of bytes.

    No dtype cast can narrow such scales, no optimizer can train them, and an engine gathers one tensor per weight.
    """

    by_rows: ClassVar[bool] = False
    """Each row is a run of bytes of its own, so rows can be picked or reordered without decoding."""

    @abstractmethod
    def expert_bytes(self, shape: Shape) -> int:
        """The length of one expert's run. Raises ValueError if the format cannot hold this shape."""

    def pack(self, values: Tensor) -> Tensor:
        """Quantize `[E, N, K]` to uint8 `[E, expert_bytes]`. Each expert's bytes depend on that expert alone."""
        raise NotImplementedError(f"{self.name} weights can be read from a checkpoint but not made")

    def join(self, matrices: Sequence[Tensor], shape: Shape) -> Tensor:
        """The bytes of one matrix made of these, one above another. Each has `shape`."""
        return torch.cat(list(matrices))


class Weight(NamedTuple):
    """A stack of matrices as the kernels take it. `data` may leave out the expert dimension when there is one."""

    format: Format
    data: Tensor
    shape: Shape

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.format.decode(self.data, self.shape).to(dtype)

    def expert(self, index: int) -> "Weight":
        data = self.data if self.shape.experts == 1 else self.data[index]
        return Weight(self.format, data, self.shape._replace(experts=1))
