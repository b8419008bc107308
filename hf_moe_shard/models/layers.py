"""Putting our kernels under a stock model's routers, norms, dropout and dense layers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..experts import Experts, Linear, Lora
from ..experts.derived import Mixin, adopt
from ..experts.linear import linear
from ..experts.rowwise import FrozenRMSNorm, drop
from ..formats import float_weight
from .attention import adopt_attention
from .loss import Head
from .structure import routers_of


def adopt_layers(model: Any) -> None:
    head = model.get_output_embeddings()
    plain_norms: dict[tuple, bool] = {}
    for name, module in model.named_modules():
        if type(module) is nn.Linear:
            (Head if module is head else Linear).adopt(module).path = name
        elif type(module) is nn.Dropout and not module.inplace:
            adopt(module, Dropout)
        elif Experts.fits(module):
            Experts.adopt(module).path = name
        elif type(module).__name__.endswith("Norm") and hasattr(module, "variance_epsilon"):
            kind = type(module), repr(module), tuple((name, p.shape) for name, p in module.named_parameters())
            if kind not in plain_norms:
                plain_norms[kind] = _is_plain_norm(module)
            if plain_norms[kind]:
                adopt(module, RMSNorm)
    adopt_attention(model)
    for router in routers_of(model).values():
        if not isinstance(router, Linear):
            adopt(router, Router)


class Router(Mixin, nn.Module):
    """The family's own routing, with its one `F.linear` run by our kernel where that adds an adapter or saves time."""

    def forward(
        self, x: Tensor, *args: Any, adapters: Mapping[str, Sequence[Lora]] | None = None, **kwargs: Any
    ) -> Any:
        # Without bf16 instructions, torch takes longer over this small product's gradient than we do over attention.
        if not adapters and not (x.is_cpu and torch.is_grad_enabled()):
            return super().forward(x, *args, **kwargs)
        mode = _OurLinear((adapters or {}).get("weight", ()))
        with mode:
            out = super().forward(x, *args, **kwargs)
        if adapters and mode.calls != 1:
            raise NotImplementedError(f"{type(self).__name__} is not one linear map, so it cannot take an adapter")
        return out


class _OurLinear(TorchFunctionMode):
    def __init__(self, adapters: Sequence[Lora]) -> None:
        super().__init__()
        self.adapters, self.calls = adapters, 0

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return (self._linear if function is F.linear else function)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self.calls += 1
        return linear(input, float_weight(weight), bias, self.adapters)


class Dropout(Mixin, nn.Module):
    p: float

    def forward(self, input: Tensor) -> Tensor:
        return drop(input, self.p) if self.training else input


class RMSNorm(Mixin, nn.Module):
    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.weight.dtype != hidden_states.dtype or (self.weight.requires_grad and torch.is_grad_enabled()):
            return super().forward(hidden_states)
        # Reshaped out here, since some routers add their jitter in place.
        return FrozenRMSNorm.apply(hidden_states.flatten(0, -2), self.weight, self.variance_epsilon).view(
            hidden_states.shape
        )


def _is_plain_norm(module: Any) -> bool:
    """Classes of this name also gate, group, or add one to the weight, so try it."""
    shapes = {name: value.shape for name, value in module.state_dict().items()}
    takes_x_alone = len(inspect.signature(module.forward).parameters) == 1
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or not takes_x_alone:
        return False
    steps = torch.arange(shapes["weight"][0], dtype=torch.float32, device="cpu")
    x = torch.stack([steps.sin() * steps, (steps.sin() + 1) * 1e-3])[None]
    expected = F.rms_norm(x, steps.shape, steps.cos(), module.variance_epsilon)
    found = torch.func.functional_call(module, {"weight": steps.cos()}, x)
    return torch.allclose(found, expected, rtol=1e-4, atol=1e-6)
