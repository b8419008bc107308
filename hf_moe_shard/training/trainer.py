"""`MoeTrainer`, and the mixin that gives any `Trainer` subclass the same."""

import logging
import os
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from transformers import Trainer

from ..adapters.card import PICTURE_FILE, TrainingRecord
from ..adapters.contract import check_frozen
from ..files import staged
from ..models.language_model import LanguageModel
from . import picture
from .engines import base_of
from .held_out import HeldOutLoss, without_repeats
from .interrupts import Interrupts
from .publishing import Publishing
from .routing import RoutingCounts

logger = logging.getLogger(__name__)


class MoeTrainerMixin(Publishing):
    """List it first: `class MyTrainer(MoeTrainerMixin, SFTTrainer)`."""

    use_chunked_loss = True
    """Set False to keep `SFTTrainer`'s own head, which is slower but also logs entropy and token accuracy."""

    _wants_loss_only = False
    _held_out: HeldOutLoss | None = None
    label_smoother: Any
    compute_loss_func: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.routing = RoutingCounts(base_of(self.model))
        self._interrupts = Interrupts()
        for callback in (self.routing, self._interrupts):
            self.add_callback(callback)  # type: ignore[attr-defined]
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
        return plain and isinstance(base_of(self.model), LanguageModel) and self.compute_loss_func is None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._check_what_trains()
        if isinstance(resume_from_checkpoint, os.PathLike):
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
        with self._interrupts.deferred():
            return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]

    def _check_what_trains(self) -> None:
        if self.model is not base_of(self.model):
            check_frozen(self.model)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("Nothing would train: to go on training an adapter, load it with is_trainable=True")

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        mask = None if self.model.config.is_encoder_decoder else inputs.get("attention_mask")
        with self.routing.counting(mask) if self.model.training else nullcontext():
            if not self._owns_loss:
                return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
            wants_logits = kwargs.get("return_outputs", args and args[0]) and not self._wants_loss_only
            options = self._loss_options | {"use_cache": False, "skip_logits": not wants_logits}
            return Trainer.compute_loss(self, model, options | dict(inputs), *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "gather_function", None) == self.accelerator.gather:
            # Seq2SeqTrainer's choice would count the examples that are repeated to even out the ranks.
            self.gather_function = self.accelerator.gather_for_metrics
        if not self._owns_loss:
            return super().evaluation_loop(*args, **kwargs)
        self._held_out = held_out = HeldOutLoss(base_of(self.model), self.args)
        output = super().evaluation_loop(*args, **kwargs)
        key = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if key in output.metrics and (mean := held_out.mean()) is not None:
            output.metrics[key] = mean
        return output

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None, **kwargs: Any
    ) -> Any:
        step = super().prediction_step  # type: ignore[misc]
        if self._owns_loss:
            step = partial(Trainer.prediction_step, self) if step.__qualname__.startswith("SFTTrainer.") else step
            ignore_keys = [*(ignore_keys or self.model.config.keys_to_ignore_at_inference), "aux_loss", "router_logits"]
            inputs = without_repeats(inputs, self.accelerator, self.args.eval_batch_size)
        self._wants_loss_only = bool(prediction_loss_only)
        try:
            with self._held_out.counting() if self._held_out else nullcontext():
                return step(model, inputs, prediction_loss_only, ignore_keys, **kwargs)
        finally:
            self._wants_loss_only = False

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "train_loss" in logs and self.state.global_step == getattr(self, "_initial_global_step", None):
            logger.info(f"Nothing to train: the run has already taken its {self.state.global_step} steps.")
            return
        scalars: dict[str, Any] = {}
        lists: dict[str, Any] = {}
        if logs.keys() & {"loss", "train_loss"} and self.routing.counts:
            scalars, lists = self.routing.summarize(self.routing.take(self.args.device))
        super().log(logs | scalars, *args, **kwargs)  # type: ignore[misc]
        self.state.log_history[-1].update(lists)
        if "train_loss" in logs or ("eval_loss" in logs and self.state.global_step):
            drawn = self._record().picture
            if drawn and self.args.should_save:
                with staged(self.args.output_dir) as stage:
                    (stage / PICTURE_FILE).write_text(drawn, encoding="utf-8")

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._record()
        super()._save_checkpoint(*args, **kwargs)

    def _record(self) -> TrainingRecord:
        """Leave the run's figures on the model, for its card."""

        def series(key: str) -> list[tuple[int, float]]:
            return [(entry["step"], entry[key]) for entry in self.state.log_history if key in entry]

        losses, held_out = series("loss") or series("train_loss"), series("eval_loss")
        figures = {"Steps": self.state.global_step, "Examples per step": self._examples_per_step()}
        figures |= {"Learning rate": self.args.learning_rate, "Ranks": self.args.world_size}
        for label, points in (("Training loss", losses), ("Held-out loss", held_out)):
            figures |= {f"{label} at step {step}": float(loss) for step, loss in points[:1] + points[-1:]}
        first, latest = self.routing.first, self.routing.latest
        drawn = picture.draw(torch.tensor(first), latest, losses) if first and latest is not None else None
        record = base_of(self.model).training_record = TrainingRecord(figures, drawn)
        return record


class MoeTrainer(MoeTrainerMixin, Trainer):
    """`Trainer`, for packed and sharded models."""
