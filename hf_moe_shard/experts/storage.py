"""Modules whose matrices may be packed."""

from typing import Any

import torch
from torch import Tensor, nn

from ..formats import Format, PackedFormat, Shape, Weight
from ..upstream.transformers import IS_INITIALIZED
from .derived import Mixin


class Stored(Mixin, nn.Module):
    """Each matrix stays a parameter under its stock name; `layouts` says how to read it."""

    layouts: dict[str, tuple[Format, Shape]]
    rank = 3
    """How many dimensions its matrices have in the stock model."""

    path = ""
    """Its name in the model, for errors."""
    stage = "layer"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except Exception as error:
            # A note, so that whoever catches running out of memory still can.
            error.add_note(f"{self.stage}: this was raised in {self.path}")
            raise

    def stored(self, name: str) -> Weight:
        format, shape = self.layouts[name]
        return Weight(format, getattr(self, name), shape)

    def is_packed(self, name: str) -> bool:
        return isinstance(self.layouts[name][0], PackedFormat)

    def store(self, name: str, format: Format, data: Tensor) -> None:
        self.layouts[name] = format, self.layouts[name][1]
        parameter = nn.Parameter(data, requires_grad=data.is_floating_point())
        IS_INITIALIZED.set(parameter, True)
        setattr(self, name, parameter)

    def reserve(self, name: str, format: PackedFormat) -> None:
        """Swap a matrix for a placeholder of its packed size."""
        shape = self.layouts[name][1]
        # A dense layer's bytes are flat, so that an engine can split the first dimension.
        size = (*shape[: self.rank - 2], format.expert_bytes(shape))
        self.store(name, format, torch.empty(size, dtype=torch.uint8, device="meta"))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={format.name}{list(shape)}" for name, (format, shape) in self.layouts.items())
