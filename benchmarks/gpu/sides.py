"""The same seeded model, with LoRA on experts and attention, as each tool would have it."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from .machine import DEVICE, DTYPE
from .workload import Model


def seeded(config: Any) -> Any:
    """It starts whole in 16 bits, even if it is then packed: 61 GB for the Qwen3 shape."""
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def ours(model: Model, rank: int, fp32_adapters: bool, **options: Any) -> Any:
    from hf_moe_shard import ExpertLoraConfig, MoeShardConfig

    network = seeded(MoeShardConfig.from_config(model.config(), expert_format="nf4", **options))
    return get_peft_model(network, ExpertLoraConfig(r=rank, lora_alpha=2 * rank), autocast_adapter_dtype=fp32_adapters)


def stock(model: Model, rank: int, fp32_adapters: bool) -> Any:
    """Experts in 16 bits, since a stock 4-bit load leaves them so."""
    lora = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    return get_peft_model(seeded(model.config()), lora, autocast_adapter_dtype=fp32_adapters)


def axolotl(model: Model, rank: int, fp32_adapters: bool) -> Any:
    """Axolotl 0.19's ScatterMoE with fused LoRA, on 16-bit experts, which spares it decoding."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    spec = find_spec("axolotl")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("This side needs `pip install --no-deps axolotl`")
    # Imported by itself, the kernel folder needs none of Axolotl's dependencies.
    sys.path.append(str(Path(spec.origin).parent / "integrations/kernels/libs"))
    from scattermoe_lora.experts import scattermoe_experts_forward
    from scattermoe_lora.experts_lora_fastpath import patch_paramwrapper_fastpath

    ALL_EXPERTS_FUNCTIONS.register("scattermoe", scattermoe_experts_forward)
    patch_paramwrapper_fastpath()
    network = stock(model, rank, fp32_adapters)
    network.config._experts_implementation = "scattermoe"
    return network


def experts4bit(model: Model, rank: int, fp32_adapters: bool) -> Any:
    """experts4bit-qlora 0.58 in NF4, on the fused training path that its own trainer takes."""
    from experts4bit_qlora import Experts4bit, ExpertsLoRA, add_attention_lora, enable_fast_train

    network, dtype = seeded(model.config()).requires_grad_(False), torch.float32 if fp32_adapters else DTYPE
    for block in [module for module in network.modules() if hasattr(module, "experts")]:
        floats = block.experts
        packed = Experts4bit.from_float(floats.gate_up_proj, floats.down_proj, compute_dtype=DTYPE)
        block.experts = ExpertsLoRA(packed, r=rank, alpha=2 * rank, dtype=dtype).to(DEVICE)
    add_attention_lora(network, rank, 2 * rank, dtype)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_("lora" in name)
    # It sees that layers are checkpointed only if they already are.
    network.gradient_checkpointing_enable({"use_reentrant": False})
    if (patched := enable_fast_train(network, dgrad=True)) != model.layers:
        raise RuntimeError(f"The fused path took {patched} of {model.layers} layers; is grouped-nf4-gemm installed?")
    return network
