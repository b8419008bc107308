"""Taking tokens to the ranks that own their experts, and the results back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .ranks import Ranks, owned_experts


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Say where a collective failed. The usual cause is another rank's death, which its own output explains."""
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"{description} failed on rank {dist.get_rank()}: {error}") from error


@dataclass
class Exchange:
    """One layer's. A token goes once to each rank that owns any of its experts, which sums their outputs."""

    ranks: Ranks
    experts: int
    layer: str
    overlap: bool = False
    """Run this rank's own tokens while the others are on their way, at the cost of decoding each weight twice."""
    tokens_seen: int = 0
    bytes_sent: int = 0
    """To other ranks, in forward and backward."""

    @property
    def runs(self) -> list[range]:
        """Each rank's experts."""
        return [owned_experts(self.experts, self.ranks.expert_size, rank) for rank in range(self.ranks.expert_size)]

    def __call__(self, compute: Callable[..., Tensor], tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        rank = self.ranks.expert_group.rank()
        starts = torch.tensor([*(run.start for run in self.runs), self.experts], device=tokens.device)
        wanted = (choices >= starts[:-1, None, None]) & (choices < starts[1:, None, None])  # [ranks, T, C]
        goes, rows = wanted.any(-1), wanted.sum((1, 2))
        goes[rank] = False
        outgoing = torch.stack([goes.sum(1), rows], dim=1)
        incoming = torch.empty_like(outgoing)
        with stage(f"exchange: {self.layer}"):
            dist.all_to_all_single(incoming, outgoing, group=self.ranks.expert_group)
            # The layer's one wait for the device: split sizes must be on the host.
            (sent, _), (received, row_counts) = torch.stack([outgoing.T, incoming.T]).tolist()
        travellers = torch.nonzero_static(goes, size=sum(sent))[:, 1]
        self.tokens_seen += len(tokens)

        weights, choices = weights.float(), choices.int()
        there = _Trip(self, sent, received)
        arriving = _Depart.apply(there, *(x.index_select(0, travellers) for x in (tokens, choices, weights)))
        owned = self.ranks.share(self.experts).owned

        def local(ids: Tensor) -> Tensor:
            return torch.where(ids < owned.stop, ids - owned.start, -1)

        if self.overlap:
            own = compute(tokens, local(choices), weights, row_counts[rank])
            theirs, their_choices, their_weights = _Arrive.apply(there, *arriving)
            results = compute(theirs, local(their_choices), their_weights, sum(row_counts) - row_counts[rank])
        else:
            both = zip((tokens, choices, weights), _Arrive.apply(there, *arriving), strict=True)
            everyone, all_choices, all_weights = (torch.cat(pair) for pair in both)
            out = compute(everyone, local(all_choices), all_weights, sum(row_counts))
            own, results = out.split([len(tokens), sum(received)])

        back = _Trip(self, received, sent)
        (returned,) = _Arrive.apply(back, *_Depart.apply(back, results))
        total = own.to(torch.float32, copy=True)
        # A rank at a time, no token repeats, so the sum has a fixed order on any device.
        for index, part in zip(travellers.split(sent), returned.split(sent), strict=True):
            total.index_add_(0, index, part.float())
        return total.to(tokens.dtype)


class _Trip:
    """One all-to-all of several tensors' rows as bytes, and later of their gradients the other way."""

    def __init__(self, exchange: Exchange, sent: list[int], received: list[int]) -> None:
        self.exchange, self.counts = exchange, (sent, received)
        self.pending: Any = None

    def start(self, tensors: tuple[Tensor, ...], backward: bool) -> tuple[Tensor, ...]:
        """Returns placeholders with the shapes of what will arrive."""
        sent, received = reversed(self.counts) if backward else self.counts
        widths = [x.shape[1] * x.element_size() for x in tensors]
        parts = [
            x.contiguous().view(-1).view(torch.uint8).view(len(x), n) for x, n in zip(tensors, widths, strict=True)
        ]
        payload = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        buffer = payload.new_empty(sum(received), sum(widths))
        self.exchange.bytes_sent += payload.numel()
        with stage(f"exchange: {self.exchange.layer}"):
            group = self.exchange.ranks.expert_group
            work = dist.all_to_all_single(buffer, payload, received, sent, group=group, async_op=True)
        self.pending = work, payload, buffer.split(widths, dim=1)
        return tuple(x.new_empty(()).expand(len(buffer), x.shape[1]) for x in tensors)

    def finish(self, placeholders: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        (work, _, parts), self.pending = self.pending, None
        with stage(f"exchange: {self.exchange.layer}"):
            work.wait()
        pairs = zip(parts, placeholders, strict=True)
        return tuple(part.reshape(-1).clone().view(like.dtype).view(like.shape) for part, like in pairs)


def _floats_only(step: Callable, ctx: Any, grads: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    moved = iter(step(tuple(grad for grad, wanted in zip(grads, ctx.floating, strict=True) if wanted)))
    return None, *(next(moved) if wanted else None for wanted in ctx.floating)


class _Depart(torch.autograd.Function):
    """With `_Arrive`, both halves of a trip. In backward they swap roles, so work between them overlaps there too."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.trip, ctx.floating = trip, [x.is_floating_point() for x in tensors]
        ctx.rows = len(tensors[0])
        return trip.start(tensors, backward=False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        def finish(floats: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return ctx.trip.finish(tuple(x.new_empty(()).expand(ctx.rows, x.shape[1]) for x in floats))

        return _floats_only(finish, ctx, grads)


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, *placeholders: Tensor) -> tuple[Tensor, ...]:
        ctx.trip, ctx.floating = trip, [x.is_floating_point() for x in placeholders]
        return trip.finish(placeholders)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        def start(floats: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            ctx.trip.start(floats, backward=True)
            return floats

        return _floats_only(start, ctx, grads)
