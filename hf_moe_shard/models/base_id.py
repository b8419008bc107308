"""How an adapter knows its base: by name, and by a few of its weights where the name is only a folder's."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..formats import GGUF, Shape
from .checkpoints import Entry
from .structure import layers_of

_GGUF_NAME_NOISE = re.compile(
    r"(^(ggml-)?model)?((^|[-._])(ud-)?([it]?q\d\w*|b?f16|f32|mxfp4\w*))?(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE
)


def default_base_id(name_or_path: str, gguf_file: str | None = None) -> str:
    """A Hub id as given, and a local path's last part. For a GGUF file, that is its name without the type."""
    path = Path(name_or_path)
    if not name_or_path or not path.exists():
        return name_or_path
    path = Path(os.path.abspath(path))
    return _cached_repo(path.parts) or _GGUF_NAME_NOISE.sub("", os.path.basename(gguf_file or "")) or path.name


def _cached_repo(parts: Sequence[str]) -> str | None:
    """The Hub id, if these are the parts of a snapshot's path in the Hub's cache."""
    if len(parts) > 2 and parts[-2] == "snapshots" and parts[-3].startswith("models--"):
        return "/".join(parts[-3].split("--")[1:])
    return None


def stated_base_id(stated: str, ours: str) -> str:
    """PEFT records whatever was passed to `from_pretrained`, which may be a path on another machine."""
    parts = stated.replace("\\", "/").rstrip("/").split("/")
    if repo := _cached_repo(parts):
        return repo
    is_path = len(parts) != 2 or parts[0] in ("", ".", "..") or os.path.isdir(stated)
    same_name = parts[-1] == ours.rpartition("/")[2] and (is_path or "/" not in ours)
    return ours if same_name else parts[-1] if is_path else stated


def sample_of(model: Any, entries: Mapping[str, Entry], quantized: bool) -> dict[str, list[float]]:
    """The start of an embedding's row and, from a float checkpoint, of each matrix in the last layer."""
    if "/" in model.base_id or (model.config.base_id and not model.config.base_subfolder):
        return {}  # The Hub, or the caller, has named it.
    layer, sample = f"{next(reversed(layers_of(model)), None)}.", {}
    for name, entry in entries.items():
        if name.startswith(layer) and len(entry.shape) > 1 and not quantized:
            sample[name.removeprefix(layer)] = entry.read(slice(1)).flatten()[:8]
    name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    if (found := entries.get(f"{name}.weight")) and (found.format is None or isinstance(found.format, GGUF)):
        row = found.read(slice(index := min(1000, found.shape[0] // 2), index + 1))
        row = found.format.decode(row.flatten(), Shape(1, 1, found.shape[1])) if found.format else row
        sample["embedding"] = row.flatten()[:64]
    return {name: values.float().tolist() for name, values in sample.items()}


def same_base(first: dict[str, list[float]], second: dict[str, list[float]]) -> bool:
    """Whether two samples can be of one model. Any format keeps an embedding's direction, and bf16 keeps 8 bits."""
    for name in first.keys() & second.keys():
        one, other = (torch.tensor(sample[name]).nan_to_num() for sample in (first, second))
        if one.shape != other.shape or (one - other).norm() > 0.7 * one.norm():
            return False
        if min(len(first), len(second)) > 1 and not one.allclose(other, rtol=2**-7, atol=1e-6):
            return False
    return True
