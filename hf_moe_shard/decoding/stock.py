"""Any model, on any device, through its own Transformers forward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .changes import invocation_tokens


class StockForward:
    name = "transformers"
    batch = 512

    def __init__(self, model: Any, context_length: int) -> None:
        self.model, self.context_length, self.length = model, context_length, 0
        self.cache: Any = None
        self.invocation, self.invoked_at = invocation_tokens(model), context_length

    def rewind(self, length: int, prompt: list[int]) -> int:
        """How many positions are kept: none, if the cache has recurrent or windowed layers, which cannot go back."""
        if self.invocation:
            # An activated LoRA acts from the prompt's last invocation on, so what is cached beyond it may not hold.
            starts = [at for at in range(len(prompt)) if prompt[at : at + len(self.invocation)] == self.invocation]
            before, self.invoked_at = self.invoked_at, max(starts, default=self.context_length)
            length = length if before == self.invoked_at else min(length, before, self.invoked_at)
        if length < self.length and all(isinstance(layer, GrowingLayer) for layer in self.cache.layers):
            for layer in self.cache.layers:
                layer.truncate(length)
            self.length = length
        elif length != self.length or not length:
            self.cache, self.length = None, 0
        return self.length

    @torch.no_grad()
    def advance(self, tokens: Sequence[int], position: int, wanted: int) -> Tensor:
        # If the forward fails, some layers may have advanced, so hold no cache until it succeeds.
        cache, self.cache, self.length = self.cache, None, 0
        ids = torch.tensor([list(tokens)], device=self.model.device)
        alora = {"alora_offsets": [max(0, position + len(tokens) - self.invoked_at)]} if self.invocation else {}
        out = self.model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=max(wanted, 1), **alora)
        if cache is None:
            layers = out.cache.layers
            layers[:] = [GrowingLayer(old, self.context_length) if type(old) is DynamicLayer else old for old in layers]
        self.cache, self.length = out.cache, position + len(tokens)
        return out.logits[0, out.logits.shape[1] - wanted :].float()


class GrowingLayer(DynamicLayer):
    """Doubles its room when full, where the stock layer copies itself at every token."""

    keys: Tensor
    values: Tensor
    room: tuple[Tensor, ...]
    slot: Tensor | None = None
    """While set, one token is written at this index on the device, and attention is given the whole room."""

    def __init__(self, filled: DynamicLayer, limit: int) -> None:
        self.__dict__.update(vars(filled), limit=limit, room=(filled.keys, filled.values))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.slot is not None:
            return self.room[0].index_copy_(2, self.slot, key_states), self.room[1].index_copy_(
                2, self.slot, value_states
            )
        start = self.keys.shape[-2]
        self.reserve(end := start + key_states.shape[-2])
        for part, new in zip(self.room, (key_states, value_states), strict=True):
            part[..., start:end, :] = new
        self.truncate(end)
        return self.keys, self.values

    def reserve(self, length: int) -> None:
        if min(length, self.limit) > (size := self.room[0].shape[-2]):
            more = min(self.limit, max(length, 2 * size)) - size
            self.room = tuple(torch.nn.functional.pad(part, (0, 0, 0, more)) for part in self.room)

    def truncate(self, length: int) -> None:
        if self.is_initialized:
            self.keys, self.values = (part[..., :length, :] for part in self.room)
