"""`hf-moe-shard train`"""

import atexit
import logging
import math
import os
from argparse import ArgumentTypeError, Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from transformers import HfArgumentParser, PrinterCallback, ProgressCallback, set_seed
from transformers.trainer_utils import get_last_checkpoint

from ..adapters import ExpertLoraConfig, SavedAdapter
from ..files import owning, staged
from ..models.documents import attends_by_document, packing_obstacle
from ..parallel.tensors import expert_parameters, local_shape
from ..training import MoeTrainerMixin
from .loading import add_end_tokens, attach, load_config, load_model, load_tokenizer
from .plan import fit_run
from .progress import Progress

try:
    import datasets
    from trl import SFTConfig, SFTTrainer

    from .examples import Data, say
except ModuleNotFoundError as error:
    raise ImportError(f"train needs {error.name}: install this package with its `train` extra") from None


class _Trainer(MoeTrainerMixin, SFTTrainer):
    data_collator: Any

    def __init__(self, model: Any, args: Any, data: Data, **options: Any) -> None:
        self.data = data
        with args.main_process_first():
            parts = list(data.datasets())
        super().__init__(model, args, None, *parts, **options)
        if data.has_images:
            self.data_collator = partial(data.encoder.vision.add_pixels, self.data_collator)
        if data.train["conversation"].any():
            add_end_tokens(self.model, data.encoder.template.stop_token_ids)
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        self.add_callback(Progress(self.model))

    def finish(self) -> None:
        """Evaluate and save. A signal meanwhile leaves a checkpoint or the result, as it does in training."""
        with self._interrupts.deferred():
            if self.data.held_out:
                say(f"Held-out loss: {self.evaluate()['eval_loss']:.4f}")
            self.save_model()

    def describe_data(self) -> dict[str, Any]:
        return super().describe_data() | self.data.describe()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """With the end tokens, which an adapter would not have otherwise. They come first, to be in an upload."""
        if self.args.should_save:
            with staged(output_dir or self.args.output_dir) as stage:
                self.model.generation_config.to_json_file(stage / "generation_config.json")
                if self.data.has_images:
                    self.data.encoder.vision.processor.image_processor.save_pretrained(stage)
        super().save_model(output_dir, _internal_call)


def run(options: Namespace, *flags: str) -> None:
    args = _training_arguments(options, flags)
    datasets.disable_progress_bars()
    if args.world_size == 1:
        # Accelerate imports DeepSpeed wherever it is installed, and the import talks.
        logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    if options.dry_run:
        return Data(options, args, _tokenizer(options, args), None).show()
    output = Path(args.output_dir)
    nearest = next(path for path in (output, *output.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"--output needs a folder that can be written to, and {nearest} is not one")
    with owning(output) if args.should_save else nullcontext():
        _train(options, args, flags)


def _train(options: Namespace, args: Any, flags: tuple[str, ...]) -> None:
    checkpoint = _checkpoint_to_resume(options, args)
    if args.push_to_hub:
        _check_credentials(args.hub_token)
    if args.fsdp and options.engine == "auto":
        options.engine = "fsdp2"
    if saved := SavedAdapter.read(options.adapter) if options.adapter else None:
        say(f"Going on from {options.adapter}, with its own rank, alpha and targets")
        options.lora_r, options.expert_r = saved.config.r, max(saved.config.rank_pattern.values(), default=None)
    config, tokenizer = load_config(options, saved), _tokenizer(options, args)
    lora, data = None if saved else _lora(options), Data(options, args, tokenizer, checkpoint)
    say(*data.counts())
    setting, summary = fit_run(options, config, args, data)
    say(summary)

    model = load_model(options, config, with_tower=data.has_images, device_map=args.device)
    if not any(flag.replace("-", "_").startswith(("__padding_free", "__no_padding_free")) for flag in flags):
        # Each batch becomes one row with no padding. Unlike --packing, that leaves the steps as they were.
        can_pack = not packing_obstacle(model) and attends_by_document(model, args.max_length or math.inf)
        args.padding_free = can_pack and not data.has_images and (args.train_batch_size > 1 or args.packing)
    if saved:
        model = attach(model, saved, is_trainable=True)
    elif options.special_tokens:
        set_seed(args.seed)
        _make_room(model, lora, tokenizer.convert_tokens_to_ids(options.special_tokens))
    trainer = _Trainer(model, args, data, processing_class=tokenizer, peft_config=lora)
    trainer.kept_layers = setting.kept_layers or 0
    say(f"Training {_trainable(trainer.model):,} parameters")
    trainer.train(checkpoint)
    trainer.finish()
    say(f"Saved to {args.output_dir}")
    if args.world_size > 1:
        # Left to the interpreter's shutdown, the groups' threads can abort a run that has succeeded.
        atexit.register(trainer.accelerator.state.destroy_process_group)


def _tokenizer(options: Namespace, args: Any) -> Any:
    tokenizer = load_tokenizer(options)
    added = options.special_tokens and tokenizer.add_tokens(options.special_tokens, special_tokens=True)
    if options.adapter and (added or (args.chat_template_path and not Path(args.chat_template_path).is_file())):
        raise ValueError("--adapter cannot take new tokens, or another model's chat template: merge it first")
    return tokenizer


def _make_room(model: Any, lora: ExpertLoraConfig | None, tokens: list[int]) -> None:
    """Give new tokens their rows in the embedding and the head, and train those rows."""
    if max(tokens) >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(max(tokens) + 1)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [embedding] if head.weight is embedding.weight else [embedding, head]
    if lora:
        names, whole = (name for name, module in model.named_modules() if module in ends), lora.modules_to_save or ()
        lora.trainable_token_indices = {name: tokens for name in names if not name.endswith(tuple(whole))} or None


def _trainable(model: Any) -> int:
    """On all ranks together."""
    split = expert_parameters(model)
    shapes = ((name, local_shape(parameter)) for name, parameter in model.named_parameters() if parameter.requires_grad)
    return sum(math.prod((split[name].experts, *shape[1:]) if name in split else shape) for name, shape in shapes)


def _training_arguments(options: Namespace, flags: tuple[str, ...]) -> Any:
    on_gpu = torch.accelerator.is_available()
    parser = HfArgumentParser(
        SFTConfig, prog="hf-moe-shard train", allow_abbrev=False, usage="see hf-moe-shard train --help"
    )
    parser.set_defaults(
        output_dir=options.output,
        learning_rate=2e-5 if options.full_finetune else 2e-4,
        use_cpu=not on_gpu,
        # The model's own dtype decides the precision, unless --bf16 or --fp16 asks for autocast.
        bf16=False,
        dataloader_pin_memory=on_gpu,
        hub_private_repo=True,
        completion_only_loss=True,
        eval_packing=False,
        per_device_eval_batch_size=None,
    )
    parser._option_string_actions["--max_length"].type = _length
    args, unknown = parser.parse_args_into_dataclasses(
        list(flags), return_remaining_strings=True, look_for_args_file=False
    )
    if unknown:
        raise ValueError(f"Unknown flags: {' '.join(unknown)}")
    args.per_device_eval_batch_size = args.per_device_eval_batch_size or min(8, args.per_device_train_batch_size)
    # The data comes tokenized, and the collator needs its images.
    args.dataset_kwargs, args.remove_unused_columns = {"skip_prepare_dataset": True}, False
    return args


def _length(text: str) -> int | None:
    if text.lower() not in ("none", "null") and int(text) < 1:
        raise ArgumentTypeError("it must be at least 1, or none")
    return None if text.lower() in ("none", "null") else int(text)


def _check_credentials(token: str | None) -> None:
    try:
        role = HfApi(token=token).whoami().get("auth", {}).get("accessToken", {}).get("role")
    except Exception as error:
        raise ValueError(f"--push_to_hub needs a working token; run `hf auth login`. {error}") from None
    if role == "read":
        raise ValueError("--push_to_hub needs a write token, and this one can only read; run `hf auth login`")


def _checkpoint_to_resume(options: Namespace, args: Any) -> str | None:
    output, named = Path(args.output_dir), args.resume_from_checkpoint
    last = get_last_checkpoint(output) if output.is_dir() else None
    word, named = (named.lower(), None) if (named or "").lower() in ("true", "false") else (None, named)
    if named and not Path(named, "trainer_state.json").is_file():
        raise ValueError(f"{named} is not a checkpoint")
    if not named and (options.resume or word == "true"):
        if last is None:
            raise ValueError(f"There is no checkpoint in {output} to resume")
        return last
    if (last or any(output.glob("*.safetensors"))) and not (named and Path(named).resolve().parent == output.resolve()):
        raise ValueError(f"{output} holds another run: go on with it by --resume alone, or choose another --output")
    return named


def _lora(options: Namespace) -> ExpertLoraConfig | None:
    if options.full_finetune:
        return None
    if not 0 <= options.lora_dropout < 1:
        raise ValueError("--lora_dropout must be at least 0 and below 1")
    alpha = options.lora_alpha or 2 * options.lora_r
    return ExpertLoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=options.lora_dropout,
        expert_r=options.expert_r,
        expert_lora_alpha=options.expert_r and alpha * options.expert_r / options.lora_r,
        use_rslora=bool(options.use_rslora),
        target_router=bool(options.target_router),
        target_modules="all-linear" if options.target_modules == ["all-linear"] else options.target_modules,
        target_parameters=None if options.target_experts else [],
        modules_to_save=options.modules_to_save,
    )
