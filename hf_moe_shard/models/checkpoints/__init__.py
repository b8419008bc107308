"""Checkpoint readers. Each turns files into entries under the names that a float checkpoint would use."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...formats import GGUF, PackedFormat
from ...upstream import Private
from . import bitsandbytes, fp8, gguf, int4, mxfp4, packed
from .entries import CheckpointError, Entry, read_safetensors
from .names import rename

SAVED_CONVERSIONS = Private("transformers.core_model_loading", "_weight_conversions")


class _Reader(NamedTuple):
    read: Callable[[dict[str, Entry], dict[str, Any]], dict[str, Entry]]
    check: Callable[[dict[str, Any]], PackedFormat | None] = lambda settings: None
    """Refuses from the config alone, before any download, or gives the format that the config names."""


_READERS = {
    packed.METHOD: _Reader(packed.interpret),
    "awq": _Reader(int4.read_awq, int4.check_awq),
    "gptq": _Reader(int4.read_gptq, int4.check_gptq),
    "compressed-tensors": _Reader(int4.read_compressed, int4.check_compressed),
    "bitsandbytes": _Reader(bitsandbytes.read, bitsandbytes.check),
    "fp8": _Reader(fp8.read, fp8.check),
    "mxfp4": _Reader(mxfp4.read, lambda settings: GGUF("MXFP4")),
}


def _reader(quantization: dict[str, Any]) -> _Reader:
    method = quantization.get("quant_method")
    name = str(getattr(method, "value", method)).lower()
    if name not in _READERS:
        raise CheckpointError(
            f"load: the checkpoint is quantized with {method!r}; hf_moe_shard reads float checkpoints, GGUF files and "
            f"{', '.join(_READERS)}"
        )
    return _READERS[name]


def check_method(quantization: dict[str, Any]) -> PackedFormat | None:
    return _reader(quantization).check(quantization) if quantization else None


def open_checkpoint(model: Any, paths: Sequence[str], quantization: dict[str, Any]) -> dict[str, Entry]:
    """The files' tensors under the model's own names. Only headers are read."""
    if quantization.get("quant_method") == gguf.METHOD:
        entries = gguf.read_entries(gguf.read_header(list(paths)), model.config)
    else:
        entries = read_safetensors(paths)
        entries = _reader(quantization).read(entries, quantization) if quantization else entries
    renamed, rules = rename(model, entries)
    SAVED_CONVERSIONS.set(model, rules)  # Saving undoes them.
    if quantization.get("quant_method") == "gptq":
        # AutoGPTQ gave every layer a bias, of zeros where the model has none.
        for name in renamed.keys() - model.state_dict().keys():
            if name.endswith(".bias") and not renamed[name].whole().any():
                del renamed[name]
    return renamed


__all__ = ["CheckpointError", "Entry", "check_method", "gguf", "open_checkpoint"]
