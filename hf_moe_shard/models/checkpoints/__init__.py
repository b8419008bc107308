"""Checkpoint readers. Each turns files into entries under the names that a float checkpoint would use."""

from collections.abc import Callable, Sequence
from typing import Any

from . import packed
from .entries import CheckpointError, Entry, read_safetensors
from .names import rename

_READERS: dict[str, Callable[[dict[str, Entry], dict[str, Any]], dict[str, Entry]]] = {packed.METHOD: packed.interpret}


def check_method(quantization: dict[str, Any] | None) -> None:
    if quantization and quantization.get("quant_method") not in _READERS:
        raise CheckpointError(
            f"load: the checkpoint is quantized with {quantization.get('quant_method')!r}; hf_moe_shard reads float "
            f"checkpoints and {', '.join(_READERS)}"
        )


def open_checkpoint(model: Any, paths: Sequence[str], quantization: dict[str, Any] | None) -> dict[str, Entry]:
    """The files' tensors under the model's own names. Only headers are read."""
    entries = read_safetensors(paths)
    if quantization:
        entries = _READERS[quantization["quant_method"]](entries, quantization)
    return rename(model, entries)


__all__ = ["CheckpointError", "Entry", "check_method", "open_checkpoint"]
