"""An fp32 copy of each 16-bit weight for the optimizer to update, as 16 bits would round small steps away."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..parallel.zero3 import MASTER

_ATTRIBUTE = "_moe_shard_masters"


def copies_in(optimizer: Any) -> dict[Tensor, Tensor]:
    """By weight."""
    return getattr(optimizer, _ATTRIBUTE, {})


def reconciled(master: Tensor, weight: Tensor) -> Tensor:
    """A copy counts only where it still rounds to the weight, which anyone may have changed or loaded since."""
    return torch.where(master.to(weight.dtype) == weight, master, weight.float())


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
