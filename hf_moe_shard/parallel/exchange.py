"""Dispatching tokens to the ranks that own their experts, and combining the results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .ranks import Ranks, owned_experts, stage


@dataclass
class Exchange:
    """A layer's token exchange. A token goes once to each rank that owns any of its experts, which sums them."""

    ranks: Ranks
    experts: int
    layer: str
    tokens_seen: int = 0
    bytes_sent: int = 0
    """To other ranks, in forward and backward."""

    @property
    def runs(self) -> list[range]:
        """Each rank's experts."""
        return [owned_experts(self.experts, self.ranks.expert_size, rank) for rank in range(self.ranks.expert_size)]

    def __call__(self, compute: Callable[..., Tensor], tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        starts = _on_device((*(run.start for run in self.runs), self.experts), tokens.device)
        wanted = (choices >= starts[:-1, None, None]) & (choices < starts[1:, None, None])  # [ranks, T, C]
        goes = wanted.any(-1)
        goes[self.ranks.expert_group.rank()] = False
        outgoing = torch.stack([goes.sum(1), wanted.sum((1, 2))], dim=1)
        incoming = torch.empty_like(outgoing)
        with stage(f"exchange: {self.layer}"):
            dist.all_to_all_single(incoming, outgoing, group=self.ranks.expert_group)
            # The layer's one wait for the device: split sizes must be on the host.
            (input_splits, _), (output_splits, rows) = torch.stack([outgoing.T, incoming.T]).tolist()
        self.tokens_seen += len(tokens)

        # Dispatch.
        own, sent = (tokens, choices.int(), weights.float()), torch.nonzero_static(goes, size=sum(input_splits))[:, 1]
        received = _AllToAll.apply(self, input_splits, output_splits, *(x.index_select(0, sent) for x in own))
        all_tokens, ids, all_weights = (torch.cat(pair) for pair in zip(own, received, strict=True))

        # Compute.
        owned = self.ranks.share(self.experts).owned
        out = compute(all_tokens, torch.where(ids < owned.stop, ids - owned.start, -1), all_weights, sum(rows))
        for_self, for_others = out.split([len(tokens), sum(output_splits)])

        # Combine. A rank at a time, no token repeats, so the sum has a fixed order on any device.
        (returned,) = _AllToAll.apply(self, output_splits, input_splits, for_others)
        total = for_self.to(torch.float32, copy=True)
        for index, part in zip(sent.split(input_splits), returned.split(input_splits), strict=True):
            total.index_add_(0, index, part.float())
        return total.to(tokens.dtype)

    def all_to_all(self, tensors: Sequence[Tensor], input_splits: list[int], output_splits: list[int]) -> list[Tensor]:
        """Move the rows of several matrices as bytes, in one collective."""
        widths = [x.shape[1] * x.element_size() for x in tensors]
        parts = [x.flatten().contiguous().view(torch.uint8).view(-1, n) for x, n in zip(tensors, widths, strict=True)]
        payload = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        buffer = payload.new_empty(sum(output_splits), sum(widths))
        self.bytes_sent += payload.numel()
        with stage(f"exchange: {self.layer}"):
            dist.all_to_all_single(buffer, payload, output_splits, input_splits, group=self.ranks.expert_group)
        pairs = zip(buffer.split(widths, dim=1), tensors, strict=True)
        return [part.flatten().clone().view(like.dtype).view(-1, like.shape[1]) for part, like in pairs]


@cache
def _on_device(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, since a copy to a GPU waits for it."""
    return torch.tensor(values, device=device)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, sent: list[int], received: list[int], *tensors: Tensor) -> tuple:
        ctx.exchange, ctx.splits, ctx.floating = exchange, (received, sent), [x.is_floating_point() for x in tensors]
        return tuple(exchange.all_to_all(tensors, sent, received))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        moved = iter(ctx.exchange.all_to_all(list(compress(grads, ctx.floating)), *ctx.splits))
        return None, None, None, *(next(moved) if floating else None for floating in ctx.floating)
