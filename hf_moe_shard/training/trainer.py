"""`MoeTrainer`, and the mixin that gives any `Trainer` subclass the same. Every hook into `Trainer` is here."""

import logging
import math
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import Trainer
from transformers.trainer_utils import denumpify_detensorize, has_length

from ..adapters.card import PICTURE_FILE
from ..adapters.contract import check_frozen
from ..adapters.hub import UploadError
from ..adapters.tuner import cast_packed_factors
from ..files import owning, staged
from ..models.language_model import LanguageModel
from ..models.structure import layers_of
from ..parallel import fsdp2, together
from ..upstream import transformers as hooks
from . import checkpoints, resuming
from .engines import Engine, base_of
from .held_out import HeldOutLoss
from .interrupts import Interrupts
from .master_weights import keep_master_weights
from .optimizer_state import innermost
from .publishing import Uploads, training_record
from .routing import RoutingCounts


class MoeTrainerMixin(Trainer):
    """Gives another `Trainer` subclass, such as TRL's or `Seq2SeqTrainer`, everything that `MoeTrainer` has.

    List it first, as in `class MyTrainer(MoeTrainerMixin, SFTTrainer)`. The arguments stay the other class's own.

    Attributes:
        use_chunked_loss: Set False on your class to keep `SFTTrainer`'s own head, which is slower but also logs
            entropy and token accuracy.
        kept_layers: With gradient checkpointing, this many of the last layers keep their activations all the same.
    """

    use_chunked_loss = True
    kept_layers = 0
    args: Any
    gather_function: Callable
    hub_model_id: str | None
    _held_out: HeldOutLoss | None = None
    _wants_loss_only = _in_checkpoint = _finished_before = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[: cls.__mro__.index(MoeTrainerMixin)]
        if any(issubclass(kind, Trainer) and not issubclass(kind, MoeTrainerMixin) for kind in earlier):
            raise TypeError(f"List MoeTrainerMixin first among the base classes of {cls.__name__}")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if kwargs.get("peft_config"):
            # Given a ZeRO-3 config, TRL narrows the adapter unless it knows the base to be quantized.
            cast_packed_factors(self.model, self.model.active_adapter, torch.float32)
        base, trainer = base_of(self.model), weakref.proxy(self)
        self.routing, self._uploads = RoutingCounts(base), Uploads()
        self._interrupts = Interrupts(lambda: hooks.SAVE_CHECKPOINT.of(trainer)(trainer.model_wrapped, None))
        for callback in (self.routing, self._uploads, self._interrupts):
            self.add_callback(callback)

        # The model's chunked loss can stand in only for plain cross-entropy.
        loss, sft = super().compute_loss.__func__, getattr(sys.modules.get("trl"), "SFTTrainer", Trainer)
        plain_sft = loss is sft.compute_loss and self.use_chunked_loss and getattr(self.args, "loss_type", "") == "nll"
        plain = (loss is Trainer.compute_loss or plain_sft) and self.compute_loss_func is None
        self._owns_loss = plain and isinstance(base, LanguageModel) and not hasattr(base, hooks.CUSTOM_LOSS.name)
        self._skips_sft_step = self._owns_loss and super().prediction_step.__func__ is sft.prediction_step
        self._loss_options = {"label_smoothing": self.args.label_smoothing_factor, "use_cache": False}
        if self._owns_loss:
            self.label_smoother = None
            if getattr(self, "aux_loss_enabled", False):
                base.router_aux_loss_coef = self.router_aux_loss_coef
                self._loss_options["output_router_logits"] = True

    def create_accelerator_and_postprocess(self) -> None:
        self.engine = Engine(base_of(self.model), self.args)
        self.args = self.engine.args
        # Accelerate takes these from the environment alone, and would leave the first set for later trainers.
        with patch_environment(accelerate_use_deepspeed=self.engine.name == "zero3", accelerate_use_fsdp=False):
            super().create_accelerator_and_postprocess()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`Trainer.train`, with the output folder locked. Ctrl-C or a scheduler's signal saves, and then exits."""
        if self.model is not base_of(self.model):
            check_frozen(self.model)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("Nothing would train: to go on training an adapter, load it with is_trainable=True")
        if isinstance(resume_from_checkpoint, os.PathLike):
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
        with self._interrupts.deferred(), ExitStack() as lock:
            with together("train"):
                lock.enter_context(owning(self.args.output_dir) if self.args.should_save else nullcontext())
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def describe_data(self) -> dict[str, Any]:
        """What must be the same for a step's number to mean the same place in the data. A subclass may add to it."""
        return {"examples": len(self.train_dataset)} if has_length(self.train_dataset) else {}

    @hooks.PREPARE.override
    def _prepare(self, stock: Callable, max_steps: int, train_dataloader: Any, resumed: str | None) -> Any:
        checkpoint = Path(resumed) if resumed else None
        run = resuming.check_resumable(self, checkpoint) if checkpoint else {}
        if checkpoint and self.engine.name == "zero3":
            resuming.load_weights(self.model, checkpoint, resuming=True)
        for layer in [*layers_of(base_of(self.model)).values()][::-1][: self.kept_layers]:
            layer.gradient_checkpointing = False
        self.engine.start(self)
        prepared = stock(max_steps, train_dataloader, None)
        # Not in `create_optimizer`, which users override.
        self.engine.check_optimizer(innermost(self.optimizer))
        if self.engine.name != "zero3":
            keep_master_weights(self.model, innermost(self.optimizer), self.args.fp16)
        if checkpoint and (checkpoint / "optimizer.pt").exists():
            resuming.restore_optimizer(self, checkpoint, run["learning_rate"])
        checkpoints.rehearse(self)
        resuming.set_aside_other_run(self.args, self.state, checkpoint)
        self._finished_before = self.state.global_step >= max_steps
        return prepared

    @hooks.RUN_EPOCH.override
    def _run_unless_finished(self, stock: Callable, *args: Any, **kwargs: Any) -> None:
        # Trainer would take a step more when it resumes a run that has finished.
        if not self._finished_before:
            stock(*args, **kwargs)

    @hooks.MOVE_MODEL.override
    def _move_unless_sharded(self, stock: Callable, *args: Any) -> None:
        # An engine moves each unit as it shards it.
        if self.engine.name is None:
            stock(*args)

    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> AbstractContextManager:
        if dtype := self.engine.autocast_dtype():
            return torch.autocast(self.args.device.type, dtype)
        return super().autocast_smart_context_manager(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        mask = None if self.model.config.is_encoder_decoder else inputs.get("attention_mask")
        with self.routing.counting(mask) if self.model.training else nullcontext():
            if not self._owns_loss:
                return super().compute_loss(model, inputs, *args, **kwargs)
            wants_logits = kwargs.get("return_outputs", args and args[0]) and not self._wants_loss_only
            options = self._loss_options | {"skip_logits": not wants_logits}
            return Trainer.compute_loss(self, model, options | dict(inputs), *args, **kwargs)

    @hooks.CLIP.override
    def _clip(self, stock: Callable, model: Any) -> Any:
        if self.engine.name == "fsdp2":
            return fsdp2.clip_gradients(model, self.args.max_grad_norm, self.args.device)
        return stock(model)

    @hooks.GRAD_NORM.override
    def _finite_norm(self, stock: Callable, model: Any, grad_norm: Any = None) -> Any:
        if self.engine.name == "fsdp2" and grad_norm is None:
            grad_norm = fsdp2.clip_gradients(model, math.inf, self.args.device)
        norm = stock(model, grad_norm)
        scales_loss = self.accelerator.scaler or (self.engine.name == "zero3" and self.deepspeed.fp16_enabled())
        if norm is not None and not scales_loss and not 0 <= norm < math.inf:
            # Trainer would log a loss of zero, and rotate the good checkpoints away.
            raise FloatingPointError(
                f"The gradients of step {self.state.global_step + 1} are not finite, so training has stopped. "
                "Resume from the last checkpoint with a lower learning rate."
            )
        return norm

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.gather_function == self.accelerator.gather:
            # Seq2SeqTrainer's choice would count the examples that are repeated to even out the ranks.
            self.gather_function = self.accelerator.gather_for_metrics
        self._interrupts.shield_workers(dataloader)
        # A subclass may add to the model's loss, or compute another.
        by_token = self._owns_loss and type(self).compute_loss is MoeTrainerMixin.compute_loss
        self._held_out = HeldOutLoss(base_of(self.model), self.args, dataloader) if by_token else None
        with self.engine.evaluating(self):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        key, held_out, self._held_out = f"{kwargs.get('metric_key_prefix', 'eval')}_loss", self._held_out, None
        if held_out and key in output.metrics and (mean := held_out.mean()) is not None:
            output.metrics[key] = mean
        return output

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None, **kwargs: Any
    ) -> Any:
        stock = partial(Trainer.prediction_step, self) if self._skips_sft_step else super().prediction_step
        if self._owns_loss:
            added = ["loss_sum", "num_tokens", "aux_loss", "router_logits"]
            ignore_keys = [*(ignore_keys or self.model.config.keys_to_ignore_at_inference), *added]
        if not self._held_out:
            return stock(model, inputs, prediction_loss_only, ignore_keys, **kwargs)

        def step(batch: dict[str, Any], loss_only: bool) -> Any:
            self._wants_loss_only = bool(loss_only)
            try:
                return stock(model, batch, loss_only, ignore_keys, **kwargs)
            finally:
                self._wants_loss_only = False

        return self._held_out.run(step, inputs, prediction_loss_only)

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "train_loss" in logs and self._finished_before:
            logging.getLogger(__name__).info(f"Nothing to train: all {self.state.global_step} steps have been taken.")
            return
        has_counts = logs.keys() & {"loss", "train_loss"} and self.routing.counts
        scalars, lists = self.routing.summarize(self.args.device) if has_counts else ({}, {})
        # A NumPy number or a tensor in the history would make the next checkpoint fail.
        logs.update(denumpify_detensorize(logs) | scalars)
        # Not a copy: `evaluate` returns this dict, with what callbacks and other trainers add to it.
        super().log(logs, *args, **kwargs)
        self.state.log_history[-1].update(lists)
        if "train_loss" in logs or ("eval_loss" in logs and self.state.global_step):
            record = base_of(self.model).training_record = training_record(self)
            if record.picture and self.args.should_save:
                with staged(self.args.output_dir) as stage:
                    (stage / PICTURE_FILE).write_text(record.picture, encoding="utf-8")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the adapter or model, and the tokenizer. Every rank calls this."""
        pushes = self.args.push_to_hub and not _internal_call
        if pushes and output_dir in (None, self.args.output_dir):
            self.push_to_hub()
            return
        checkpoints.save_model(self, output_dir or self.args.output_dir, self._in_checkpoint)
        if pushes:
            self.push_to_hub(commit_message="Model save")

    @hooks.SAVE_CHECKPOINT.override
    def _save_whole(self, stock: Callable, model: Any, trial: Any) -> None:
        base_of(self.model).training_record = training_record(self)
        pushes, self.args.push_to_hub, self._in_checkpoint = self.args.push_to_hub, False, True
        try:
            folder = checkpoints.save_checkpoint(self, lambda: stock(model, trial))
        finally:
            self.args.push_to_hub, self._in_checkpoint = pushes, False
        if pushes and self.args.process_index == 0 and self.args.hub_strategy != "end":
            self._uploads.push_checkpoint(self, folder)

    @hooks.OUTPUT_DIR.override
    def _checkpoints_folder(self, stock: Callable, trial: Any) -> str:
        return os.path.join(stock(trial), checkpoints.UNFINISHED) if self._in_checkpoint else stock(trial)

    @hooks.SAVE_OPTIMIZER.override
    def _save_optimizer(self, stock: Callable, folder: str) -> None:
        checkpoints.save_sharded_optimizer(self, Path(folder)) if self.engine.name else stock(folder)

    @hooks.LOAD_CHECKPOINT.override
    def _load_resumed(self, stock: Callable, checkpoint: str, model: Any = None) -> None:
        resuming.load_weights(self.model, Path(checkpoint), resuming=True)

    @hooks.LOAD_BEST.override
    def _load_best(self, stock: Callable) -> None:
        resuming.load_weights(self.model, Path(self.state.best_model_checkpoint), resuming=False)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """An adapter's card is written whenever it is saved."""
        if self.model is base_of(self.model):
            super().create_model_card(*args, **kwargs)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().init_hf_repo(*args, **kwargs)
        except Exception as error:
            raise UploadError(
                f"The Hub repo cannot be written to; `hf auth login` with a write token. {error}"
            ) from error

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Every rank calls this. The model is saved before the Hub is reached, so a failure loses nothing."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.hub_model_id = self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name
        self.save_model(_internal_call=True)
        if self.args.process_index:
            return None
        self.create_model_card(**card)
        options: Any = {"token": token, "revision": revision, "private": private, "commit_message": commit_message}
        job = self._uploads.push(self, Path(self.args.output_dir), **options)
        return job.result() if blocking else job


class MoeTrainer(MoeTrainerMixin, Trainer):
    """`transformers.Trainer` for a model loaded with `MoeShardConfig`, on one process or under `torchrun`.

    It shards with ZeRO-3 or FSDP2, keeps fp32 copies of 16-bit weights, logs routing statistics, and writes checkpoints
    that appear whole and resume on any layout of ranks.

    Args:
        model: The loaded model, or the `PeftModel` around it. `model_init` is not supported.
        args: `TrainingArguments`. This and all other arguments, such as `train_dataset`, are `Trainer`'s own.
    """
