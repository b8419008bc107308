"""An fp32 copy of each 16-bit weight for the optimizer to update, as 16 bits would round small steps away."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

STATE_KEY = "master"
"""Where a copy is kept in the optimizer's state, and so in checkpoints. ZeRO-3's own copies are saved there too."""


class MasterWeights:
    """Puts the copies in the weights' place in `optimizer`, and moves gradients and results at each of its steps."""

    def __init__(self, optimizer: torch.optim.Optimizer, weights: Iterable[Tensor]) -> None:
        optimized = {weight for group in optimizer.param_groups for weight in group["params"]}
        self.copies = {weight: weight.detach().float() for weight in weights if weight in optimized}
        self.is_current = False
        """Set it False if the weights or the optimizer's state may have been loaded since the last step."""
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
            if not self.is_current:
                saved = optimizer.state[copy].get(STATE_KEY, copy)
                copy.copy_(torch.where(saved.to(weight.dtype) == weight, saved, weight.float()))
            copy.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None
        self.is_current = True

    @torch.no_grad()
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        for weight, copy in self.copies.items():
            if copy.grad is not None:
                weight.copy_(copy)
                optimizer.state[copy][STATE_KEY], copy.grad = copy, None
