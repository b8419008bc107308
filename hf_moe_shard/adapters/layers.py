"""PEFT layers that hand their factors, unmerged, to the layer they wrap."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from ..experts import Experts, Lora, Stored
from ..models.structure import stock_name
from ..parallel import local_shape
from ..upstream import peft
from .config import changed

FILLED_FROM_FILE = "_filled_from_file"
"""Set on a config while its adapter is attached only to be overwritten."""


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

    def extra_repr(self) -> str:
        return str(list(self.weight.shape))


def stock_layout(factors: Tensor, is_a: bool) -> Tensor:
    # B as a plain transpose, which torch copies in cache-sized blocks.
    return factors.flatten(0, 1) if is_a else factors.flatten(1).T.contiguous().view(factors.shape[1], -1)


def expert_factors(model: nn.Module) -> dict[str, ExpertFactor]:
    """The expert factors of all adapters, by parameter name."""
    return {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, ExpertFactor)}


def adapted_layers(model: nn.Module, adapter: str) -> Iterator[tuple[str, Any]]:
    """Each LoRA layer of `adapter`, under the stock name of the matrix that it adapts."""
    for name, layer in model.named_modules():
        if isinstance(layer, lora.LoraLayer) and adapter in layer.lora_A:
            yield f"{stock_name(name)}.{getattr(layer, 'parameter_name', 'weight')}", layer


def active_factors(layer: lora.LoraLayer) -> list[Lora]:
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    if layer.disable_adapters or layer.merged:
        return []
    return [factors(layer, name) for name in layer.active_adapters if name in layer.lora_A]


def factors(layer: lora.LoraLayer, name: str) -> Lora:
    dropout = layer.lora_dropout[name]
    rate = vars(dropout).get("p", 0.0) if dropout.training else 0.0
    return Lora(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], rate)


def is_plain(layer: Any) -> bool:
    """Whether `factors` is all that the layer adds."""
    return isinstance(layer, Linear | ParamWrapper) and not layer.lora_variant and not any(layer.lora_bias.values())


def is_packed(layer: Any) -> bool:
    """Whether this is a LoRA layer on a packed matrix."""
    base = layer.get_base_layer() if isinstance(layer, lora.LoraLayer) else None
    return isinstance(base, Stored) and base.is_packed(getattr(layer, "parameter_name", "weight"))


class Linear(lora.Linear):
    @property
    def can_chunk(self) -> bool:
        return getattr(self.base_layer, "can_chunk", False) and is_plain(self)

    def plain_parts(self) -> tuple[nn.Module | None, Sequence[Lora]]:
        return (self.base_layer, active_factors(self)) if is_plain(self) else (None, ())

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs.keys() - {"objective"} or not is_plain(self):
            return super().forward(x, *args, **kwargs)
        return self.base_layer(x, active_factors(self), **kwargs)


class ParamWrapper(lora.ParamWrapper):
    """Adapts one matrix of an experts module, or a router. PEFT recognises these layers by this class name."""

    def __init__(self, base_layer: nn.Module, adapter_name: str, config: LoraConfig, **kwargs: Any) -> None:
        super().__init__(base_layer, adapter_name, config=changed(config, lora_dropout=0.0), **kwargs)
        self._set_dropout(adapter_name, config)

    @peft.IN_OUT_FEATURES.override
    def features(self, stock: Callable, module: nn.Module) -> tuple[int, ...]:
        self.num_experts = module.total_experts if isinstance(module, Experts) else 1
        peft.PARAMETER_NDIM.set(self, 3 if isinstance(module, Experts) else 2)
        if not isinstance(module, Experts):
            return local_shape(self.get_param())[::-1]
        shape = module.layouts[self.parameter_name][1]
        # PEFT takes the stored order, and swaps it unless the family is transposed.
        return (shape.inputs, shape.outputs) if module.is_transposed else (shape.outputs, shape.inputs)

    def update_layer(self, adapter_name: str, r: int, lora_alpha: float, config: LoraConfig, **kwargs: Any) -> None:
        base = self.get_base_layer()
        # Drawing every expert's start, as stock does, makes a seeded run the same on any layout of ranks.
        skips_start = isinstance(base, Experts) and getattr(config, FILLED_FROM_FILE, False)
        with torch.device("meta") if skips_start else nullcontext():
            super().update_layer(adapter_name, r, lora_alpha, changed(config, lora_dropout=0.0), **kwargs)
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
        peft.CHECK_FORWARD_ARGS.of(self)(x, *args, **kwargs)
        if active := active_factors(self):
            adapters = {**(adapters or {}), self.parameter_name: active}
        return self.base_layer(x, *args, adapters=adapters or {}, **kwargs)

    def get_delta_weight(self, adapter_name: str, *args: Any, **kwargs: Any) -> Tensor:
        a, b, scale, _ = factors(self, adapter_name)
        delta = b.float() @ a.float() * scale
        return delta.mT if getattr(self.get_base_layer(), "is_transposed", False) else delta
