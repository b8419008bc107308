"""What the CPU benchmarks share: models, text, a timed training step, and a process for each side."""

import importlib
import json
import os
import pydoc_data.topics
import resource
import statistics
import subprocess
import sys
import time

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MANUAL = "\n".join(pydoc_data.topics.topics.values())
"""Python's own: real text, so that routing is as skewed as in use."""
_RESULT = "result: "


def build_model(repo, rank=16, options=None, **loading):
    """Ours with these `MoeShardConfig` options, or stock with none. Rank 0 adds no adapter."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    if options is None:
        model = AutoModelForCausalLM.from_pretrained(repo, **loading)
        targets = {"target_modules": ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        # Adapters in the model's dtype are stock's fastest setting.
        lora = LoraConfig(r=rank or 1, lora_alpha=2 * rank, **targets)
        return get_peft_model(model, lora, autocast_adapter_dtype=False) if rank else model

    from hf_moe_shard import ExpertLoraConfig, MoeShardConfig

    config = MoeShardConfig.from_pretrained(repo, **options)
    model = AutoModelForCausalLM.from_pretrained(repo, config=config, **loading)
    return get_peft_model(model, ExpertLoraConfig(r=rank, lora_alpha=2 * rank)) if rank else model


def text_batches(steps, batch, length):
    import torch
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(GRANITE)(MANUAL, verbose=False).input_ids
    return torch.tensor(ids[: steps * batch * length]).view(steps, batch, length)


def seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def step_seconds(model, batches):
    """The median of forward, backward, clipping and fused AdamW. The first batch only warms up."""
    import torch

    trainable = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-4, fused=True)

    def step(inputs):
        model(**inputs, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return statistics.median([seconds(step, inputs) for inputs in batches][1:])


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def apart(function, *arguments, ranks=1, timeout=400):
    """Run it in a fresh process, or on ranks of one thread each. Gives rank 0's result, or a text saying why not."""
    module = sys.modules[function.__module__].__spec__.name
    launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", "-m"] if ranks > 1 else []
    command = [sys.executable, "-m", *launcher, __spec__.name, module, function.__name__, json.dumps(arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            return f"not finished in {timeout} s"
    if _RESULT in output:
        return json.loads(output.rpartition(_RESULT)[2].splitlines()[0])
    return next((line for line in errors.splitlines() if "Error: " in line), f"exit {process.returncode}")[:300]


if __name__ == "__main__":
    result = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3]))
    if os.environ.get("RANK", "0") == "0":
        print(_RESULT + json.dumps(result), flush=True)
