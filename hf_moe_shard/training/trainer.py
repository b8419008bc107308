"""`MoeTrainer`, and the mixin that gives any `Trainer` subclass the same."""

import os
from contextlib import nullcontext
from typing import Any

from transformers import Trainer

from ..adapters.contract import check_frozen
from ..models.causal_lm import CausalLM
from .checkpoints import Checkpoints
from .engines import base_of
from .interrupts import Interrupts
from .routing import RoutingCounts


class MoeTrainerMixin(Checkpoints):
    """List it first: `class MyTrainer(MoeTrainerMixin, SFTTrainer)`."""

    use_chunked_loss = True
    """Set False to keep `SFTTrainer`'s own head, which is slower but also logs entropy and token accuracy."""

    label_smoother: Any
    compute_loss_func: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.routing = RoutingCounts(base_of(self.model))
        self._interrupts = Interrupts()
        self.add_callback(self._interrupts)  # type: ignore[attr-defined]
        self._loss_options: dict[str, Any] = {}
        self._owns_loss = self._can_own_loss()
        if self._owns_loss:
            self.label_smoother = None
            self._loss_options["label_smoothing"] = self.args.label_smoothing_factor
            if getattr(self, "aux_loss_enabled", False):
                base_of(self.model).router_aux_loss_coef = self.router_aux_loss_coef  # type: ignore[attr-defined]
                self._loss_options["output_router_logits"] = True

    def _can_own_loss(self) -> bool:
        """True where the next trainer's loss is plain cross-entropy."""
        origin = super().compute_loss.__func__  # type: ignore[misc]
        plain_sft = origin.__qualname__ == "SFTTrainer.compute_loss" and self.args.loss_type == "nll"
        plain = origin is Trainer.compute_loss or (plain_sft and self.use_chunked_loss)
        return plain and isinstance(base_of(self.model), CausalLM) and self.compute_loss_func is None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.model is not base_of(self.model):
            check_frozen(self.model)
        if isinstance(resume_from_checkpoint, os.PathLike):
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
        if not resume_from_checkpoint:
            self.set_aside_earlier_run()
        with self._interrupts.deferred():
            return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with self.routing.counting(inputs.get("attention_mask")) if self.model.training else nullcontext():
            if not self._owns_loss:
                return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
            wants_outputs = kwargs.get("return_outputs", args and args[0])
            options = self._loss_options | {"use_cache": False, "skip_logits": not wants_outputs}
            return Trainer.compute_loss(self, model, options | dict(inputs), *args, **kwargs)

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._owns_loss:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)  # type: ignore[misc]
        inputs = {**inputs, "skip_logits": bool(prediction_loss_only)}
        if not prediction_loss_only:
            kwargs["ignore_keys"] = [
                *(kwargs.get("ignore_keys") or self.model.config.keys_to_ignore_at_inference),
                "aux_loss",
                "router_logits",
            ]
        return Trainer.prediction_step(self, model, inputs, prediction_loss_only, *args, **kwargs)

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" not in logs or not self.routing.counts:
            return super().log(logs, *args, **kwargs)  # type: ignore[misc]
        scalars, lists = self.routing.summarize(self.routing.take(self.args.device))
        super().log(logs | scalars, *args, **kwargs)  # type: ignore[misc]
        self.state.log_history[-1].update(lists)


class MoeTrainer(MoeTrainerMixin, Trainer):
    """`Trainer`, for packed and sharded models."""
