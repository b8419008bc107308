"""What may have been done to a model that a cache, or a step that runs no module, would miss."""

from typing import Any

import torch
from peft import PEFT_TYPE_TO_TUNER_MAPPING, AdaLoraModel, LoraModel

from ..parallel.tensors import resident
from ..upstream.torch import FORWARD_HOOKS, GLOBAL_FORWARD_HOOKS, VERSION

_HARMLESS = ("hf_moe_shard.", "transformers.", "trl.")
"""Their hooks record outputs or act in training."""


def uncachable_adapter(model: Any) -> str | None:
    """The name of a PEFT method in `model` that does more than replace layers, as a learned prompt does."""
    for config in getattr(model, "peft_config", {}).values():
        if PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type].forward not in (LoraModel.forward, AdaLoraModel.forward):
            return config.peft_type.value
    return None


def invocation_tokens(model: Any) -> list[int]:
    """The tokens that switch on the active adapter, if it is an activated LoRA (aLoRA)."""
    return list(getattr(getattr(model, "active_peft_config", None), "alora_invocation_tokens", None) or ())


def foreign_code(model: Any) -> list[int]:
    """The ids of other people's hooks and replaced forwards."""
    found = [hook for hooks in GLOBAL_FORWARD_HOOKS for hook in hooks.of(torch.nn.modules.module).values()]
    for module in model.modules():
        found += [hook for hooks in FORWARD_HOOKS for hook in hooks.of(module).values()]
        found += [module.forward] if "forward" in vars(module) else []
    return [id(function) for function in found if not author(function).startswith(_HARMLESS)]


def author(function: Any) -> str:
    """The module that a function was written in. A wrapper copies `__module__` from what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


def fingerprint(model: Any) -> tuple:
    """A value that changes when this rank's weights, the active adapters or the hooks do."""
    versions, samples = [], []
    for name, parameter in model.named_parameters():
        values = resident(parameter)
        versions.append((values.data_ptr(), 0 if values.is_inference() else VERSION.of(values)))
        # A write through `.data` leaves the version as it was. Sampling the frozen matrices too would page them all in.
        small = parameter.requires_grad or ".lora_" in name or (parameter.dim() == 1 and values.is_floating_point())
        if small and not values.is_meta:
            samples.append(values.reshape(-1)[:: max(1, values.numel() // 61)].float().sum().cpu())
    adapters = [
        (module.active_adapters, module.disable_adapters, getattr(module, "merged", 0), getattr(module, "scaling", 0))
        for module in model.modules()
        if hasattr(module, "adapter_layer_names")
    ]
    return versions, repr(adapters), foreign_code(model), samples and torch.stack(samples).numpy().tobytes()
