"""Deciding whether a model is spread over ranks, and refusing any way of training it that would go wrong."""

import os
import re
from typing import Any

import torch
import torch.distributed as dist
from accelerate import state
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.integrations import is_deepspeed_zero3_enabled

from ..parallel import Sharding, launched_ranks
from ..parallel.collecting import control_group
from ..parallel.ranks import join
from ..parallel.tensors import in_zero3
from .config import Options
from .structure import experts_of, layers_of

_USE_OUR_TRAINER = "Use hf_moe_shard.MoeTrainer, or put MoeTrainerMixin first among your trainer's base classes."


def shards_at_load(options: Options) -> bool:
    if options.expert_parallel_size > 1:
        return True
    asked = options.engine != "auto" or is_deepspeed_zero3_enabled() or launcher_engine() is not None
    return asked and launched_ranks() > 1


def launcher_engine() -> str | None:
    """What `accelerate launch` was configured for."""
    variables = {"zero3": "ACCELERATE_USE_DEEPSPEED", "fsdp2": "ACCELERATE_USE_FSDP"}
    return next((engine for engine, name in variables.items() if os.environ.get(name, "").lower() == "true"), None)


def sharding_for(model: Any) -> Sharding:
    """Collective."""
    ranks = join(model.config.shard_options.expert_parallel_size)
    control_group(dist.group.WORLD)
    return Sharding(ranks, units_of(model))


def units_of(model: nn.Module) -> list[str]:
    """Each layer, and each other module that has parameters."""
    layers, units = layers_of(model), list[str]()
    for name, module in model.named_modules():
        inside = any(name.startswith(f"{unit}.") for unit in units)
        if name and not inside and (name in layers or hasattr(module, "base_layer") or _has_parameters(module)):
            units.append(name)
    return units


def _has_parameters(module: nn.Module) -> bool:
    return hasattr(module, "original_module") or next(module.parameters(recurse=False), None) is not None


def whole_layers(model: nn.Module, options: Options) -> set[str]:
    """The experts modules that `whole_layers` names by their layer's number."""
    numbers = {name: int(re.findall(r"\.(\d+)\.", f".{name}")[0]) for name in experts_of(model)}
    if unknown := set(options.whole_layers) - set(numbers.values()):
        raise ValueError(f"load: whole_layers has {sorted(unknown)}, but the MoE layers are {sorted(numbers.values())}")
    return {name for name, number in numbers.items() if number in options.whole_layers}


def check_training(model: Any) -> None:
    """Runs before each forward that records gradients."""
    sharding, first = model.sharding, next(model.parameters())
    if sharding and any(getattr(model.config, f"{side}_layerdrop", 0) for side in ("encoder", "decoder")):
        raise RuntimeError(
            "Ranks would drop different layers: pass encoder_layerdrop=0.0 and decoder_layerdrop=0.0 to the config"
        )
    places = set(map(str, getattr(model, "hf_device_map", {}).values()))
    if "cpu" in places and len(places) > 1:
        raise RuntimeError(
            "device_map has offloaded layers to the CPU, where they cannot train: pack more, or add GPUs"
        )
    if sharding and sharding.engine:
        return
    if sharding:
        raise RuntimeError(
            f"This model is sharded over ranks, and nothing would reduce its gradients. {_USE_OUR_TRAINER}"
        )
    if in_zero3(first) or isinstance(first, DTensor):
        raise RuntimeError(f"ZeRO-3 or FSDP has sharded this model without knowing its layers. {_USE_OUR_TRAINER}")
    if state.is_initialized():
        check_ranks_joined(state.PartialState().num_processes)


def check_ranks_joined(trainer_ranks: int) -> None:
    if trainer_ranks == 1 < launched_ranks():
        cause = "" if torch.cuda.is_available() else " Without a GPU, pass use_cpu=True in TrainingArguments."
        raise RuntimeError(f"{launched_ranks()} ranks were started, but each would train alone.{cause}")
