"""DeepSpeed ZeRO-3, with the placement that its AutoEP gives experts. All our uses of its private APIs are here."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .sharding import Sharding
from .tensors import expert_parameters, local_shape

MASTER = "master"
"""The key of a 16-bit weight's fp32 copy in an optimizer's state, under any engine."""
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
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    return {"zero_optimization": {"stage": 3}} | dict.fromkeys(automatic, "auto")


def check_config(config: dict[str, Any]) -> None:
    def setting(path: str) -> Any:
        value: Any = config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    if setting("zero_optimization.stage") != 3:
        raise ValueError(
            "The DeepSpeed config needs zero_optimization.stage 3; for data parallelism alone, leave it out"
        )
    refused = [path for path in _UNSUPPORTED if setting(path)] + [p for p in _MUST_BE_ONE if (setting(p) or 1) > 1]
    for path, allowed in (("offload_param", ["none"]), ("offload_optimizer", ["none", "cpu"])):
        if (device := setting(f"zero_optimization.{path}.device") or "none") not in allowed:
            refused.append(f"zero_optimization.{path}.device={device!r}")
    if refused:
        raise ValueError(f"hf_moe_shard cannot honour {', '.join(refused)} in the DeepSpeed config: remove it")


def start(device: torch.device) -> None:
    """Join DeepSpeed to the running process group."""
    import deepspeed

    # On a CPU it would first spend a minute compiling a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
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
    wide = {
        name.rpartition("layers.")[2].lstrip("0123456789")
        for name, p in model.named_parameters()
        if p.dtype == torch.float32
    }
    config.setdefault("data_types", {})["keep_in_fp32_modules"] = sorted(re.escape(name) + "$" for name in wide)
    config["data_types"].setdefault("grad_accum_dtype", "fp32")
    config.setdefault("communication_data_type", "fp32")


def shard(model: nn.Module, base: Any, sharding: Sharding) -> None:
    import deepspeed
    from deepspeed.utils import groups, set_z3_leaf_module

    size = sharding.ranks.expert_size
    name, owned = f"ep_size_{size}", {id(model.get_parameter(key)) for key in expert_parameters(model)}
    if owned:
        groups._create_expert_and_data_parallel(size)
        sharding.ranks.expert_group = groups._get_expert_parallel_group(name)
    for unit in sharding.hand_over(base, "zero3"):
        for parameter in unit.parameters():
            if id(parameter) in owned:
                # Without the family, gradients scale wrongly; without the last two, rank 0's experts are broadcast.
                vars(parameter).update(
                    ds_zero_placement_family="autoep_expert",
                    ds_zero_partition_group_name=name,
                    ds_zero_partition_process_group=groups._get_expert_data_parallel_group(name),
                    group_name=name,
                    allreduce=False,
                )
        # A leaf is gathered whole, as our layers read their adapters' weights without calling those modules.
        if any(hasattr(module, "layouts") for module in unit.modules() if module is not unit):
            set_z3_leaf_module(unit, True)
            unit.register_forward_pre_hook(_check_leaf_input)
        deepspeed.zero.Init(module=unit, mem_efficient_linear=False)
    base.register_forward_hook(_release_prefetched)


def _release_prefetched(base: nn.Module, *_: Any) -> None:
    """DeepSpeed ends every forward by prefetching for a backward, even one that records no gradients."""
    trained = (parameter for parameter in base.parameters() if hasattr(parameter, "_z3_optimizer"))
    if not torch.is_grad_enabled() and (parameter := next(trained, None)) is not None:
        parameter._z3_optimizer._partition_all_parameters()


def _check_leaf_input(leaf: nn.Module, inputs: tuple) -> None:
    """DeepSpeed reduces a leaf's gradients when its inputs' are ready. With no such input it would reduce zeros."""
    detached = leaf.training and torch.is_grad_enabled() and not any(getattr(x, "requires_grad", False) for x in inputs)
    if detached and any(parameter.requires_grad for parameter in leaf.parameters()):
        raise RuntimeError(f"layer: under ZeRO-3, {type(leaf).__name__} needs an input that requires a gradient")


def after_write(parameter: Any, part: Tensor) -> None:
    """Bring the optimizer's fp32 copy, and a gathered copy, into line with a parameter's new shard."""
    if hasattr(parameter, "_z3_optimizer"):
        _state_slice(parameter, None).copy_(part)
    if parameter.numel():
        parameter.ds_active_sub_modules.clear()
        parameter.partition()


def _flat(parameter: Any) -> tuple[Tensor, dict[str, Any], int, int]:
    optimizer = parameter._z3_optimizer
    group, start, length = optimizer.grad_position[optimizer.get_param_id(parameter)]
    flat = optimizer.fp32_partitioned_groups_flat[group]
    return flat, optimizer.optimizer.state[flat], start, length


def _state_slice(parameter: Any, key: str | None) -> Tensor:
    flat, state, start, length = _flat(parameter)
    if key is not None and key not in state:
        state[key] = torch.zeros_like(flat)
    return (flat if key is None else state[key]).detach().narrow(0, start, length)


def read_state(parameter: Any) -> dict[str, Any]:
    """This rank's part of the optimizer's state for a parameter; `MASTER` is the fp32 copy of a 16-bit one."""
    _, state, _, _ = _flat(parameter)
    own = {key: _state_slice(parameter, key) if is_elementwise(value) else value for key, value in state.items()}
    return own | ({} if parameter.dtype == torch.float32 else {MASTER: _state_slice(parameter, None)})


def write_state(parameter: Any, saved: dict[str, Any]) -> None:
    flat, state, _, _ = _flat(parameter)
    from_torch = type(parameter._z3_optimizer.optimizer).__module__.startswith("torch.")
    for key, value in saved.items():
        if is_elementwise(value):
            _state_slice(parameter, None if key == MASTER else key).copy_(value)
        elif value is not None:
            fused = parameter._z3_optimizer.optimizer.defaults.get("fused")
            state[key] = (
                torch.tensor(float(value), device=flat.device if fused else "cpu") if from_torch else int(value)
            )


def is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
