"""A dense layer: the case of one expert."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats import Float, Shape, Weight, float_weight
from .derived import adopt
from .grouped_linear import Lora, grouped_linear
from .storage import Stored


class Linear(Stored):
    weight: nn.Parameter
    bias: nn.Parameter | None
    rank = 2

    @classmethod
    def adopt(cls, module: nn.Linear) -> "Linear":
        linear = adopt(module, cls)
        linear.layouts = {"weight": (Float(), Shape(1, module.out_features, module.in_features))}
        return linear

    def stored(self, name: str = "weight") -> Weight:
        # A float head changes shape when the vocabulary is resized.
        return super().stored(name) if self.is_packed(name) else float_weight(self.weight)

    def plain_parts(self) -> tuple["Linear", Sequence[Lora]]:
        """The layer and adapters that calling this module would apply, for a caller that multiplies by itself."""
        return self, ()

    def forward(self, x: Tensor, adapters: Sequence[Lora] = ()) -> Tensor:
        return linear(x, self.stored(), self.bias, adapters)


def linear(x: Tensor, weight: Weight, bias: Tensor | None, adapters: Sequence[Lora] = ()) -> Tensor:
    # F.linear keeps a view of its weight for backward, which ZeRO-3 could not release.
    plain = not (x.is_cpu or adapters or hasattr(weight.data, "ds_id")) and isinstance(weight.format, Float)
    if plain and (x.dtype == weight.data.dtype or torch.is_autocast_enabled(x.device.type)):
        return F.linear(x, weight.data, bias)
    out = grouped_linear(x.reshape(-1, x.shape[-1]), weight, bias=bias, adapters=adapters)
    return out.view(*x.shape[:-1], weight.shape.outputs)
