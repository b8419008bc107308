"""Checkpoint readers. They turn files into entries under the names that the model gives its tensors."""

import re
from collections.abc import Sequence
from typing import Any

from ...experts import Experts
from ...upstream.transformers import SAVED_CONVERSIONS
from . import gguf, packed
from .conversions import transposed
from .entries import CheckpointError, Entry, read_safetensors
from .methods import check_method, expected_formats, method_of
from .names import rename
from .quantized import read_matrices

_FOR_ACTIVATIONS = re.compile(
    r"[._]((input|output|activation|input_global|[qkv]|kv|prob)_(scale|zero_point)|[kv]_bias|qscale_act)$"
)
"""Activations and the attention cache are never quantized here, so what calibrates them goes unused."""


def open_checkpoint(model: Any, paths: Sequence[str], quantization: dict[str, Any]) -> dict[str, Entry]:
    """The files' tensors under the model's own names. No weight is read yet."""
    method = method_of(quantization)
    foreign = quantization and method not in (gguf.METHOD, packed.METHOD)
    if method == gguf.METHOD:
        entries = gguf.read_entries(gguf.read_header(list(paths)), model.config)
    else:
        entries = read_safetensors(paths)
        if quantization:
            entries = (read_matrices if foreign else packed.interpret)(entries, quantization)
    entries, rules = rename(model, entries)
    SAVED_CONVERSIONS.set(model, rules)  # Saving undoes them.
    if foreign:
        _turn_stacks(model, entries)
        for name in entries.keys() - model.state_dict().keys():
            # AutoGPTQ gave every layer a bias, of zeros where the model has none.
            padding = method in ("gptq", "auto-round") and name.endswith(".bias") and not entries[name].whole().any()
            if padding or _FOR_ACTIVATIONS.search(name):
                del entries[name]
    return entries


def _turn_stacks(model: Any, entries: dict[str, Entry]) -> None:
    """Packed stacks are held as `[E, N, K]`, even in families such as gpt-oss that may store them as `[E, K, N]`.

    One of a layer's two may be square, so either one's shape decides for both.
    """
    for prefix, module in model.named_modules():
        if isinstance(module, Experts) and module.is_transposed:
            shapes = {f"{prefix}.{name}": shape for name, (_, shape) in module.layouts.items()}
            turnable = [name for name in shapes if name in entries and entries[name].transposed]
            if any(entries[name].shape != shapes[name] for name in turnable):
                entries |= {name: transposed(entries[name]) for name in turnable}
