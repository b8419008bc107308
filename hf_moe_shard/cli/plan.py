"""`hf-moe-shard plan`, and the check that `train` makes with it."""

import os
import shlex
from argparse import Namespace
from dataclasses import replace
from typing import Any

import psutil
import torch

from ..models.placement import shards_at_load
from ..training.planning import Estimate, Planner, Setting
from .loading import load_config

HEADROOM = 0.95
TOLERANCE = 1.15
"""A run is stopped only if it is over by more than the estimate's own error."""
FORMAT_FLAGS = ("expert_format", "dense_format", "nf4_block_size", "nf4_double_quant")


def run(options: Namespace) -> None:
    if options.gpus < 0 or min(options.gpu_memory, options.max_length, options.batch_size) <= 0:
        raise ValueError("--gpus must be at least 0, and the other sizes above 0")
    planner = _planner(options, load_config(options))
    tokens, device = options.batch_size * options.max_length, "cuda" if options.gpus else "cpu"
    wanted = _setting(options, tokens, max(1, options.gpus), device, checkpointing=options.gradient_checkpointing)
    limit = options.gpu_memory * 2**30
    chosen = planner.recommend(wanted, HEADROOM * limit)
    if chosen is None:
        spread = replace(wanted, sharded=wanted.ranks > 1, expert_parallel_size=wanted.ranks)
        formats = ["auto"] if planner.is_packed or options.full_finetune else ["auto", "nf4"]
        print(_table(min((planner.estimate(replace(spread, expert_format=f)) for f in formats), key=lambda e: e.peak)))
        raise MemoryError(
            f"No setting fits {wanted.ranks} × {options.gpu_memory:g} GiB: add ranks, or lower --max_length"
        )
    layout = "each with the whole model"
    if chosen.sharded:
        layout = f"experts over {chosen.expert_parallel_size}, all sharded by ZeRO-3"
    billions = sum(planner.values.values()) / 1e9
    print(f"{billions:.1f}B parameters; {chosen.ranks} rank(s), {layout}; {chosen.tokens:,} tokens a batch\n")
    print(_table(planner.estimate(chosen)))
    print(f"\n{_command(options, chosen)}")


def check_fits(options: Namespace, config: Any, args: Any, tokens: int) -> None:
    device = "cuda" if args.device.type == "cuda" else "cpu"
    if device == "cuda":
        limit = torch.cuda.get_device_properties(args.device).total_memory
    else:
        limit = psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    sharded = shards_at_load(config.shard_options)
    layout = {"expert_parallel_size": options.expert_parallel_size, "sharded": sharded}
    setting = _setting(options, tokens, args.world_size, device, bool(args.activation_checkpointing), **layout)
    estimate = _planner(options, config).estimate(setting)
    # A CPU pages a mapped file in and out as it needs.
    mapped = estimate.memory["weights"] if config.gguf_file and device == "cpu" and not sharded else 0
    if estimate.peak - mapped > TOLERANCE * limit:
        raise MemoryError(
            f"This run would not fit in {limit / 2**30:.1f} GiB a rank.\n{_table(estimate)}\n"
            "`hf-moe-shard plan` finds settings that do; --skip_memory_check tries it anyway."
        )


def _planner(options: Namespace, config: Any) -> Planner:
    return Planner(config, None if options.dtype == "auto" else getattr(torch, options.dtype))


def _setting(options: Namespace, tokens: int, ranks: int, device: str, checkpointing: bool, **layout: Any) -> Setting:
    given = {name: getattr(options, name) for name in FORMAT_FLAGS} | layout
    given |= {"rank": options.lora_r, "expert_rank": options.expert_r or options.lora_r}
    trains_all = bool(options.full_finetune)
    return Setting(tokens, ranks, full_finetune=trains_all, checkpointing=checkpointing, device=device, **given)


def _table(estimate: Estimate) -> str:
    sections = {"Memory per rank": estimate.memory | {"peak": estimate.peak}}
    if any(estimate.traffic.values()):
        sections["Sent per rank and batch"] = estimate.traffic
    rows = (
        f"{title}\n" + "\n".join(f"  {name:16}{size / 2**30:8.2f} GiB" for name, size in sizes.items())
        for title, sizes in sections.items()
    )
    return "\n".join(rows)


def _command(options: Namespace, s: Setting) -> str:
    start = ["torchrun", f"--nproc-per-node={s.ranks}", "-m", "hf_moe_shard"] if s.ranks > 1 else ["hf-moe-shard"]
    flags = {"model": options.model, "data": "data.jsonl", "output": "adapter"}
    flags |= {name: getattr(options, name) for name in ("gguf_file", "revision", "base_id", "dtype", "full_finetune")}
    flags |= {name: getattr(s, name) for name in FORMAT_FLAGS}
    flags |= {
        "expert_parallel_size": s.sharded and s.expert_parallel_size,
        "lora_r": s.rank,
        "expert_r": s.expert_rank != s.rank and s.expert_rank,
    }
    flags |= {"max_length": options.max_length, "per_device_train_batch_size": options.batch_size}
    flags |= {"gradient_checkpointing": not s.checkpointing and "false"}
    words = (
        word
        for name, value in flags.items()
        if value and value != "auto"
        for word in ([f"--{name}"] if value is True else [f"--{name}", str(value)])
    )
    return shlex.join([*start, "train", *words])
