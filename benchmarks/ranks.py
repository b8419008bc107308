"""Time training on two CPU ranks beside Transformers' expert parallelism and DeepSpeed AutoEP.

The model is a seeded Qwen3-MoE with Granite's widths and four layers. Neither peer can put a LoRA on experts, so the
shared jobs train every weight, or attention's alone. The `lora` sides are our main job, whatever --job says.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time

from .harness import apart, build_model, text_batches

SHAPE = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 8}
SHAPE |= {"num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 8192}
LENGTH, STEPS = 512, 8
SPLIT, NF4 = {"expert_parallel_size": 2}, {"expert_format": "nf4"}


def write_model(folder):
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig, set_seed

    set_seed(0)
    AutoModelForCausalLM.from_config(Qwen3MoeConfig(**SHAPE)).save_pretrained(folder)


def for_job(model, job):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(job == "full" or ".self_attn." in name)
    return model


def rows(batch):
    return text_batches(STEPS, 2 * batch, LENGTH) % SHAPE["vocab_size"]


def rate(ends, batch):
    return 2 * batch * LENGTH / statistics.median(b - a for a, b in itertools.pairwise(ends))


def through_trainer(kind, model, batch):
    from transformers import TrainerCallback, TrainingArguments

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as output:
        each = 2 * batch // int(os.environ.get("WORLD_SIZE", 1))
        args = TrainingArguments(output, each, max_steps=STEPS, save_strategy="no", use_cpu=True)
        data = [{"input_ids": ids, "labels": ids} for ids in rows(batch).flatten(0, 1)]
        kind(model, args, train_dataset=data, callbacks=[Clock()]).train()
    return rate(ends, batch)


def ours(folder, job, batch, rank, options):
    from hf_moe_shard import MoeTrainer
    from hf_moe_shard.models.structure import experts_of

    model = build_model(folder, rank, options, dtype="bfloat16")
    model = model if rank else for_job(model, job)
    exchanges = [experts.exchange for experts in experts_of(model).values() if experts.exchange]
    speed = through_trainer(MoeTrainer, model, batch)
    return speed, sum(e.bytes_sent / e.tokens_seen for e in exchanges) / max(1, len(exchanges))


def transformers_ep(folder, job, batch, implementation, dtype="float32"):
    from transformers import Trainer
    from transformers.distributed import DistributedConfig

    layout = DistributedConfig(fsdp_size=2, ep_size=2)
    model = build_model(folder, 0, dtype=dtype, distributed_config=layout, experts_implementation=implementation)
    return through_trainer(Trainer, for_job(model, job), batch), 0


def autoep(folder, job, batch, stage, grouped, dtype="float32"):
    import deepspeed
    import torch

    deepspeed.init_distributed("gloo")
    model, ends = for_job(build_model(folder, 0, dtype=dtype), job).train(), []
    config = {
        "train_micro_batch_size_per_gpu": batch,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype == "bfloat16"},
        "zero_optimization": {"stage": stage},
        "optimizer": {"type": "AdamW", "params": {"lr": 5e-5, "torch_adam": True, "fused": True}},
        "expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "qwen3_moe", "use_grouped_mm": grouped},
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    for ids in rows(batch)[:, torch.distributed.get_rank() :: 2]:
        engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
        engine.step()
        ends.append(time.perf_counter())
    return rate(ends, batch), 0


SIDES = {
    "transformers-grouped": (2, transformers_ep, "grouped_mm"),
    "transformers-eager": (2, transformers_ep, "eager"),
    "transformers-bf16": (2, transformers_ep, "grouped_mm", "bfloat16"),
    "transformers-bf16-eager": (2, transformers_ep, "eager", "bfloat16"),
    "autoep-zero0": (2, autoep, 0, True),
    "autoep-zero0-loop": (2, autoep, 0, False),
    "autoep-zero3": (2, autoep, 3, True),
    "autoep-bf16": (2, autoep, 0, True, "bfloat16"),
    "autoep-bf16-loop": (2, autoep, 0, False, "bfloat16"),
    "zero3": (2, ours, 0, SPLIT),
    "fsdp2": (2, ours, 0, SPLIT | {"engine": "fsdp2"}),
    "one-process": (1, ours, 0, {}),
    "lora-zero3": (2, ours, 16, SPLIT | NF4),
    "lora-fsdp2": (2, ours, 16, SPLIT | NF4 | {"engine": "fsdp2"}),
    "lora-one-process": (1, ours, 16, NF4),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=list(SIDES))
    parser.add_argument("--batch", type=int, default=1, help=f"rows of {LENGTH} tokens on each rank")
    parser.add_argument("--job", choices=["attention", "full"], default="attention")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        apart(write_model, folder)
        for side in args.sides:
            ranks, function, *settings = SIDES[side]
            result = apart(function, folder, args.job, args.batch, *settings, ranks=ranks, timeout=150)
            if not isinstance(result, str):
                result = f"{result[0]:7.1f} tok/s" + f", {result[1]:,.0f} bytes a token and layer" * bool(result[1])
            print(f"{side:25}{result}", flush=True)


if __name__ == "__main__":
    main()
