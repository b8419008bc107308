"""DeepSpeed ZeRO-3, with the placement that its AutoEP gives experts."""

import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..upstream import deepspeed as internals
from .sharding import Sharding
from .tensors import expert_parameters, local_shape

_UNSUPPORTED = (
    "zero_optimization.zero_quantized_weights", "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_gradients", "zero_optimization.zenflow", "expert_parallel.enabled",
    "amp.enabled", "hybrid_engine.enabled", "compile.deepcompile", "pipeline",
)  # fmt: skip
_MUST_BE_ONE = (
    "zero_optimization.zero_hpz_partition_size", "zero_optimization.mics_shard_size", "tensor_parallel.autotp_size",
    "sequence_parallel_size",
)  # fmt: skip


def default_config() -> dict[str, Any]:
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {"zero_optimization": {"stage": 3}, "gradient_clipping": "auto"} | dict.fromkeys(sizes, "auto")


def check_config(config: dict[str, Any]) -> None:
    def setting(path: str) -> Any:
        value: Any = config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    if setting("zero_optimization.stage") != 3:
        raise ValueError("The DeepSpeed config needs zero_optimization.stage 3; for plain data parallelism, omit it")
    refused = [path for path in _UNSUPPORTED if setting(path)] + [p for p in _MUST_BE_ONE if (setting(p) or 1) > 1]
    for path, allowed in (("offload_param", ["none"]), ("offload_optimizer", ["none", "cpu"])):
        if (device := setting(f"zero_optimization.{path}.device") or "none") not in allowed:
            refused.append(f"zero_optimization.{path}.device={device!r}")
    if refused:
        raise ValueError(f"hf_moe_shard cannot honour {', '.join(refused)} in the DeepSpeed config: remove it")


def start(device: torch.device) -> None:
    """Join DeepSpeed to the running process group."""
    import deepspeed

    if device.type == "cuda":
        # It takes this for the card's index, which differs where a scheduler shows each rank only its own card.
        os.environ["LOCAL_RANK"] = str(device.index)
    # On a CPU it would first spend a minute compiling a shared-memory all-reduce.
    internals.COMPATIBLE_OPS.of(deepspeed.ops)["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(torch.distributed.get_default_backend_for_device(device), verbose=False)


def complete_config(config: dict[str, Any], model: nn.Module, base: Any, sharding: Sharding, fp16: bool) -> None:
    """Fill in, in place, what depends on the model and what the user left open."""

    def size(parameters: Iterator[nn.Parameter]) -> int:
        return sum(torch.Size(local_shape(parameter)).numel() for parameter in parameters)

    units = [base.get_submodule(name) for name in sharding.units]
    layer = max(size(unit.parameters()) for unit in units)
    trained = max(size(p for p in unit.parameters() if p.requires_grad) for unit in units)
    zero, on_cpu = config["zero_optimization"], sharding.ranks.device.type == "cpu"
    by_layer = {
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": layer // 2,
        "stage3_max_live_parameters": 2 * layer,
        "reduce_bucket_size": max(1024, min(2 * trained, 1 << 27)),
        # The optimizer copies a whole sub-group's gradients into a new buffer.
        "sub_group_size": 1 << 22 if on_cpu else 1 << 26,
        # Gloo's reduce-scatter is an all-reduce between copies.
        "reduce_scatter": not on_cpu,
    }
    zero.update({key: value for key, value in by_layer.items() if zero.get(key, "auto") == "auto"})
    # It patches F.linear for every model in the process, and our layers do not call that on its weights.
    zero["memory_efficient_linear"] = False
    config["zero_force_ds_cpu_optimizer"] = False

    # DeepSpeed casts to the dtype that is enabled here, so enable the model's own and exempt what is in fp32.
    dtypes = {parameter.dtype for parameter in model.parameters()}
    config.setdefault("bf16", {})["enabled"] = torch.bfloat16 in dtypes
    config.setdefault("fp16", {})["enabled"] = torch.float16 in dtypes or (fp16 and torch.bfloat16 not in dtypes)
    wide = {re.sub(r".*layers\.\d*", "", name) for name, p in model.named_parameters() if p.dtype == torch.float32}
    config.setdefault("data_types", {})["keep_in_fp32_modules"] = sorted(re.escape(name) + "$" for name in wide)
    config["data_types"].setdefault("grad_accum_dtype", "fp32")
    config.setdefault("communication_data_type", "fp32")


def shard(model: nn.Module, base: Any, sharding: Sharding) -> None:
    import deepspeed

    size = sharding.ranks.expert_size
    name, owned = f"ep_size_{size}", {id(model.get_parameter(key)) for key in expert_parameters(model)}
    if owned:
        internals.CREATE_GROUPS(size)
        sharding.ranks.expert_group = internals.EXPERT_GROUP(name)
    for unit in sharding.hand_over(base, "zero3"):
        for parameter in unit.parameters():
            if id(parameter) in owned:
                internals.place_as_expert(parameter, name)
        # A leaf is gathered whole, as our layers read their adapters' weights without calling those modules.
        if any(hasattr(module, "layouts") for module in unit.modules() if module is not unit):
            deepspeed.utils.set_z3_leaf_module(unit, True)
            unit.register_forward_pre_hook(_check_leaf_input)
        deepspeed.zero.Init(module=unit, mem_efficient_linear=False)
    base.register_forward_hook(_release_prefetched)


def _release_prefetched(base: nn.Module, *_: Any) -> None:
    """DeepSpeed ends every forward by prefetching for a backward, even one that records no gradients."""
    optimizers = (internals.OPTIMIZER.of(parameter, None) for parameter in base.parameters())
    if not torch.is_grad_enabled() and (optimizer := next(filter(None, optimizers), None)):
        internals.RELEASE_ALL.of(optimizer)()


def _check_leaf_input(leaf: nn.Module, inputs: tuple) -> None:
    """DeepSpeed reduces a leaf's gradients when its inputs' are ready. With no such input it would reduce zeros."""
    detached = leaf.training and torch.is_grad_enabled() and not any(getattr(x, "requires_grad", False) for x in inputs)
    if detached and any(parameter.requires_grad for parameter in leaf.parameters()):
        raise RuntimeError(f"layer: under ZeRO-3, {type(leaf).__name__} needs an input that requires a gradient")
