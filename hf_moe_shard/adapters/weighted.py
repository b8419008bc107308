"""PEFT's `add_weighted_adapter` for adapters on experts, which it refuses itself."""

import math
from collections import defaultdict
from typing import Any

import torch

from .config import shortened, with_targets
from .layers import adapted_layers, factors
from .saving import beyond_plain_lora


@torch.no_grad()
def add_weighted(
    tuner: Any, adapters: list[str], weights: list[float], adapter_name: str, combination_type: str = "svd", **rest: Any
) -> None:
    """`cat` gives the weighted sum of the updates. `linear` sums the factors instead, as PEFT defines it."""
    if combination_type not in ("cat", "linear") or any(rest.values()):
        raise ValueError(f"Experts take combination_type 'cat' or 'linear' alone, not {[combination_type, *rest]}")
    if adapter_name in tuner.peft_config or not set(adapters) <= tuner.peft_config.keys():
        raise ValueError(f"{adapter_name!r} must be new, and {adapters} among the adapters {list(tuner.peft_config)}")
    terms = defaultdict(list)
    for name, weight in zip(adapters, weights, strict=True):
        if feature := beyond_plain_lora(tuner.model, name):
            raise ValueError(f"An adapter on experts can be combined only with plain LoRA, and not with {feature}")
        for matrix, layer in adapted_layers(tuner.model, name):
            a, b, scale, _ = factors(layer, name)
            root = math.sqrt(abs(weight * scale))
            terms[matrix].append((a * math.copysign(root, weight * scale), b * root))
    if combination_type == "linear" and any(len({a.shape for a, _ in pairs}) > 1 for pairs in terms.values()):
        raise ValueError("combination_type='linear' needs adapters of one rank; 'cat' takes any")
    join: Any = torch.cat if combination_type == "cat" else lambda parts, dim: sum(parts)
    sums = {name: (join([a for a, _ in pairs], -2), join([b for _, b in pairs], -1)) for name, pairs in terms.items()}

    first = next(tuner.peft_config[name] for name in adapters if tuner.peft_config[name].target_parameters)
    config = with_targets(first, {matrix: (a.shape[-2], 1.0) for matrix, (a, _) in sums.items()}, tuner.model)
    config = shortened(config, tuner.model)
    # PEFT compares the adapters' target_parameters by their spelling.
    config.target_parameters, config.inference_mode = first.target_parameters, True
    tuner.peft_config[adapter_name] = config
    tuner.inject_adapter(tuner.model, adapter_name)
    for matrix, layer in adapted_layers(tuner.model, adapter_name):
        layer.lora_A[adapter_name].weight.data, layer.lora_B[adapter_name].weight.data = sums[matrix]
