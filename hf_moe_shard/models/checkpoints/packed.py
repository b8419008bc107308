"""Our own packed checkpoints: safetensors under the model's names, described in `quantization_config`."""

from collections import defaultdict
from math import prod
from typing import Any

import torch
from torch import nn

from ...experts import Stored
from ...formats import PackedFormat, format_from_dict
from .entries import CheckpointError, Entry

METHOD = "moe_shard"
VERSION = 1
NEEDS_THIS_PACKAGE = "packed; pass config=hf_moe_shard.MoeShardConfig.from_pretrained(...)"
"""Saved as the config's `experts_implementation`, which stock Transformers refuses and quotes."""


def describe(model: nn.Module, base_id: str, revision: str | None, subfolder: str | None) -> dict[str, Any] | None:
    """The `quantization_config` to save, or None if nothing is packed."""
    groups = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, (format, shape) in module.layouts.items() if isinstance(module, Stored) else ():
            if isinstance(format, PackedFormat):
                shape = shape._replace(experts=getattr(module, "total_experts", 1))
                groups[format, shape[3 - module.rank :]].append(f"{prefix}.{name}")
    weights = [{"format": f.to_dict(), "shape": list(shape), "names": names} for (f, shape), names in groups.items()]
    base = {"base_id": base_id, "base_revision": revision, "base_subfolder": subfolder}
    return {"quant_method": METHOD, "version": VERSION, **base, "weights": weights} if weights else None


def check_version(described: dict[str, Any]) -> None:
    if described.get("version") != VERSION:
        raise CheckpointError(
            f"load: this packed model has format version {described.get('version')}, and this release of hf_moe_shard "
            f"reads version {VERSION}: upgrade it"
        )


def interpret(entries: dict[str, Entry], described: dict[str, Any]) -> dict[str, Entry]:
    entries = dict(entries)
    for group in described["weights"]:
        format: Any = format_from_dict(group["format"])
        for name in entries.keys() & set(group["names"]):
            stored, entry = entries[name], entries[name]._replace(shape=tuple(group["shape"]), format=format)
            size = (*entry.shape[:-2], format.expert_bytes(entry.matrix_shape))
            # Halves that were mapped from a GGUF file have more dimensions.
            if stored.dtype != torch.uint8 or stored.shape[:1] != size[:1] or prod(stored.shape) != prod(size):
                raise CheckpointError(f"load: {name} is {stored.dtype} {stored.shape}, but {format} needs uint8 {size}")
            entries[name] = entry
    return entries
