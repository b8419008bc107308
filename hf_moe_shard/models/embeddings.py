"""Whether a model's embedding and head are still its checkpoint's. If not, an adapter must carry them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .checkpoints import Entry

ROWS_AT_ONCE = 4096


class LoadedEmbeddings:
    """Compares with the checkpoint's file, since a write through `.data` leaves no other trace."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.entries: dict[str, tuple[Entry, torch.dtype]] = {}

    def __deepcopy__(self, memo: dict) -> "LoadedEmbeddings":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle cannot take open files along."""
        return vars(self) | {"entries": dict.fromkeys(self.entries)}

    def find(self, model: Any, entries: Mapping[str, Entry]) -> None:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        for prefix, module in model.named_modules():
            for name, parameter in module.named_parameters(prefix) if module in ends else ():
                if entry := entries.get(name) or entries.get(model.all_tied_weights_keys.get(name)):
                    self.entries[name] = entry, parameter.dtype

    def resized(self, config: Any) -> bool:
        return config.get_text_config().vocab_size != self.vocabulary

    def differ(self, name: str, weight: Tensor) -> bool:
        """Where the checkpoint cannot be read again, they may."""
        with suppress(OSError, ValueError):
            if (found := self.entries.get(name)) and found[0].shape == weight.shape:
                entry, loaded_as = found
                read = entry.whole().__getitem__ if entry.format else entry.read
                parts = (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(weight), ROWS_AT_ONCE))
                return not all(same_values(read(part).to(loaded_as), weight[part]) for part in parts)
        return True


def same_values(first: Tensor, second: Tensor) -> bool:
    """As far as the narrower of the two can tell. NumPy compares bytes several times as fast as torch does floats."""
    dtype = min(second.dtype, first.dtype, key=lambda dtype: dtype.itemsize)
    one, other = (tensor.detach().to("cpu", dtype).flatten().view(torch.uint8).numpy() for tensor in (first, second))
    return bool((one == other).all())
