"""Time an adapted expert layer's forward and backward in each format, at Granite's shape, beside NF4."""

import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig
from hf_moe_shard.formats import FP8, GGUF, NF4, NVFP4, Float, Int4, Int8
from hf_moe_shard.models.structure import experts_of
from tests.weights import ggml_blocks

from .harness import GRANITE, seconds

TOKENS, ROUNDS = 512, 9
GGUF_TYPES = ["Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "MXFP4", "F16", "BF16"]
FORMATS = {"NF4": NF4(), "bf16": Float(), "int4": Int4(128), "int8": Int8(128), "FP8": FP8(), "NVFP4": NVFP4()}
FORMATS |= {name: GGUF(name) for name in GGUF_TYPES}


def seeded(format, shape):
    if isinstance(format, GGUF):
        return ggml_blocks(format.type, *shape).flatten(1)
    values = torch.randn(shape) / 30
    groups = (*shape[:2], shape.inputs // 128)
    if isinstance(format, Int4):
        codes, zeros = (torch.randint(16, size[1:], dtype=torch.uint8) for size in (shape, groups))
        return format.assemble(codes, torch.rand(groups[1:]).half() / 99, zeros, None).repeat(shape.experts, 1)
    if isinstance(format, NVFP4):
        codes, scales = (
            torch.randint(16, shape).byte(),
            torch.randint(100, 127, (*shape[:2], shape.inputs // 16)).byte(),
        )
        return format.assemble(codes, scales, torch.full((*shape[:2], 1), 5e-5))
    if isinstance(format, FP8):
        return format.assemble((2000 * values).to(torch.float8_e4m3fn), torch.rand(groups) / 999)
    return format.pack(values) if isinstance(format, NF4) else values.bfloat16()


def main():
    config = MoeShardConfig.from_config(AutoConfig.from_pretrained(GRANITE, num_hidden_layers=1))
    model = get_peft_model(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), ExpertLoraConfig(r=16))
    block, (experts,) = (
        model.get_base_model().model.layers[0].block_sparse_moe,
        experts_of(model.get_base_model()).values(),
    )
    tokens = torch.randn(1, TOKENS, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    stored = {
        label: {name: seeded(format, shape) for name, (_, shape) in experts.layouts.items()}
        for label, format in FORMATS.items()
    }
    best = dict.fromkeys(FORMATS, float("inf"))
    # In turns, so that a slow spell of the machine falls on every format.
    for _ in range(ROUNDS):
        for label, format in FORMATS.items():
            for name, data in stored[label].items():
                experts.store(name, format, data)
                getattr(experts, name).requires_grad_(False)
            best[label] = min(best[label], seconds(lambda: block(tokens).sum().backward()))
    for label, taken in best.items():
        print(f"{label:8}{1000 * taken:7.1f} ms  {best['NF4'] / taken:.2f}x NF4's speed")


if __name__ == "__main__":
    main()
