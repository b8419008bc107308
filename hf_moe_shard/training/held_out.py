"""The held-out loss as a mean over tokens. Trainer's mean of batches' means changes with batch size and ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..models.documents import starts_of


class HeldOutLoss:
    """By hooks, since `Seq2SeqTrainer` goes past `compute_loss` when it generates."""

    def __init__(self, model: nn.Module, args: Any) -> None:
        self.model, self.smoothing = model, args.label_smoothing_factor
        self.sums = torch.zeros(2, dtype=torch.float64, device="cpu" if args.device.type == "mps" else args.device)

    @contextmanager
    def counting(self) -> Iterator[None]:
        with (
            self.model.register_forward_pre_hook(self._smooth, with_kwargs=True),
            self.model.register_forward_hook(self._add),
        ):
            yield

    def _smooth(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return args, {"label_smoothing": self.smoothing} | kwargs

    def _add(self, model: nn.Module, args: tuple, outputs: Any) -> None:
        if getattr(outputs, "loss_sum", None) is not None:
            self.sums += torch.stack([x.to(self.sums) for x in (outputs.loss_sum, outputs.num_tokens)])

    def mean(self) -> float | None:
        """Collective."""
        if dist.is_initialized():
            dist.all_reduce(self.sums)
        total, tokens = self.sums.tolist()
        return total / tokens if tokens else None


def without_repeats(inputs: dict[str, Any], accelerator: Any, batch_size: int) -> dict[str, Any]:
    """Accelerate fills the ranks' last batches with examples already seen. This takes away their labels."""
    state, labels = accelerator.gradient_state, inputs.get("labels")
    if labels is None or accelerator.num_processes == 1 or not state.end_of_dataloader or state.remainder <= 0:
        return inputs
    batch_size //= accelerator.num_processes if accelerator.split_batches else 1
    if len(labels) == batch_size:
        examples = torch.arange(batch_size, device=labels.device)[:, None]
    elif len(labels) == 1 and (starts := starts_of(inputs)) is not None and starts.sum() == batch_size - 1:
        examples = starts.cumsum(1)
    elif len(labels) == 1 and "seq_lengths" in (getattr(state.active_dataloader.dataset, "column_names", None) or ()):
        # TRL's examples are packs themselves, so only the dataset says where each ends.
        *_, indices = state.active_dataloader.batch_sampler
        ends = torch.tensor(list(map(sum, state.active_dataloader.dataset[indices]["seq_lengths"]))).cumsum(0)
        examples = torch.bucketize(torch.arange(labels.shape[1]), ends, right=True).to(labels.device)
    else:
        return inputs
    repeated = examples + accelerator.process_index * batch_size >= state.remainder
    return {**inputs, "labels": labels.masked_fill(repeated, -100)}
