"""Adapters with a key for each expert, as Transformers 4 trained them and as vLLM takes them."""

import math
import re
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from ..models.encoder_decoder import STOCK_NAMES
from ..models.structure import experts_of
from .config import shortened, with_targets
from .contract import AdapterError
from .folder import SavedAdapter
from .layers import adapted_layers, stock_layout

PREFIX = "base_model.model."
_ROLES = {"gate_proj": "gate", "w1": "gate"} | dict.fromkeys(("up_proj", "w3", "wi", "fc1"), "up")
_ROLES |= dict.fromkeys(("down_proj", "w2", "wo", "fc2"), "down")
_KEY = re.compile(rf"base_model\.model\.(.+\.experts)\.(?:expert_)?(\d+)\.({'|'.join(_ROLES)})\.lora_([AB])\.weight")

_Pair = tuple[Tensor, Tensor, float]
"""A `[E, r, K]`, B `[E, N, r]` and the scale."""


def size_of(config: LoraConfig, module: str) -> tuple[int, float]:
    """The rank and scale that PEFT gives a module."""
    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, module), config.r)
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, module), config.lora_alpha)
    return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)


def fused(saved: SavedAdapter, model: nn.Module) -> SavedAdapter:
    """The same adapter in stock PEFT's layout for fused experts. One that is already in it is returned as it is."""
    found: dict[str, dict[str, dict[tuple[str, int], Tensor]]] = defaultdict(lambda: defaultdict(dict))
    modules: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    layers, tensors, dense = experts_of(model), {}, []

    def current(name: str) -> str:
        if any("block_sparse_moe" in layer for layer in layers):
            return re.sub(r"moe\.(gate|router\.layer)\.", "moe.router.", name)
        return name.replace("block_sparse_moe", "mlp")

    for key, tensor in saved.tensors.items():
        module = key.removeprefix(PREFIX).rpartition(".lora_")[0]
        if match := _KEY.fullmatch(key):
            name, expert, role = current(match[1]), int(match[2]), _ROLES[match[3]]
            found[name][role][match[4], expert], modules[name, role][expert] = tensor, module
        else:
            tensors[current(key)] = tensor
            dense += [module] if ".lora_A." in key else []
    if not found:
        return saved
    if unknown := found.keys() - layers.keys():
        raise AdapterError(f"The adapter has experts at {min(unknown)}, and the model has none there")

    # The config's patterns name modules as the file does.
    sizes = {current(f"{module}.weight"): size_of(saved.config, module) for module in dense}
    for name, roles in found.items():
        experts = layers[name]
        pairs = {
            role: _stacked(roles[role], experts.total_experts, saved.config, modules[name, role]) for role in roles
        }
        matrices = {"down_proj": pairs.pop("down")} if "down" in pairs else {}
        if pairs:
            first = _gate_and_up(pairs, experts.is_concatenated) if experts.has_gate else pairs["up"]
            matrices[experts.first_matrix] = first
        for depth, (matrix, (a, b, scale)) in enumerate(matrices.items()):
            key, sizes[f"{name}.{matrix}"] = f"{PREFIX}{name}{'.base_layer' * depth}", (a.shape[1], scale)
            tensors |= {f"{key}.lora_A.weight": stock_layout(a, True), f"{key}.lora_B.weight": stock_layout(b, False)}
    return SavedAdapter(shortened(with_targets(saved.config, sizes, model), model), tensors, saved.contract)


def separated(saved: SavedAdapter, model: Any, adapter: str) -> SavedAdapter:
    """With a key for each expert, if the family's stock experts are separate modules."""
    names = STOCK_NAMES.get(model.config.model_type)
    if names is None:
        return saved
    tensors, sizes, keys = dict(saved.tensors), {}, {layer: name for name, layer in model.named_modules()}
    for name, layer in adapted_layers(model, adapter):
        (module, _, matrix), size = name.rpartition("."), (layer.r[adapter], layer.scaling[adapter])
        if matrix not in names:
            sizes[name] = size
        for side in "AB" if matrix in names else ():
            stack = getattr(layer, f"lora_{side}")[adapter].from_stock(tensors.pop(f"{keys[layer]}.lora_{side}.weight"))
            for expert, factor in enumerate(stack):
                linear = f"{module}.expert_{expert}.{names[matrix]}"
                tensors[f"{PREFIX}{linear}.lora_{side}.weight"] = factor.clone(memory_format=torch.contiguous_format)
                sizes[f"{linear}.weight"] = size
    return SavedAdapter(with_targets(saved.config, sizes, model.get_base_model()), tensors, saved.contract)


def _stacked(parts: dict[tuple[str, int], Tensor], experts: int, config: LoraConfig, modules: dict[int, str]) -> _Pair:
    module = modules[min(modules)]
    if differing := parts.keys() ^ {(side, expert) for side in "AB" for expert in range(experts)}:
        side, expert = min(differing)
        raise AdapterError(f"The model has {experts} experts beside {module}; lora_{side} of expert {expert} differs")
    if len({(side, tensor.shape) for (side, _), tensor in parts.items()}) != 2:
        raise AdapterError(f"The experts beside {module} do not all have one shape and rank")
    a, b = (torch.stack([parts[side, expert] for expert in range(experts)]) for side in "AB")
    scales = [size_of(config, modules[expert])[1] for expert in range(experts)]
    return (a, b, scales[0]) if len(set(scales)) == 1 else (a, b * torch.tensor(scales)[:, None, None], 1.0)


def _gate_and_up(pairs: dict[str, _Pair], concatenated: bool) -> _Pair:
    """One A if they share it. Otherwise both, with B block-diagonal. gpt-oss interleaves the two's rows."""
    present: Any = next(iter(pairs.values()))
    absent = present[0], torch.zeros_like(present[1]), present[2]
    (gate_a, gate_b, scale), (up_a, up_b, up_scale) = pairs.get("gate", absent), pairs.get("up", absent)
    up_b = up_b if up_scale == scale else up_b.float() * (up_scale / scale)
    a = gate_a
    if not torch.equal(gate_a, up_a):
        a = torch.cat([gate_a, up_a], dim=1)
        gate_b, up_b = F.pad(gate_b, (0, up_a.shape[1])), F.pad(up_b, (gate_a.shape[1], 0))
    return a, torch.stack([gate_b, up_b], dim=1 if concatenated else 2).flatten(1, 2), scale
