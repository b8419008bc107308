"""Keeping a run's numbers sound: fp32 where 16 bits would lose updates, and a stop when it diverges."""

import math
import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..adapters.tuner import cast_packed_factors
from ..parallel import zero3
from . import optimizer_state
from .engines import Engines
from .master_weights import MasterWeights, copies_in


class Precision(Engines):
    state: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if kwargs.get("peft_config"):
            # Given a ZeRO-3 config, TRL narrows the adapter unless it knows the base to be quantized.
            cast_packed_factors(self.model, self.model.active_adapter, torch.float32)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        scales_loss = self.accelerator.scaler or (self.engine == "zero3" and self.deepspeed.fp16_enabled())  # type: ignore[attr-defined]
        if norm is not None and not scales_loss and not 0 <= norm < math.inf:
            # Trainer would log a loss of zero, and rotate the good checkpoints away.
            raise FloatingPointError(
                f"The gradients of step {self.state.global_step + 1} are not finite, so training has stopped. "
                "Resume from the last checkpoint with a lower learning rate."
            )
        return norm

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # First, or the state would be narrowed to each weight's dtype.
        self._adopt_optimizer()
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        for weight in self.model.parameters():
            # Saved by a run in 16 bits, it would go stale in this one.
            self.optimizer.state.get(weight, {}).pop(zero3.MASTER, None)

    def _adopt_optimizer(self) -> None:
        super()._adopt_optimizer()
        if self.engine != "zero3" and not copies_in(optimizer := optimizer_state.innermost(self.optimizer)):
            self._keep_master_weights(optimizer)

    def _keep_master_weights(self, optimizer: Any) -> None:
        """An adapter's factors are in 16 bits only if the user asked for that, to save memory."""
        trained = ((name, p) for name, p in self.model.named_parameters() if p.requires_grad)
        narrow = {name: p for name, p in trained if p.element_size() == 2 and ".lora_" not in name}
        from_torch = type(optimizer).__module__.startswith("torch.")
        obstacle = "fp16=True" if self.args.fp16 else not from_torch and type(optimizer).__name__
        if narrow and obstacle:
            warnings.warn(
                f"With {obstacle}, {min(narrow)} and {len(narrow) - 1} more have no fp32 copy, so small steps may be "
                "rounded away. Load the model with dtype='float32'.",
                stacklevel=2,
            )
        elif narrow:
            MasterWeights(optimizer, narrow.values())

    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> AbstractContextManager:
        # Accelerate leaves mixed precision to DeepSpeed, which would narrow the weights to get it.
        if self.engine == "zero3" and (self.args.bf16 or self.args.fp16):
            return torch.autocast(self.args.device.type, torch.bfloat16 if self.args.bf16 else torch.float16)
        if self.model.dtype == torch.float16 and not (self.args.bf16 or self.args.fp16):
            # Without loss scaling, a large batch's gradients underflow in fp16.
            return torch.autocast(self.args.device.type, torch.bfloat16)
        return super().autocast_smart_context_manager(*args, **kwargs)  # type: ignore[misc]
