"""Time a LoRA training step at the widths of today's families, beside stock Transformers + PEFT.

Each model has four layers of random weights, a quarter of the published experts, and a vocabulary cut in proportion
to the layers, so that the head keeps its share of a step. Both sides hold it in bf16 and adapt the same matrices.
"""

import argparse

from .harness import ATTENTION, apart, peak_gb, step_seconds

WIDTHS = {
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "vocab_size": 24832,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "gemma-4-26B-A4B": {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "vocab_size": 34944,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 32,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size": 33536,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
        "intermediate_size": 2880,
    },
}
SIDES = ["stock-grouped_mm", "stock-eager", "ours"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
LINEAR_ATTENTION = ["in_proj_qkv", "in_proj_z", "out_proj"]


def build(family, side):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**WIDTHS[family], num_hidden_layers=4)
    modules = ATTENTION + LINEAR_ATTENTION if "linear_attention" in config.layer_types else ATTENTION
    lora = {"r": 16, "lora_alpha": 32, "target_modules": modules, "target_parameters": EXPERTS}
    if side != "ours":
        implementation = side.removeprefix("stock-")
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation=implementation)
        # Adapters in the model's dtype are stock's fastest setting.
        return get_peft_model(model, LoraConfig(**lora), autocast_adapter_dtype=False)

    from hf_moe_shard import ExpertLoraConfig, MoeShardConfig

    model = AutoModelForCausalLM.from_config(MoeShardConfig.from_config(config), dtype=torch.bfloat16)
    return get_peft_model(model, ExpertLoraConfig(**lora))


def measure(family, side, length, steps):
    import torch

    model = build(family, side)
    tokens = torch.randint(model.config.vocab_size, (steps + 1, 1, length), generator=torch.Generator().manual_seed(0))
    return length / step_seconds(model, [{"input_ids": ids, "labels": ids} for ids in tokens]), peak_gb()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=list(WIDTHS), choices=list(WIDTHS))
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    args = parser.parse_args()
    for family in args.families:
        print(f"{family}, {args.length} tokens")
        best_stock = 0.0
        for side in args.sides:
            result = apart(measure, family, side, args.length, args.steps)
            if isinstance(result, str):
                print(f"  {side:18}{result}", flush=True)
                continue
            speed, peak = result
            ratio = f"  {speed / best_stock:.2f}x the best stock" if side == "ours" and best_stock else ""
            best_stock = best_stock if side == "ours" else max(best_stock, speed)
            print(f"  {side:18}{speed:7.1f} tok/s {peak:6.2f} GB{ratio}", flush=True)


if __name__ == "__main__":
    main()
