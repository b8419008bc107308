"""Time whole training steps beside stock Transformers + PEFT, each side in its own process.

    python benchmarks/train_step.py --batches 1 4

A step is forward, backward, gradient clipping and fused AdamW, on real text, without checkpointing.
"""

import argparse
import json
import pydoc_data.topics
import resource
import statistics
import subprocess
import sys
import time

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SIDES = {
    "stock-fp32": {"dtype": "float32"},
    "stock-fp32-eager": {"dtype": "float32", "experts_implementation": "eager"},
    "stock-bf16": {"dtype": "bfloat16"},
    "nf4": {"dtype": "bfloat16", "expert_format": "nf4"},
    "float": {"dtype": "bfloat16", "expert_format": "auto"},
    "nf4-fp32": {"dtype": "float32", "expert_format": "nf4"},
}


def build_model(repo, rank, expert_format=None, **loading):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    if expert_format is None:
        lora = LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        )
        # Adapters in the model's dtype are stock's fastest setting.
        return get_peft_model(AutoModelForCausalLM.from_pretrained(repo, **loading), lora, autocast_adapter_dtype=False)

    from hf_moe_shard import ExpertLoraConfig, MoeShardConfig

    config = MoeShardConfig.from_pretrained(repo, expert_format=expert_format)
    model = AutoModelForCausalLM.from_pretrained(repo, config=config, **loading)
    return get_peft_model(model, ExpertLoraConfig(r=rank, lora_alpha=2 * rank))


def text_batches(repo, steps, batch, length):
    """Python's own manual: real text, so that routing is as skewed as in use."""
    import torch
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(repo)("\n".join(pydoc_data.topics.topics.values())).input_ids
    return torch.tensor(ids[: steps * batch * length]).view(steps, batch, length)


def measure(args, side, batch):
    import torch

    torch.manual_seed(0)
    model = build_model(args.model, args.rank, **SIDES[side]).train()
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-4, fused=True)
    seconds = []
    for ids in text_batches(args.model, args.steps + 1, batch, args.length):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return {
        "tokens_per_second": batch * args.length / statistics.median(seconds[1:]),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "loss": loss.item(),
    }


def run_side(args, side, batch):
    command = [sys.executable, __file__, *sys.argv[1:], "--worker", side, str(batch)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=args.timeout, check=False)
    except subprocess.TimeoutExpired:
        return f"not finished in {args.timeout} s"
    if done.returncode:
        return f"exit {done.returncode}: {done.stderr.strip()[-200:] if done.returncode > 0 else 'killed'}"
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=list(SIDES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--timeout", type=int, default=400, help="seconds allowed to each side")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args, args.worker[0], int(args.worker[1]))))
        return

    for batch in args.batches:
        print(f"{batch} x {args.length} tokens")
        best_stock = None
        for side in args.sides:
            result = run_side(args, side, batch)
            if isinstance(result, str):
                print(f"  {side:18}{result}", flush=True)
                continue
            speed, peak = result["tokens_per_second"], result["peak_gb"]
            line = f"  {side:18}{speed:7.1f} tok/s {peak:6.2f} GB  loss {result['loss']:.3f}"
            if side.startswith("stock"):
                best_stock = max(best_stock or (0, 0), (speed, peak))
            elif best_stock:
                line += f"  {speed / best_stock[0]:.2f}x the speed, {peak / best_stock[1]:.2f}x the memory"
            print(line, flush=True)


if __name__ == "__main__":
    main()
