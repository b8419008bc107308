"""Counting where the routers send tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainerCallback

from ..models.structure import experts_of
from ..parallel.exchange import Exchange


class RoutingCounts(TrainerCallback):
    """Choices per layer and expert since the last log, padding left out. Counting never waits for the device."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = list(experts_of(model).values())
        self.width = max(layer.total_experts for layer in self.layers)
        self.counts: dict[int, Tensor] = {}
        self.first: list[list[int]] | None = None
        """The counts of the run's first step."""
        self.latest: Tensor | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 1:
            self.first = self._total(args.device).tolist()

    @contextmanager
    def counting(self, attention_mask: Tensor | None) -> Iterator[None]:
        """Count during a forward only, so that a checkpointed layer's second run is not counted."""
        for index, layer in enumerate(self.layers):
            layer.observer = partial(self._count, index, attention_mask)
        try:
            yield
        finally:
            for layer in self.layers:
                layer.observer = None

    def _count(self, layer: int, mask: Tensor | None, choices: Tensor) -> None:
        real = (choices >= 0) & (choices < self.layers[layer].total_experts)
        if mask is not None and mask.numel() == len(choices):
            real = real & (mask.reshape(-1, 1).to(choices.device) != 0)
        counts = self.counts.setdefault(layer, torch.zeros(self.width, dtype=torch.long, device=choices.device))
        counts.scatter_add_(0, choices.long().clamp(0, self.width - 1).flatten(), real.long().flatten())

    def _total(self, device: torch.device) -> Tensor:
        """The counts of all ranks, as `[layers, E]`. Collective."""
        total = torch.zeros(len(self.layers), self.width, dtype=torch.long, device=device)
        for layer, counts in self.counts.items():
            total[layer] = counts
        if dist.is_initialized():
            dist.all_reduce(total)
        return total.cpu()

    def summarize(self, device: torch.device) -> tuple[dict[str, float], dict[str, Any]]:
        """Scalars for any logger, and lists for `log_history`. An imbalance is the largest load over the mean."""
        self.latest = counts = self._total(device)
        self.counts.clear()
        layers = [(layer, row[: layer.total_experts].double()) for layer, row in zip(self.layers, counts, strict=True)]
        scalars = {
            "expert_imbalance": _imbalance([row for _, row in layers]),
            "unused_experts": sum(int((row == 0).sum()) for _, row in layers),
        }
        lists = {"expert_load": counts.sum(0).tolist()}
        by_rank = [_by_rank(row, layer.exchange) for layer, row in layers if isinstance(layer.exchange, Exchange)]
        if by_rank:
            scalars["rank_imbalance"] = _imbalance(by_rank)
            lists["rank_load"] = torch.stack(by_rank).sum(0).long().tolist()
        return scalars, lists


def _by_rank(row: Tensor, exchange: Exchange) -> Tensor:
    return torch.stack([row[run.start : run.stop].sum() for run in exchange.runs])


def _imbalance(rows: list[Tensor]) -> float:
    return round(sum(float(row.max() / row.mean().clamp(min=1e-9)) for row in rows) / len(rows), 3)
