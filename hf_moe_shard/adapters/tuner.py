"""PEFT's LoRA tuner, for our models. It overrides private methods of `LoraModel`."""

from typing import Any

import torch
from peft import LoraConfig, LoraModel
from peft.tuners.tuners_utils import BaseTunerLayer, _maybe_include_all_linear_layers
from torch import Tensor, nn

from .. import experts
from ..models import MoeShardModel
from ..models.classifier import SequenceClassifier
from ..models.layers import Router
from ..parallel.resting import gathered
from . import layers
from .config import ExpertLoraConfig, check_targets, resolved, unsupported_feature
from .contract import adapted_layers
from .merging import Merger


class ExpertLoraModel(LoraModel):
    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        config = self.peft_config[adapter_name]
        if isinstance(config, ExpertLoraConfig):
            self.peft_config[adapter_name] = resolved(config, model)
        elif config.target_modules == "all-linear" and not config.target_parameters:
            raise ValueError("LoraConfig's 'all-linear' skips the experts of many families; use ExpertLoraConfig")
        if isinstance(model, SequenceClassifier):
            # Whatever the task type says, a new head is useless unless it trains and is saved.
            config = self.peft_config[adapter_name]
            config.task_type, config.modules_to_save = (
                "SEQ_CLS",
                [*dict.fromkeys([*(config.modules_to_save or ()), "score"])],
            )
        sharding = getattr(model, "sharding", None)
        if sharding and sharding.engine:
            raise RuntimeError("An adapter cannot be added once a trainer has taken a sharded model: add it before")
        if sharding and ((feature := unsupported_feature(config)) or config.trainable_token_indices):
            raise ValueError(f"{feature or 'trainable_token_indices'} is not supported on a sharded model")
        # PEFT copies the modules to save, so those alone must be whole.
        saved_whole = tuple(config.modules_to_save or ())
        copied = [
            p for name, module in model.named_modules() if name.endswith(saved_whole) for p in module.parameters()
        ]
        with gathered(copied, "modules_to_save"):
            super().inject_adapter(model, adapter_name, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """PEFT calls the model's `forward` directly, which would skip an engine's hooks."""
        return self.model(*args, **kwargs)

    def _cast_adapter_dtype(self, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        super()._cast_adapter_dtype(adapter_name, autocast_adapter_dtype)
        if not autocast_adapter_dtype:
            # PEFT gives a factor its base weight's dtype, and a packed weight has none.
            cast_packed_factors(self.model, adapter_name, self.model.dtype)

    def _prepare_model(self, peft_config: LoraConfig, model: nn.Module) -> None:
        """Runs once PEFT has filled in and renamed the targets, and before it attaches any."""
        check_targets(_maybe_include_all_linear_layers(peft_config, model), model)

    @staticmethod
    def _create_new_module(lora_config: LoraConfig, adapter_name: str, target: nn.Module, **kwargs: Any) -> nn.Module:
        base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
        parameter = kwargs["parameter_name"]
        if (isinstance(base, experts.Experts) and parameter) or (isinstance(base, Router) and parameter == "weight"):
            return layers.ParamWrapper(target, adapter_name, config=lora_config, **kwargs)
        if isinstance(base, experts.Linear) and not lora_config._custom_modules:
            return layers.Linear(target, adapter_name, config=lora_config, **kwargs)
        return LoraModel._create_new_module(lora_config, adapter_name, target, **kwargs)

    def merge_and_unload(
        self, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> nn.Module:
        """A float model, whatever the base's format, which saves as a stock checkpoint."""
        merger = Merger(self, adapter_names)
        merger.merge(merger.model)
        return merger.finish()

    def merge_adapter(self, *args: Any, **kwargs: Any) -> None:
        for layer in self.model.modules():
            # Before any layer has been merged.
            if isinstance(layer, layers.Linear | layers.ParamWrapper):
                layers.refuse_packed_merge(layer, getattr(layer, "parameter_name", "weight"))
        super().merge_adapter(*args, **kwargs)

    def add_weighted_adapter(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Use model.base_model.set_adapter([...]) to run several expert adapters together")


class LoraDispatch(LoraModel):
    """Stands where PEFT looks up its LoRA tuner. Any model but ours gets the stock one."""

    def __new__(cls, model: nn.Module, config: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        ours = any(isinstance(module, MoeShardModel) for module in model.modules())
        if not ours and isinstance(config[adapter_name] if isinstance(config, dict) else config, ExpertLoraConfig):
            raise ValueError(
                "ExpertLoraConfig needs a model loaded with "
                "AutoModelForCausalLM.from_pretrained(repo, config=MoeShardConfig.from_pretrained(repo))"
            )
        return (ExpertLoraModel if ours else LoraModel)(model, config, adapter_name, *args, **kwargs)

    @classmethod
    def _get_adapter_state_dict(cls, model: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = super()._get_adapter_state_dict(model, *args, **kwargs)
        for name, factor in expert_factors(model).items():
            if isinstance(state.get(name), Tensor):
                if state[name].dim() != 3 or len(state[name]) != factor.total_experts:
                    raise RuntimeError(f"{name} is sharded: call save_pretrained, on every rank, to get the adapter")
                state[name] = factor.to_stock(state[name])
        return state

    @classmethod
    def _remap_adapter_state_dict_for_load(cls, model: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        state = super()._remap_adapter_state_dict_for_load(model, *args, **kwargs)
        for name, factor in expert_factors(model).items():
            if name in state:
                state[name] = factor.share.take(factor.from_stock(state[name]))
        return state


def expert_factors(model: nn.Module) -> dict[str, layers.ExpertFactor]:
    """By parameter name."""
    return {
        f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, layers.ExpertFactor)
    }


def cast_packed_factors(model: nn.Module, adapter: str, dtype: torch.dtype) -> None:
    for name, layer in adapted_layers(model, adapter):
        base = layer.get_base_layer()
        if isinstance(base, experts.Stored) and base.is_packed(name.rpartition(".")[2]):
            layer.lora_A[adapter].to(dtype)
            layer.lora_B[adapter].to(dtype)
