"""Time `Session` beside llama.cpp on the same GGUF files and threads.

    python -m benchmarks.decode --llama-bench PATH/llama-bench model.gguf [more.gguf ...]

Build llama.cpp for this machine. It is run with flash attention on and off, and its better figure is taken each time.
Both sides are given random tokens, as llama-bench draws them.
"""

import argparse
import gc
import json
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig, Session

from .harness import GRANITE, build_model, seconds

NEW_TOKENS = 64
TESTS = {"prefill-512": (512, 0), "prefill-2048": (2048, 0), "decode": (0, 0), "decode-4096": (0, 4096)}
"""Tokens of prompt to time, or of context to decode after."""


def private_megabytes():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def time_llama(args, path, prompt, context):
    command = [args.llama_bench, "-m", path, "-t", str(torch.get_num_threads()), "-r", str(args.repeats), "-o", "json"]
    command += ["-fa", "0,1", "-p", str(prompt), "-n", str(0 if prompt else NEW_TOKENS), "-d", str(context)]
    results = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return max(statistics.median(result["samples_ts"]) for result in results)


def time_ours(args, session, prompt, context):
    random, rates = np.random.default_rng(0), []
    held = random.integers(100, session.vocabulary, context).tolist()
    for _ in range(args.repeats):
        ids = held + random.integers(100, session.vocabulary, prompt or 1).tolist()
        reply = session.generate(ids, 1 if prompt else NEW_TOKENS + 1, stop_token_ids=[])
        rates.append(reply.prompt_tokens_per_second if prompt else reply.decode_tokens_per_second)
    return statistics.median(rates)


def generate_rate(options):
    model, prompt = build_model(GRANITE, 0, options), torch.arange(100, 116)[None]
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return NEW_TOKENS / min(seconds(model.generate, prompt, **lengths) for _ in range(2))


def time_file(args, path):
    imported, start = private_megabytes(), time.perf_counter()
    config = MoeShardConfig.from_pretrained(path.parent, gguf_file=path.name)
    model = AutoModelForCausalLM.from_pretrained(path.parent, config=config)
    session = Session(model, compiled=True)
    session.generate(list(range(100, 120)), 1)
    print(f"{path.name}: first token after {time.perf_counter() - start:.2f} s")
    for name in args.tests:
        ours = time_ours(args, session, *TESTS[name])
        theirs = time_llama(args, path, *TESTS[name]) if args.llama_bench else float("nan")
        print(f"  {name:14}{ours:7.1f} tok/s, llama.cpp {theirs:7.1f}: {ours / theirs:.2f}x", flush=True)
    beyond = private_megabytes() - imported - session._forward.cache.nbytes / 2**20
    plain = time_ours(args, session, 0, 0)
    adapted = time_ours(args, Session(get_peft_model(model, ExpertLoraConfig(r=16))), 0, 0)
    print(
        f"  private memory beyond the cache {beyond:.0f} MB; "
        f"a rank-16 adapter costs {1 - adapted / plain:.0%} of decode"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--llama-bench")
    parser.add_argument("--tests", nargs="+", default=list(TESTS), choices=list(TESTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--generate", action="store_true", help="also time model.generate on Granite, beside stock")
    args = parser.parse_args()
    if args.generate:
        print(
            f"generate: NF4 {generate_rate({'expert_format': 'nf4'}):.1f} tok/s, stock bf16 {generate_rate(None):.1f}"
        )
    for path in args.files:
        time_file(args, path)
        gc.collect()


if __name__ == "__main__":
    main()
