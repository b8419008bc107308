"""Whether a model's embedding and head are still its checkpoint's. If not, an adapter must carry them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .checkpoints import CheckpointError, Entry


@dataclass
class LoadedEmbeddings:
    vocabulary: int
    replaced: bool = False
    """An adapter has brought others."""
    readers: dict[str, Callable[[slice], Tensor]] = field(default_factory=dict)

    def find(self, model: Any, entries: Mapping[str, Entry]) -> None:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        for name in (f"{name}.weight" for name, module in model.named_modules() if module in ends):
            entry = entries.get(name) or entries.get(model.all_tied_weights_keys.get(name))
            # A plain read of a file, which a model can be copied and pickled with.
            if entry and not entry.format and isinstance(entry.read, partial) and entry.mapped:
                self.readers[name] = entry.read

    def known_changed(self, config: Any) -> bool:
        return self.replaced or config.get_text_config().vocab_size != self.vocabulary

    def differ(self, name: str, weight: Tensor) -> bool:
        """Reads the checkpoint again. If that is gone, they may."""
        with suppress(KeyError, OSError, CheckpointError):
            return not same_values(self.readers[name](slice(None)), weight)
        return weight.is_floating_point()


def same_values(first: Tensor, second: Tensor) -> bool:
    """As far as the narrower of the two can tell."""
    dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(first.to("cpu", dtype), second.to("cpu", dtype))
