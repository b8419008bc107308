"""`hf-moe-shard plan`, and the choices that `train` makes with it."""

import os
import re
import shlex
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers.training_args import OptimizerNames

from ..kernels.memory import keep_heap_small
from ..models.offload_folder import DEFAULT_FOLDER
from ..models.placement import shards_at_load
from ..training.planning import Estimate, Planner, Setting
from .loading import load_config

GIB = 2**30
HOST_SHARE = 0.75
"""How much of a host's memory offloaded experts may take."""
TOLERANCE = 1.15
"""Without --max_memory, a run is stopped only if a typical batch is over by more than the estimate's own error."""
FORMAT_FLAGS = ("expert_format", "dense_format", "nf4_block_size", "nf4_double_quant")


def run(options: Namespace) -> None:
    if options.gpus < 0 or min(options.max_length, options.batch_size) <= 0:
        raise ValueError("--gpus must be at least 0, and the other sizes above 0")
    device, ranks = ("cpu", 1) if options.cpu or not options.gpus else ("cuda", options.gpus)
    if device == "cuda" and not options.max_memory:
        raise ValueError("Give each GPU's memory, as in --gpu_memory 24, or plan for this machine with --cpu")
    planner, asked = Planner(load_config(options), options.dtype), options.gradient_checkpointing
    wanted = _setting(options, options.batch_size * options.max_length, ranks, device, may_keep=asked is None)
    wanted = replace(wanted, optim=OptimizerNames(options.optim).value, checkpointing=asked is not False)
    wanted = replace(wanted, keeps_gradients=ranks > 1)
    budget = GIB * options.max_memory if options.max_memory else _free()
    host = HOST_SHARE * (GIB * options.host_memory if options.host_memory else psutil.virtual_memory().total)
    s = planner.recommend(wanted, budget, host)
    layout = f"experts over {s.expert_parallel_size}, all sharded by ZeRO-3" if s.sharded else "none sharded"
    billions, estimate = sum(planner.values.values()) / 1e9, planner.estimate(s)
    print(f"{billions:.1f}B parameters; {s.ranks} rank(s), {layout}; {s.tokens:,} tokens a batch")
    print(_summary(planner, s))
    if s.expert_rank < wanted.expert_rank:
        print(f"The experts' rank is lowered from {wanted.expert_rank} to {s.expert_rank}.")
    if on_disk := estimate.offloaded > host:
        print("The host's memory cannot hold all the experts, so each step will read some from the disk.")
    flags = {"model": options.model, "data": "data.jsonl", "output": "adapter"}
    flags |= {name: getattr(options, name) for name in ("gguf_file", "revision", "base_id", "dtype", "full_finetune")}
    flags |= _flags(s) | {
        "max_length": options.max_length,
        "per_device_train_batch_size": options.batch_size,
        "gradient_checkpointing": asked is not None and str(asked).lower(),
        "offload_experts": s.offload,
        "offload_folder": options.offload_folder or (on_disk and not options.gguf_file and "offload"),
        "use_cpu": device == "cpu",
        "max_memory": device == "cpu" and options.max_memory and f"{options.max_memory:g}GB",
    }
    print(f"\n{_table(estimate)}\n\n{_command(ranks, ['train'], flags)}")
    if not planner.fit(s, budget):
        raise MemoryError(f"No setting fits {ranks} × {budget / GIB:.3g} GiB, and above is the smallest")


def fit_run(options: Namespace, config: Any, args: Any, data: Any) -> tuple[Setting, str]:
    """What `train` does about memory, chosen for its longest batch, and a summary. Sets the config's offloading."""
    planner, (typical, longest) = Planner(config, options.dtype), data.row_lengths()
    budget = GIB * options.max_memory if options.max_memory else _free(args.device)
    rows, device = args.per_device_train_batch_size, "cpu" if args.device.type == "cpu" else "cuda"
    stated = any(re.match(r"--(no.)?(gradient|activation).checkpointing", word) for word in options.argv)
    wanted = replace(
        # What a tower keeps is not estimated.
        _setting(options, rows * longest, args.world_size, device, may_keep=not (stated or data.has_images)),
        checkpointing=bool(args.activation_checkpointing),
        expert_parallel_size=options.expert_parallel_size,
        sharded=shards_at_load(config.shard_options),
        optim=args.optim.value,
        expert_rank=(options.expert_r or options.lora_r) if options.target_experts else 0,
        trained_whole=tuple(options.modules_to_save or ()),
        dropout=options.lora_dropout > 0,
        keeps_gradients=args.world_size > 1 or args.gradient_accumulation_steps > 1,
    )
    if not (chosen := planner.fit(wanted, budget)):
        chosen = replace(wanted, offload=wanted.offload is not False, kept_layers=0)
        estimate = planner.estimate(chosen if options.max_memory else replace(chosen, tokens=rows * typical))
        # Whole copies of a model on one host share its mapped file.
        shared = config.gguf_file and device == "cpu" and not (chosen.sharded or chosen.offload or options.max_memory)
        needed = estimate.peak - (estimate.memory["weights"] if shared else 0)
        if needed > (1 if options.max_memory else TOLERANCE) * budget and not options.skip_memory_check:
            raise MemoryError(
                f"This run would not fit in {budget / GIB:.1f} GiB a rank.\n{_table(estimate)}\n"
                f"--skip_memory_check tries it anyway. {_nearest(planner, wanted, budget, options, args)}"
            )
    if planner.estimate(chosen).peak > budget / 2:
        keep_heap_small()
    config.offload_experts = bool(chosen.offload)
    if planner.estimate(chosen).offloaded > HOST_SHARE * _free():
        config.offload_folder = config.offload_folder or DEFAULT_FOLDER
    return chosen, _summary(planner, chosen)


def _nearest(planner: Planner, wanted: Setting, budget: float, options: Namespace, args: Any) -> str:
    """Smaller batches that add up to the same steps; failing that, another format or rank."""
    rows = args.per_device_train_batch_size
    for parts in (count for count in range(1, rows + 1) if rows % count == 0):
        smaller = replace(wanted, tokens=wanted.tokens // parts, keeps_gradients=wanted.keeps_gradients or parts > 1)
        if found := planner.fit(smaller, budget):
            break
    found = found or planner.recommend(smaller, budget, HOST_SHARE * _free())
    if not planner.fit(found, budget) or (options.adapter and found.expert_rank != wanted.expert_rank):
        return "No format or rank fits: lower --max_length, or add memory."
    flags = {name: value for name, value in _flags(found).items() if value != _flags(wanted)[name]}
    if parts > 1:
        flags["per_device_train_batch_size"] = rows // parts
        flags["gradient_accumulation_steps"] = args.gradient_accumulation_steps * parts
    words = [word.replace(args.hub_token, "TOKEN") if args.hub_token else word for word in options.argv]
    return f"The nearest command that fits is:\n{_command(wanted.ranks, words, flags)}"


def _free(device: torch.device | None = None) -> float:
    """On a CPU, this rank's share of what the process holds and could still take, within a container's limit."""
    if device and device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()))
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _setting(options: Namespace, tokens: int, ranks: int, device: str, may_keep: bool) -> Setting:
    """With `may_keep`, layers may keep their activations. Ranks choose nothing, as they could disagree."""
    alone, trains_all = ranks == 1 and not torch.distributed.is_initialized(), bool(options.full_finetune)
    if options.offload_experts and (trains_all or not alone):
        raise ValueError("--offload_experts is for one process, and cannot go with --full_finetune")
    given: dict[str, Any] = {name: getattr(options, name) for name in FORMAT_FLAGS} | {"device": device}
    given |= {"rank": options.lora_r, "expert_rank": options.expert_r or options.lora_r, "full_finetune": trains_all}
    offload = options.offload_experts if alone and not trains_all else False
    return Setting(tokens, ranks, offload=offload, kept_layers=None if may_keep and alone else 0, **given)


def _summary(planner: Planner, s: Setting) -> str:
    estimate, recomputed = planner.estimate(s), planner.layers - (s.kept_layers or 0) if s.checkpointing else 0
    offload = f"; offloading {estimate.offloaded / GIB:.1f} GiB of experts" if s.offload else ""
    return f"Planned peak {estimate.peak / GIB:.2f} GiB; recomputing {recomputed} of {planner.layers} layers{offload}"


def _table(estimate: Estimate) -> str:
    sections = {"Memory per rank": estimate.memory | {"peak": estimate.peak}}
    if any(estimate.traffic.values()):
        sections["Sent per rank and batch"] = estimate.traffic
    rows = (
        f"{title}\n" + "\n".join(f"  {name:16}{size / GIB:8.2f} GiB" for name, size in sizes.items())
        for title, sizes in sections.items()
    )
    return "\n".join(rows)


def _flags(s: Setting) -> dict[str, Any]:
    return {name: getattr(s, name) for name in FORMAT_FLAGS} | {
        "expert_parallel_size": s.sharded and s.expert_parallel_size,
        "lora_r": s.rank,
        "expert_r": s.expert_rank,
        "optim": s.optim != Setting.optim and s.optim,
    }


def _command(ranks: int, words: list[str], flags: dict[str, Any]) -> str:
    start = ["torchrun", f"--nproc-per-node={ranks}", "-m", "hf_moe_shard"] if ranks > 1 else ["hf-moe-shard"]
    for name, value in flags.items():
        if value and value != "auto":
            words = [*words, f"--{name}"] if value is True else [*words, f"--{name}", str(value)]
    return shlex.join([*start, *words])
