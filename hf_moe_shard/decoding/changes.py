"""What may have been done to a model that a cache, or a step that runs no module, would miss."""

from typing import Any

import torch
from torch.nn.modules import module as hook_registry

_HARMLESS = ("hf_moe_shard.", "transformers.", "trl.")
"""Their hooks record outputs or act in training."""


def learns_a_prompt(model: Any) -> bool:
    return any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())


def foreign_code(model: Any) -> list[int]:
    """The ids of other people's hooks and replaced forwards."""
    found = [*hook_registry._global_forward_pre_hooks.values(), *hook_registry._global_forward_hooks.values()]
    for module in model.modules():
        found += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        found += [module.forward] if "forward" in vars(module) else []
    return [id(function) for function in found if not _author(function).startswith(_HARMLESS)]


def _author(function: Any) -> str:
    # Not `__module__`, which a wrapper copies from what it wraps.
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


def fingerprint(model: Any) -> tuple:
    parameters = dict(model.named_parameters())
    adapters = [
        (m.active_adapters, m.disable_adapters, m.merged, dict(m.scaling))
        for m in model.modules()
        if hasattr(m, "lora_A")
    ]
    # A write through `.data` leaves the version as it was. Sampling the frozen matrices too would page them all in.
    small = (p for name, p in parameters.items() if p.requires_grad or ".lora_" in name or _is_vector(p))
    samples = [p.detach().view(-1)[:: max(1, p.numel() // 61)].sum().float().cpu() for p in small if not p.is_meta]
    versions = [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in parameters.values()]
    return versions, repr(adapters), foreign_code(model), samples and torch.stack(samples).numpy().tobytes()


def _is_vector(parameter: Any) -> bool:
    return parameter.dim() == 1 and parameter.is_floating_point()
