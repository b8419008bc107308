"""The held-out loss as a mean over tokens. Trainer's mean of batches' means changes with batch size and ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher
from accelerate.utils import find_batch_size, slice_tensors


class HeldOutLoss:
    """Sums the model's losses by hooks, since `Seq2SeqTrainer` goes past `compute_loss` when it generates."""

    def __init__(self, model: Any, args: Any, loader: Any) -> None:
        self.model, self.args, self.loader = model, args, loader
        self.sums = torch.zeros(2, dtype=torch.float64, device="cpu" if args.device.type == "mps" else args.device)
        self.shard: Any = getattr(loader, "batch_sampler", None)
        if isinstance(self.shard, BatchSamplerShard) and hasattr(batches := self.shard.batch_sampler, "sampler"):
            # A sampler that shuffles would give another last batch when it is asked again.
            batches.sampler = list(batches.sampler)

    def run(self, step: Callable[[Any, bool], Any], inputs: Any, loss_only: bool) -> Any:
        """Call `step` for a batch. Accelerate fills the ranks' last ones with repeats, so the rest is counted alone."""
        loader, rank = self.loader, self.args.process_index
        dispatched = isinstance(loader, DataLoaderDispatcher)
        filled = self.args.world_size > 1 and (dispatched or isinstance(self.shard, BatchSamplerShard))
        if not (filled and loader.end_of_dataloader and loader.remainder > 0):
            return self._count(step, inputs, loss_only)
        if dispatched:
            new = loader.remainder - rank * find_batch_size(inputs)
            counted = slice_tensors(inputs, slice(max(new, 1)))
        else:
            *_, indices = self.shard
            new = loader.remainder - rank * len(indices)
            counted = loader.collate_fn([loader.dataset[index] for index in indices[: max(new, 1)]])
        # A rank with nothing new still takes the step, as the others need its experts.
        result = self._count(step, counted, True) if new > 0 else step(counted, True)
        return result if loss_only else step(inputs, False)

    def _count(self, step: Callable[[Any, bool], Any], inputs: Any, loss_only: bool) -> Any:
        smoothing = {"label_smoothing": self.args.label_smoothing_factor}
        with (
            self.model.register_forward_pre_hook(lambda _, args, kwargs: (args, smoothing | kwargs), with_kwargs=True),
            self.model.register_forward_hook(self._add),
        ):
            return step(inputs, loss_only)

    def _add(self, model: Any, args: tuple, outputs: Any) -> None:
        if getattr(outputs, "loss_sum", None) is not None:
            self.sums += torch.stack([x.to(self.sums) for x in (outputs.loss_sum, outputs.num_tokens)])

    def mean(self) -> float | None:
        """The loss per token over all ranks. Collective."""
        if dist.is_initialized():
            dist.all_reduce(self.sums)
        total, tokens = self.sums.tolist()
        return total / tokens if tokens else None
