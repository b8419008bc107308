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
from .recurrent import Recurrent
from .rotary_attention import CLASSES, RotaryAttention
from .structure import routers_of

_RENORMALIZING = ("Qwen3MoeTopKRouter", "Qwen3NextTopKRouter", "Qwen3_5MoeTopKRouter", "Qwen3VLMoeTextTopKRouter")
"""Routers that take a softmax, then the top k, and then, unless `norm_topk_prob` is off, scale those to sum to 1."""
_NORMS = ("RMSNorm", "RMSNormGated", "SwitchTransformersLayerNorm")


def adopt_layers(model: Any) -> None:
    head = model.get_output_embeddings()
    norms: dict[tuple, Any] = {}
    for name, module in model.named_modules():
        if type(module) is nn.Linear:
            (Head if module is head else Linear).adopt(module).path = name
        elif type(module) is nn.Dropout and not module.inplace:
            adopt(module, Dropout)
        elif Experts.fits(module):
            Experts.adopt(module).path = name
        elif type(module).__name__ in CLASSES:
            adopt(module, RotaryAttention)
        elif Recurrent.fits(module):
            adopt(module, Recurrent)
        elif type(module).__name__.endswith(_NORMS) and type(module) is not nn.RMSNorm and _epsilon(module):
            settings = [value for key, value in vars(module).items() if not key.startswith("_")]
            kind = type(module), repr(settings), tuple((name, p.shape) for name, p in module.named_parameters())
            if kind not in norms:
                norms[kind] = _mixin_for_norm(module)
            if norms[kind]:
                adopt(module, norms[kind])
    adopt_attention(model)
    for router in routers_of(model).values():
        if not isinstance(router, Linear):
            adopt(router, Router)


class Router(Mixin, nn.Module):
    """The family's own routing, with its one `F.linear` run by our kernel where that adds an adapter or saves time."""

    weight: nn.Parameter
    top_k: int

    def forward(
        self, x: Tensor, *args: Any, adapters: Mapping[str, Sequence[Lora]] | None = None, **kwargs: Any
    ) -> Any:
        if not x.is_cpu and self.stock_class.__name__ in _RENORMALIZING and getattr(self, "norm_topk_prob", True):
            # That is a softmax over the top k, which takes a third of the launches.
            logits = linear(x.flatten(0, -2), float_weight(self.weight), None, (adapters or {}).get("weight", ()))
            top, choices = logits.topk(self.top_k)
            return logits, top.softmax(-1, logits.dtype), choices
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


class _Norm(Mixin, nn.Module):
    """An RMS norm, on our kernel while its weight is frozen."""

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        weight = getattr(self, "weight", None)
        weight = hidden_states.new_ones(hidden_states.shape[-1]) if weight is None else weight
        if weight.dtype != hidden_states.dtype or (weight.requires_grad and torch.is_grad_enabled()):
            return super().forward(hidden_states, *([] if gate is None else [gate]))
        # Reshaped out here, since some routers add their jitter in place.
        out = FrozenRMSNorm.apply(hidden_states.flatten(0, -2), self.gain(weight), _epsilon(self)).view_as(
            hidden_states
        )
        return out if gate is None else (out * F.silu(gate)).to(out.dtype)

    @staticmethod
    def gain(weight: Tensor) -> Tensor:
        return weight


class RMSNorm(_Norm):
    weight: nn.Parameter
    variance_epsilon: float

    def frozen_gain(self) -> Tensor | None:
        return None if (weight := self.weight).requires_grad and torch.is_grad_enabled() else weight


class OffsetRMSNorm(_Norm):
    """Its weight is centred on zero, as in Qwen3.5."""

    @staticmethod
    def gain(weight: Tensor) -> Tensor:
        return weight.float() + 1


def _epsilon(norm: nn.Module) -> Any:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _mixin_for_norm(module: Any) -> type[_Norm] | None:
    """Classes of this name also group, centre, or gate in other ways, so try it."""
    shapes = {name: value.shape for name, value in module.state_dict().items()}
    inputs, shape = list(inspect.signature(module.forward).parameters), shapes.get("weight", (64,))
    if shapes.keys() - {"weight"} or len(shape) != 1 or inputs[1:] not in ([], ["gate"]):
        return None
    steps = torch.arange(shape[0], dtype=torch.float32, device="cpu")
    x = torch.stack([steps.sin() * steps, (steps.sin() + 1) * 1e-3])[None]
    weight, gate = steps.cos() if shapes else torch.ones_like(steps), [x.cos() * 3] * len(inputs[1:])
    found = torch.func.functional_call(module, dict.fromkeys(shapes, weight), (x, *gate))
    unit = F.rms_norm(x, steps.shape, None, _epsilon(module)) * (F.silu(gate[0]) if gate else 1)
    fits = (kind for kind in (RMSNorm, OffsetRMSNorm) if torch.allclose(found, unit * kind.gain(weight), 1e-4, 1e-6))
    return next(fits, None)
