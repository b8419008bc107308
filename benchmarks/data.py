"""The time and private memory that `train` takes to reach its first step on a JSONL file of chats.

    python -m benchmarks.data MEGABYTES [FLAGS OF TRAIN]

The model is tiny, with Granite's tokenizer and template. The same run on eight examples is subtracted, so the
kernels must have been compiled by an earlier run.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from .harness import GRANITE, MANUAL, apart


def write_model(folder):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_local_experts": 8}
    config = AutoConfig.from_pretrained(GRANITE, **sizes, num_attention_heads=2, num_key_value_heads=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GRANITE).save_pretrained(folder)


def write_chats(path, size):
    """One to four exchanges each, of about 2.7 kB in all."""
    chance = random.Random(0)

    def turn(role, longest):
        start = chance.randrange(len(MANUAL) - longest)
        return {"role": role, "content": MANUAL[start : start + chance.randrange(longest // 4, longest)]}

    with path.open("w") as file:
        while file.tell() < size:
            turns = [t for _ in range(chance.randint(1, 4)) for t in (turn("user", 400), turn("assistant", 1200))]
            file.write(json.dumps({"messages": turns}) + "\n")


def private_bytes(process):
    """Anonymous memory, with a page that workers share counted once. Mapped files can be paged out, so they are not."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{member.pid}/smaps_rollup").read_text().partition("Pss_Anon:")[2].split()[0])
    return total * 1024


def one_step(folder, size, flags):
    """Seconds, and the peak of private memory in GB."""
    write_chats(data := folder / f"{size}.jsonl", size)
    command = ["train", "--model", folder / "model", "--data", data, "--output", folder / f"out-{size}", *flags]
    command += ["--max_steps", "1", "--per_device_train_batch_size", "1", "--save_strategy", "no"]
    environment, peak, start = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")}, 0, time.perf_counter()
    process = psutil.Popen([sys.executable, "-P", "-m", "hf_moe_shard", *command], env=environment)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, private_bytes(process))
        time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1e9


if __name__ == "__main__":
    megabytes, flags = float(sys.argv[1]), sys.argv[2:]
    with tempfile.TemporaryDirectory() as name:
        apart(write_model, f"{name}/model")
        (idle, floor), (seconds, peak) = (one_step(Path(name), size, flags) for size in (20_000, int(megabytes * 1e6)))
    print(f"Eight examples: {idle:.1f} s, {floor:.2f} GB. {megabytes:g} MB: {seconds:.1f} s, {peak:.2f} GB")
    print(f"{megabytes / (seconds - idle):.2f} MB/s, and {peak - floor:.2f} GB beyond the model")
