"""PEFT layers that hand their factors, unmerged, to the layer they wrap."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from ..experts import Experts, Lora
from ..parallel import local_shape

FILLED_FROM_FILE = "_filled_from_file"
"""Set on a config while its adapter is attached only to be overwritten."""
SHARDED_MERGE = "A sharded model cannot be merged in place: save the adapter and run hf-moe-shard merge"


class ExpertFactor(nn.Module):
    """A or B for each expert that this rank owns: `[E, r, K]` or `[E, N, r]`."""

    def __init__(self, stock: Tensor, is_a: bool, experts: Experts) -> None:
        super().__init__()
        self.is_a, self.total_experts, self.share = is_a, experts.total_experts, experts.share
        self.stock_shape, start = stock.shape, self.from_stock(stock.detach())
        if stock.is_meta:
            own = start.new_empty(self.share.slots, *start.shape[1:], device=next(experts.parameters()).device)
        else:
            own = self.share.take(start)
        self.weight = nn.Parameter(own, stock.requires_grad)

    def from_stock(self, stock: Tensor) -> Tensor:
        """Stock PEFT has A as `[E·r, K]` with the expert slowest, and B as `[N, r·E]` with the expert fastest."""
        if self.is_a:
            return stock.unflatten(0, (self.total_experts, -1))
        return stock.unflatten(1, (-1, self.total_experts)).permute(2, 0, 1)

    def to_stock(self, factors: Tensor) -> Tensor:
        return stock_layout(factors, self.is_a)

    def extra_repr(self) -> str:
        return str(list(self.weight.shape))


def stock_layout(factors: Tensor, is_a: bool) -> Tensor:
    # B as a plain transpose, which torch copies in cache-sized blocks.
    return factors.flatten(0, 1) if is_a else factors.flatten(1).T.contiguous().view(factors.shape[1], -1)


def active_factors(layer: lora.LoraLayer) -> list[Lora]:
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    if layer.disable_adapters or layer.merged:
        return []
    return [factors(layer, name) for name in layer.active_adapters if name in layer.lora_A]


def factors(layer: lora.LoraLayer, name: str) -> Lora:
    dropout = layer.lora_dropout[name]
    rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    return Lora(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], rate)


def is_plain(layer: Any) -> bool:
    """Whether `factors` is all that the layer adds."""
    return isinstance(layer, Linear | ParamWrapper) and not layer.lora_variant and not any(layer.lora_bias.values())


def refuse_packed_merge(layer: Any, attribute: str) -> None:
    base = layer.get_base_layer()
    if local_shape(getattr(base, attribute)) != getattr(base, attribute).shape or getattr(base, "exchange", None):
        raise ValueError(SHARDED_MERGE)
    if hasattr(base, "layouts") and base.is_packed(attribute):
        raise ValueError("An adapter cannot be merged into packed weights in place; use merge_and_unload()")


class Linear(lora.Linear):
    @property
    def can_chunk(self) -> bool:
        return getattr(self.base_layer, "can_chunk", False) and is_plain(self)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs.keys() - {"objective"} or not is_plain(self):
            return super().forward(x, *args, **kwargs)
        return self.base_layer(x, active_factors(self), **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        refuse_packed_merge(self, "weight")
        super().merge(*args, **kwargs)


class ParamWrapper(lora.ParamWrapper):
    """Adapts one matrix of an experts module, or a router. PEFT recognises these layers by this class name."""

    def __init__(self, base_layer: nn.Module, adapter_name: str, config: LoraConfig, **kwargs: Any) -> None:
        super().__init__(base_layer, adapter_name, config=_without_dropout(config), **kwargs)
        self._set_dropout(adapter_name, config)

    def _get_in_out_features(self, module: nn.Module) -> tuple[int, int]:
        if not isinstance(module, Experts):
            self.num_experts, self._param_ndim = 1, 2
            outputs, inputs = local_shape(self.get_param())
            return inputs, outputs
        shape = module.layouts[self.parameter_name][1]
        self.num_experts, self._param_ndim = module.total_experts, 3
        # PEFT takes the stored order, and swaps it unless the family is transposed.
        return (shape.inputs, shape.outputs) if module.is_transposed else (shape.outputs, shape.inputs)

    def update_layer(self, adapter_name: str, r: int, lora_alpha: float, config: LoraConfig, **kwargs: Any) -> None:
        base = self.get_base_layer()
        # Drawing every expert's start, as stock does, makes a seeded run the same on any layout of ranks.
        skips_start = isinstance(base, Experts) and getattr(config, FILLED_FROM_FILE, False)
        with torch.device("meta") if skips_start else nullcontext():
            super().update_layer(adapter_name, r, lora_alpha, _without_dropout(config), **kwargs)
        self._set_dropout(adapter_name, config)
        if isinstance(base, Experts):
            for side in (self.lora_A, self.lora_B):
                side[adapter_name] = ExpertFactor(side[adapter_name].weight, side is self.lora_A, base)

    def _set_dropout(self, adapter_name: str, config: LoraConfig) -> None:
        if config.lora_dropout:
            self.lora_dropout[adapter_name] = nn.Dropout(config.lora_dropout)

    def forward(
        self, x: Tensor, *args: Any, adapters: Mapping[str, Sequence[Lora]] | None = None, **kwargs: Any
    ) -> Any:
        self._check_forward_args(x, *args, **kwargs)
        if active := active_factors(self):
            adapters = {**(adapters or {}), self.parameter_name: active}
        return self.base_layer(x, *args, adapters=adapters or {}, **kwargs)

    def get_delta_weight(self, adapter_name: str, *args: Any, **kwargs: Any) -> Tensor:
        a, b, scale, _ = factors(self, adapter_name)
        delta = b.float() @ a.float() * scale
        return delta.mT if getattr(self.get_base_layer(), "is_transposed", False) else delta

    def merge(self, *args: Any, **kwargs: Any) -> None:
        refuse_packed_merge(self, self.parameter_name)
        super().merge(*args, **kwargs)


def _without_dropout(config: LoraConfig) -> LoraConfig:
    config = copy.copy(config)
    config.lora_dropout = 0.0
    return config
