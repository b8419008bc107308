"""An fp32 copy of each 16-bit weight for the optimizer to update, as 16 bits would round small steps away."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MASTER = "master"
"""The key of a weight's fp32 copy in an optimizer's state, under any engine."""
_ATTRIBUTE = "_moe_shard_masters"


def copies_in(optimizer: Any) -> dict[Tensor, Tensor]:
    return getattr(optimizer, _ATTRIBUTE, {})


def reconciled(master: Tensor, weight: Tensor) -> Tensor:
    """A copy counts only where it still rounds to the weight, which anyone may have changed or loaded since."""
    return torch.where(master.to(weight.dtype) == weight, master, weight.float())


def keep_master_weights(model: Any, optimizer: Any, fp16: bool) -> None:
    """Leaves out an adapter's factors, which are in 16 bits only if the user asked for that, to save memory."""
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad and ".lora_" not in name)
    narrow = {name: p for name, p in trained if p.element_size() == 2}
    obstacle = "fp16=True" if fp16 else not type(optimizer).__module__.startswith("torch.") and type(optimizer).__name__
    if narrow and obstacle:
        warnings.warn(
            f"With {obstacle}, {min(narrow)} and {len(narrow) - 1} more have no fp32 copy, so small steps may be "
            "rounded away. Load the model with dtype='float32'.",
            stacklevel=2,
        )
    elif narrow and not copies_in(optimizer):
        MasterWeights(optimizer, narrow.values())


class MasterWeights:
    """Puts the copies in the weights' place in `optimizer`, and moves gradients and results at each of its steps."""

    def __init__(self, optimizer: torch.optim.Optimizer, weights: Iterable[Tensor]) -> None:
        optimized = {weight for group in optimizer.param_groups for weight in group["params"]}
        self.copies = {weight: weight.detach().float() for weight in weights if weight in optimized}
        setattr(optimizer, _ATTRIBUTE, self.copies)
        for group in optimizer.param_groups:
            group["params"] = [self.copies.get(weight, weight) for weight in group["params"]]
        for weight, copy in self.copies.items():
            for key, value in optimizer.state.pop(weight, {}).items():
                optimizer.state[copy][key] = value.float() if isinstance(value, Tensor) else value
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    @torch.no_grad()
    def _before_step(self, optimizer: Any, *_: Any) -> None:
        for weight, copy in self.copies.items():
            copy.copy_(reconciled(optimizer.state[copy].get(MASTER, copy), weight))
            copy.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None

    @torch.no_grad()
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        for weight, copy in self.copies.items():
            if copy.grad is not None:
                weight.copy_(copy)
                optimizer.state[copy][MASTER], copy.grad = copy, None
