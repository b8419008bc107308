"""Time packed documents, the loss's memory and Switch Transformers. The first two use two layers of Granite's shape."""

import argparse
import random

from .harness import GRANITE, apart, peak_gb, step_seconds, text_batches


def short_granite():
    import torch
    from peft import get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    from hf_moe_shard import ExpertLoraConfig, MoeShardConfig

    # With so few layers, the real vocabulary would hide the cost of attention.
    stock = AutoConfig.from_pretrained(GRANITE, num_hidden_layers=2, vocab_size=4096)
    model = AutoModelForCausalLM.from_config(
        MoeShardConfig.from_config(stock, expert_format="nf4"), dtype=torch.bfloat16
    )
    return get_peft_model(model, ExpertLoraConfig(r=16))


def packs(tokens, steps):
    """Documents of 32 to 992 tokens."""
    import torch

    draw = random.Random(0)
    for ids in text_batches(steps, 1, tokens) % 4096:
        positions = [at for _ in range(tokens // 32) for at in range(draw.randint(32, 992))][:tokens]
        yield {"input_ids": ids, "labels": ids, "position_ids": torch.tensor([positions])}


def packing():
    model = short_granite()
    full = step_seconds(model, [{"input_ids": ids, "labels": ids} for ids in text_batches(6, 4, 512) % 4096])
    short, long = step_seconds(model, packs(2048, 6)), step_seconds(model, packs(16384, 3))
    return f"a 2k pack runs at {full / short:.0%} of the speed of 4 x 512; a 16k pack costs {long / short:.1f}x as much"


def loss_memory():
    import torch
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    from hf_moe_shard import MoeShardConfig

    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1, "num_experts": 8}
    config = MoeShardConfig.from_config(Qwen3MoeConfig(**sizes, num_attention_heads=4, num_experts_per_tok=1))
    model, peaks = AutoModelForCausalLM.from_config(config).train(), []
    for rows in (2, 20):
        ids = torch.randint(config.vocab_size, (rows, 512))
        model(input_ids=ids, labels=ids).loss.backward()
        peaks.append(peak_gb())
    logits = 18 * 512 * config.vocab_size * 4 / 1e9
    return (
        f"from 1k to 10k tokens the peak grows by {peaks[1] - peaks[0]:.2f} GB; fp32 logits would add {logits:.1f} GB"
    )


def switch_rate(ours, dtype):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSeq2SeqLM, SwitchTransformersConfig

    depth = {"num_sparse_encoder_layers": 6, "num_sparse_decoder_layers": 6}
    config = SwitchTransformersConfig(d_ff=3072, decoder_start_token_id=0, **depth)
    if ours:
        from hf_moe_shard import ExpertLoraConfig, MoeShardConfig

        config = MoeShardConfig.from_config(config, expert_format="nf4", dense_format="nf4")
        model, lora = AutoModelForSeq2SeqLM.from_config(config, dtype=dtype), ExpertLoraConfig(r=16)
    else:
        targets = r".*(Attention\.[qkvo]|expert_\d+\.w[io])"
        model, lora = AutoModelForSeq2SeqLM.from_config(config, dtype=dtype), LoraConfig(r=16, target_modules=targets)
    text = text_batches(4, 4, 192) % config.vocab_size
    batches = [{"input_ids": ids[:, :128], "labels": ids[:, 128:].contiguous()} for ids in text]
    return 4 * 192 / step_seconds(get_peft_model(model, lora, autocast_adapter_dtype=ours), batches)


def switch():
    sides = {"ours": (True, "bfloat16"), "stock fp32": (False, "float32"), "stock bf16": (False, "bfloat16")}
    rates = {name: apart(switch_rate, *side, timeout=100) for name, side in sides.items()}
    shown = (f"{name} {rate if isinstance(rate, str) else round(rate)}" for name, rate in rates.items())
    return f"tok/s at switch-base-8's shape, 4 x (128 + 64) tokens: {', '.join(shown)}"


def main():
    parts = {function.__name__: function for function in (packing, loss_memory, switch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    for name in parser.parse_args().parts:
        print(f"{name}: {apart(parts[name])}", flush=True)


if __name__ == "__main__":
    main()
