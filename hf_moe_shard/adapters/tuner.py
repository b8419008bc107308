"""PEFT's LoRA tuner, for our models."""

from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, LoraModel
from torch import Tensor, nn

from .. import experts
from ..models import MoeShardModel, SequenceClassifier
from ..models.layers import Router
from ..parallel.offload import OffloadedExperts
from ..parallel.resting import gathered
from ..parallel.tensors import under_adapters
from ..upstream import peft
from . import layers
from .config import ExpertLoraConfig, changed, check_targets, resolved, sparing_towers, unsupported_feature
from .merging import Merger, check_mergeable
from .weighted import add_weighted


def holds_our_model(model: nn.Module) -> bool:
    return any(isinstance(module, MoeShardModel) for module in model.modules())


class ExpertLoraModel(LoraModel):
    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        config = self.peft_config[adapter_name]
        if not hasattr(config, layers.FILLED_FROM_FILE):
            config = self.peft_config[adapter_name] = sparing_towers(config, model)
        if isinstance(config, ExpertLoraConfig):
            config = self.peft_config[adapter_name] = resolved(config, model)
        elif config.target_modules == "all-linear" and not config.target_parameters:
            raise ValueError("LoraConfig's 'all-linear' skips the experts of many families; use ExpertLoraConfig")
        if isinstance(model, SequenceClassifier):
            # Whatever the task type says, a new head is useless unless it trains and is saved.
            config.task_type, config.modules_to_save = "SEQ_CLS", sorted({*(config.modules_to_save or ()), "score"})
        sharding = getattr(model, "sharding", None)
        if sharding and sharding.engine:
            raise RuntimeError("An adapter cannot be added once a trainer has taken a sharded model: add it before")
        if sharding and ((feature := unsupported_feature(config)) or config.trainable_token_indices):
            raise ValueError(f"{feature or 'trainable_token_indices'} is not supported on a sharded model")
        # PEFT takes an `mlp.up_proj` that has an adapter already for a matrix of experts, so it sees those names later.
        wrapped = [name for name, module in model.named_modules() if isinstance(module, layers.Linear)]
        given = config.target_modules if isinstance(config.target_modules, set) else set()
        self.later = {target for target in given if "." in target and any(name.endswith(target) for name in wrapped)}
        if self.later:
            self.peft_config[adapter_name] = changed(config, target_modules=given - self.later)
        # PEFT copies the modules to save, so those alone must be whole.
        copied = [m for name, m in model.named_modules() if name.endswith(tuple(config.modules_to_save or ()))]
        with gathered([parameter for module in copied for parameter in module.parameters()], "modules_to_save"):
            super().inject_adapter(model, adapter_name, *args, **kwargs)
        for _, layer in layers.adapted_layers(model, adapter_name):
            # PEFT puts a factor beside its base weight, which may be offloaded.
            if isinstance(layer.get_base_layer(), OffloadedExperts) and not layer.lora_A[adapter_name].weight.is_meta:
                layer.to(model.device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """PEFT calls the model's `forward` directly, which would skip an engine's hooks."""
        return self.model(*args, **kwargs)

    def merge_and_unload(
        self, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> nn.Module:
        """A float model, whatever the base's format, which saves as a stock checkpoint. Every merge is a safe one."""
        merger = Merger(self, adapter_names)
        merger.merge(merger.model, progressbar)
        return merger.finish()

    def merge_adapter(self, *args: Any, **kwargs: Any) -> None:
        check_mergeable(self.model)
        if any(layers.is_packed(layer) for layer in self.model.modules()):
            raise ValueError("An adapter cannot be merged into packed weights in place; use merge_and_unload()")
        super().merge_adapter(*args, **kwargs)

    def add_weighted_adapter(self, adapters: list[str], *args: Any, **kwargs: Any) -> None:
        if getattr(self.model, "sharding", None):
            raise ValueError("add_weighted_adapter needs an unsharded model: combine there, save, and load the result")
        if any(config.target_parameters for name, config in self.peft_config.items() if name in adapters):
            return add_weighted(self, adapters, *args, **kwargs)
        return super().add_weighted_adapter(adapters, *args, **kwargs)

    @peft.PREPARE_MODEL.override
    def check(self, stock: Callable, config: LoraConfig, model: nn.Module) -> None:
        """Runs once PEFT has filled in and renamed the targets, and before it attaches any."""
        config.target_modules = config.target_modules | self.later if self.later else config.target_modules
        check_targets(peft.EXPAND_ALL_LINEAR(config, model), model)

    @peft.CREATE_LAYER.override
    def create_layer(self, stock: Callable, config: LoraConfig, name: str, target: Any, **kwargs: Any) -> nn.Module:
        base, parameter = under_adapters(target), kwargs["parameter_name"]
        if (isinstance(base, experts.Experts) and parameter) or (isinstance(base, Router) and parameter == "weight"):
            return layers.ParamWrapper(target, name, config=config, **kwargs)
        if isinstance(base, experts.Linear) and not peft.CUSTOM_LAYERS.of(config):
            return layers.Linear(target, name, config=config, **kwargs)
        return stock(config, name, target, **kwargs)

    @peft.CAST_ADAPTER_DTYPE.override
    def cast(self, stock: Callable, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        stock(adapter_name, autocast_adapter_dtype)
        if not autocast_adapter_dtype:
            # PEFT gives a factor its base weight's dtype, and a packed weight has none.
            cast_packed_factors(self.model, adapter_name, self.model.dtype)


class LoraDispatch(LoraModel):
    """Stands where PEFT looks up its LoRA tuner, and picks ours or the stock one by the model."""

    def __new__(cls, model: nn.Module, config: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        if holds_our_model(model):
            return ExpertLoraModel(model, config, adapter_name, *args, **kwargs)
        if isinstance(config[adapter_name] if isinstance(config, dict) else config, ExpertLoraConfig):
            raise ValueError(
                "ExpertLoraConfig needs a model loaded with "
                "AutoModelForCausalLM.from_pretrained(repo, config=MoeShardConfig.from_pretrained(repo))"
            )
        return LoraModel(model, config, adapter_name, *args, **kwargs)

    @peft.GET_STATE_DICT.override
    @classmethod
    def state_in_stock_layout(cls, stock: Callable, model: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = stock(model, *args, **kwargs)
        for name, factor in layers.expert_factors(model).items():
            if isinstance(state.get(name), Tensor):
                if state[name].dim() != 3 or len(state[name]) != factor.total_experts:
                    raise RuntimeError(f"{name} is sharded: call save_pretrained, on every rank, to get the adapter")
                state[name] = layers.stock_layout(state[name], factor.is_a)
        return state

    @peft.REMAP_STATE_DICT.override
    @classmethod
    def state_in_our_layout(cls, stock: Callable, model: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        state, factors = stock(model, *args, **kwargs), layers.expert_factors(model)
        return state | {name: f.share.take(f.from_stock(state[name])) for name, f in factors.items() if name in state}


def cast_packed_factors(model: nn.Module, adapter: str, dtype: torch.dtype) -> None:
    for _, layer in layers.adapted_layers(model, adapter):
        for side in (layer.lora_A, layer.lora_B) if layers.is_packed(layer) else ():
            side[adapter].to(dtype)
