"""Fitting `train` into its budget of memory, by the choices that do not change its result."""

import os
import re
from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch
from transformers import TrainerCallback

from ..models.offload_folder import DEFAULT_FOLDER
from ..models.placement import shards_at_load
from ..models.structure import layers_of
from ..training.planning import Planner, Setting
from .examples import Data, say
from .plan import FORMAT_FLAGS, GIB, HOST_SHARE, free_ram, planner_for, setting_of, summary, table, train_command

TOLERANCE = 1.15
"""Without --max_memory, a run is stopped only if a typical batch is over by more than the estimate's own error."""


def fit_run(options: Namespace, config: Any, args: Any, data: Data) -> Setting:
    """Choose for the longest batch, and set the config's offloading to match."""
    planner, budget, (typical, longest) = planner_for(options, config), _budget(options, args), data.row_lengths()
    rows, device = args.per_device_train_batch_size, "cpu" if args.device.type == "cpu" else "cuda"
    fields = {
        "checkpointing": bool(args.activation_checkpointing),
        "expert_parallel_size": options.expert_parallel_size,
        "sharded": shards_at_load(config.shard_options),
        "optim": args.optim.value,
        "trained_whole": tuple(options.modules_to_save or ()),
    } | ({} if options.target_experts else {"expert_rank": 0})
    stated = any(re.match(r"--(no.)?(gradient|activation).checkpointing", word) for word in options.argv)
    # What a tower keeps is not estimated.
    wanted = setting_of(options, rows * longest, args.world_size, device, not (stated or data.has_images), **fields)
    if torch.distributed.is_initialized() or options.engine != "auto":
        wanted = replace(wanted, offload=bool(wanted.offload))
    if not (chosen := planner.fit(wanted, budget)):
        chosen = replace(wanted, offload=wanted.offload is not False, kept_layers=0)
        estimate = planner.estimate(chosen if options.max_memory else replace(chosen, tokens=rows * typical))
        # Whole copies of a model on one host share its mapped file.
        shared = config.gguf_file and device == "cpu" and not (chosen.sharded or chosen.offload or options.max_memory)
        needed = estimate.peak - (estimate.memory["weights"] if shared else 0)
        if needed > (1 if options.max_memory else TOLERANCE) * budget and not options.skip_memory_check:
            raise MemoryError(
                f"This run would not fit in {budget / GIB:.1f} GiB a rank.\n{table(estimate)}\n"
                f"--skip_memory_check tries it anyway. {_nearest(planner, wanted, budget, options, args)}"
            )
    config.offload_experts = bool(chosen.offload)
    if planner.estimate(chosen).offloaded > HOST_SHARE * free_ram():
        config.offload_folder = config.offload_folder or DEFAULT_FOLDER
    say(summary(planner, chosen))
    return chosen


def _budget(options: Namespace, args: Any) -> float:
    if options.max_memory:
        return GIB * options.max_memory
    if args.device.type == "cuda":
        # The estimate counts the context, which this process has made already.
        return min(torch.cuda.mem_get_info(args.device)[0] + GIB / 2, torch.cuda.mem_get_info(args.device)[1])
    return free_ram() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _nearest(planner: Planner, wanted: Setting, budget: float, options: Namespace, args: Any) -> str:
    """Smaller batches that add up to the same steps; failing that, another format or rank."""
    rows = args.per_device_train_batch_size
    for parts in (count for count in range(1, rows + 1) if rows % count == 0):
        if found := planner.fit(smaller := replace(wanted, tokens=wanted.tokens // parts), budget):
            break
    found = found or planner.recommend(smaller, budget, HOST_SHARE * free_ram())
    if not found or (options.adapter and found.expert_rank != wanted.expert_rank):
        return "No format or rank fits: lower --max_length, or add memory."
    names = {name: name for name in (*FORMAT_FLAGS, "expert_parallel_size")} | {"expert_r": "expert_rank"}
    flags = {
        flag: getattr(found, name) for flag, name in names.items() if getattr(found, name) != getattr(wanted, name)
    }
    if parts > 1:
        flags["per_device_train_batch_size"] = rows // parts
        flags["gradient_accumulation_steps"] = args.gradient_accumulation_steps * parts
    words = [word.replace(args.hub_token, "TOKEN") if args.hub_token else word for word in options.argv]
    return f"The nearest command that fits is:\n{train_command(wanted.ranks, words, flags)}"


class KeepActivations(TrainerCallback):
    """Spares the last layers their recomputation. Backward frees theirs first, before most gradients exist."""

    def __init__(self, layers: int) -> None:
        self.layers = layers

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        for layer in [*layers_of(model).values()][::-1][: self.layers]:
            layer.gradient_checkpointing = False  # type: ignore[assignment]
