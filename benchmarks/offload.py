"""Run `hf-moe-shard train` on rows of one length, and report its speed, its memory and the plan's. Linux only.

    python -m benchmarks.offload --model qwen3.gguf --expert_r 4 --max_memory 6GB

Flags are `train`'s, over these defaults: three steps of 1,024 tokens, and a temporary output folder.
"""

import hashlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from .harness import MANUAL


def counters():
    text = Path("/proc/self/status").read_text() + Path("/proc/self/io").read_text()
    return {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+)", text)}


def main(flags):
    from hf_moe_shard.cli import main as command
    from hf_moe_shard.cli import train

    marks, private = [], [0]

    class Watched(train.Progress):
        def on_step_begin(self, *args, **kwargs):
            marks.append((time.perf_counter(), counters()["read_bytes"]))

        def on_optimizer_step(self, *args, **kwargs):
            (start, read), now = marks.pop(), counters()
            private.append(now["RssAnon"])
            print(
                f"{time.perf_counter() - start:.2f} s, {(now['read_bytes'] - read) / 1e9:.1f} GB from disk", flush=True
            )

    train.Progress = Watched
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "data.jsonl"), Path(folder, "adapter")
        data.write_text("\n".join(json.dumps({"text": MANUAL[at : at + 20_000]}) for at in range(0, 320_000, 20_000)))
        defaults = "--max_steps 3 --max_length 1024 --per_device_train_batch_size 1 --logging_steps 1"
        command(["train", "--data", str(data), "--output", str(output), *defaults.split(), *flags])
        print(f"peak resident {counters()['VmHWM'] / 2**20:.2f} GiB; private at a step {max(private) / 2**20:.2f} GiB")
        with (output / "adapter_model.safetensors").open("rb") as file:
            print("adapter", hashlib.file_digest(file, "sha256").hexdigest()[:16])


if __name__ == "__main__":
    main(sys.argv[1:])
