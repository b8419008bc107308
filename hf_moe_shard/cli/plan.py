"""`hf-moe-shard plan`"""

import shlex
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers.training_args import OptimizerNames

from ..training.planning import Estimate, Planner, Setting
from .loading import load_config

GIB = 2**30
HOST_SHARE = 0.75
"""How much of a host's memory offloaded experts may take."""
FORMAT_FLAGS = ("expert_format", "dense_format", "nf4_block_size", "nf4_double_quant")


def run(options: Namespace) -> None:
    if options.gpus < 0 or min(options.max_length, options.batch_size) <= 0:
        raise ValueError("--gpus must be at least 0, and the other sizes above 0")
    device, ranks = ("cpu", 1) if options.cpu or not options.gpus else ("cuda", options.gpus)
    if device == "cuda" and not options.max_memory:
        raise ValueError("Give each GPU's memory, as in --gpu_memory 24, or plan for this machine with --cpu")
    planner, asked = planner_for(options, load_config(options)), options.gradient_checkpointing
    fields = {"optim": OptimizerNames(options.optim).value, "checkpointing": asked is not False}
    wanted = setting_of(options, options.batch_size * options.max_length, ranks, device, asked is None, **fields)
    budget = GIB * options.max_memory if options.max_memory else free_ram()
    host = HOST_SHARE * (GIB * options.host_memory if options.host_memory else psutil.virtual_memory().total)
    chosen = planner.recommend(wanted, budget, host)
    s = chosen or planner.smallest(wanted)
    layout = f"experts over {s.expert_parallel_size}, all sharded by ZeRO-3" if s.sharded else "none sharded"
    billions, estimate = sum(planner.values.values()) / 1e9, planner.estimate(s)
    print(f"{billions:.1f}B parameters; {s.ranks} rank(s), {layout}; {s.tokens:,} tokens a batch")
    print(summary(planner, s))
    if s.expert_rank < wanted.expert_rank:
        print(f"The experts' rank is lowered from {wanted.expert_rank} to {s.expert_rank}.")
    if on_disk := estimate.offloaded > host:
        print("The host's memory cannot hold them all, so each step will read experts from the disk.")
    print(f"\n{table(estimate)}\n\n{_command(options, s, on_disk)}")
    if not chosen:
        raise MemoryError(
            f"No setting fits {ranks} × {budget / GIB:.3g} GiB. Above is the smallest: add ranks, or lower --max_length"
        )


def free_ram() -> float:
    """What this process holds, and what it could still take, within a container's limit."""
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()))
    return free


def planner_for(options: Namespace, config: Any) -> Planner:
    return Planner(config, None if options.dtype == "auto" else getattr(torch, options.dtype))


def setting_of(options: Namespace, tokens: int, ranks: int, device: str, may_keep: bool, **fields: Any) -> Setting:
    """With `may_keep`, layers may keep their activations. Several ranks never choose, as they could disagree."""
    if options.offload_experts and (ranks > 1 or options.full_finetune):
        raise ValueError("--offload_experts is for one process, and cannot go with --full_finetune")
    fields = {name: getattr(options, name) for name in FORMAT_FLAGS} | fields
    fields.setdefault("expert_rank", options.expert_r or options.lora_r)
    fields["kept_layers"] = None if may_keep and ranks == 1 else 0
    fields["offload"] = options.offload_experts if ranks == 1 and not options.full_finetune else False
    return Setting(
        tokens, ranks, rank=options.lora_r, full_finetune=bool(options.full_finetune), device=device, **fields
    )


def summary(planner: Planner, s: Setting) -> str:
    estimate, recomputed = planner.estimate(s), planner.layers - (s.kept_layers or 0) if s.checkpointing else 0
    offload = f"; offloading {estimate.offloaded / GIB:.1f} GiB of experts" if s.offload else ""
    return f"Planned peak {estimate.peak / GIB:.2f} GiB; recomputing {recomputed} of {planner.layers} layers{offload}"


def table(estimate: Estimate) -> str:
    sections = {"Memory per rank": estimate.memory | {"peak": estimate.peak}}
    if any(estimate.traffic.values()):
        sections["Sent per rank and batch"] = estimate.traffic
    rows = (
        f"{title}\n" + "\n".join(f"  {name:16}{size / GIB:8.2f} GiB" for name, size in sizes.items())
        for title, sizes in sections.items()
    )
    return "\n".join(rows)


def train_command(ranks: int, words: list[str], flags: dict[str, Any]) -> str:
    start = ["torchrun", f"--nproc-per-node={ranks}", "-m", "hf_moe_shard"] if ranks > 1 else ["hf-moe-shard"]
    given = (
        word
        for name, value in flags.items()
        if value and value != "auto"
        for word in ([f"--{name}"] if value is True else [f"--{name}", str(value)])
    )
    return shlex.join([*start, *words, *given])


def _command(options: Namespace, s: Setting, on_disk: bool) -> str:
    flags = {"model": options.model, "data": "data.jsonl", "output": "adapter"}
    flags |= {name: getattr(options, name) for name in ("gguf_file", "revision", "base_id", "dtype", "full_finetune")}
    flags |= {name: getattr(s, name) for name in FORMAT_FLAGS}
    flags |= {
        "expert_parallel_size": s.sharded and s.expert_parallel_size,
        "lora_r": s.rank,
        "expert_r": s.expert_rank != s.rank and s.expert_rank,
        "max_length": options.max_length,
        "per_device_train_batch_size": options.batch_size,
        "optim": s.optim != Setting.optim and s.optim,
        "gradient_checkpointing": {True: "true", False: "false"}.get(options.gradient_checkpointing),
        "offload_experts": s.offload,
        "offload_folder": options.offload_folder or (on_disk and not options.gguf_file and "offload"),
        "use_cpu": s.device == "cpu",
        "max_memory": s.device == "cpu" and options.max_memory and f"{options.max_memory:g}GB",
    }
    return train_command(s.ranks, ["train"], flags)
