"""`hf-moe-shard train`"""

import atexit
import logging
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from transformers import HfArgumentParser
from transformers.trainer_utils import get_last_checkpoint

from ..adapters import ExpertLoraConfig
from ..models.documents import attends_by_document, packing_obstacle
from ..parallel import is_first_rank
from ..training import MoeTrainerMixin
from .loading import load_config, load_model, load_tokenizer
from .plan import check_fits

try:
    from trl import SFTConfig, SFTTrainer

    from .data import read_examples
except ModuleNotFoundError as error:
    raise ImportError(f"train needs {error.name}: install this package with its `train` extra") from None

logger = logging.getLogger(__name__)


class Trainer(MoeTrainerMixin, SFTTrainer):
    def _prepare_dataset(
        self, dataset: Any, tokenizer: Any, args: Any, packing: bool, formatting: Any, name: str
    ) -> Any:
        """TRL cuts and drops long examples without a word, so tokenize first and count them."""
        limit, args.max_length = args.max_length, None
        try:
            dataset = super()._prepare_dataset(dataset, tokenizer, args, False, formatting, name)
        finally:
            args.max_length = limit
        cut = dropped = tokens = 0
        for labels in dataset["labels"]:
            kept = labels if packing and args.packing_strategy != "bfd" else labels[:limit]
            unlabelled = all(label == -100 for label in kept)
            cut, dropped, tokens = (
                cut + (len(kept) < len(labels) and not unlabelled),
                dropped + unlabelled,
                tokens + len(kept),
            )
        if dropped == len(dataset):
            raise ValueError(f"No {name} example has anything to learn in its first {limit} tokens: raise --max_length")
        _say(
            f"{name}: {len(dataset):,} examples, {tokens:,} tokens; "
            f"{cut:,} cut and {dropped:,} dropped at --max_length {limit}"
        )
        return super()._prepare_dataset(dataset, tokenizer, args, packing, None, name)


def run(options: Namespace, *flags: str) -> None:
    args = _training_arguments(options, flags)
    checkpoint = _checkpoint_to_resume(options, args)
    if args.push_to_hub:
        _check_credentials(args.hub_token)
    field, args.dataset_text_field = args.dataset_text_field, "text"
    data = read_examples(options.data, options.split, options.dataset_config, field)
    held_out = options.eval_data and read_examples(options.eval_data, options.eval_split, options.dataset_config, field)
    config, tokenizer, lora = load_config(options), load_tokenizer(options), _lora(options)
    if "tools" in data.column_names and not (tokenizer.chat_template or args.chat_template_path):
        raise ValueError(
            f"The data holds conversations, but {options.model} has no chat template: pass --chat_template_path"
        )

    if not options.skip_memory_check:
        check_fits(options, config, args, args.per_device_train_batch_size * _typical_length(data, tokenizer, args))

    model = load_model(options, config, device_map=args.device)
    if not any(flag.replace("-", "_").startswith(("__padding_free", "__no_padding_free")) for flag in flags):
        # Each batch becomes one row with no padding. Unlike --packing, that leaves the steps as they were.
        text = model.config.get_text_config()
        args.padding_free = not packing_obstacle(model, text) and attends_by_document(text, args.max_length or math.inf)
    trainer = Trainer(
        model, args, train_dataset=data, eval_dataset=held_out, processing_class=tokenizer, peft_config=lora
    )
    trainer.train(checkpoint)
    if held_out:
        _say(f"Held-out loss: {trainer.evaluate()['eval_loss']:.4f}")
    trainer.save_model()
    _say(f"Saved to {args.output_dir}")
    if args.world_size > 1:
        # Left to the interpreter's shutdown, the groups' threads can abort a run that has succeeded.
        atexit.register(trainer.accelerator.state.destroy_process_group)


def _typical_length(data: Any, tokenizer: Any, args: Any) -> int:
    """On the low side, so that a run that fits is not stopped."""
    if args.packing and args.max_length:
        return min(args.max_length, data.data.nbytes // 8 // args.per_device_train_batch_size)
    sample = [data[index] for index in range(0, len(data), max(1, len(data) // 100))]
    parts = (
        [m["content"] for m in value] if isinstance(value, list) else [value or ""]
        for row in sample
        for value in row.values()
        if not isinstance(value, dict)
    )
    typical = sum(len(tokenizer.encode(text, verbose=False)) for texts in parts for text in texts) // len(sample)
    return min(typical, args.max_length or typical)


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
    )
    args, unknown = parser.parse_args_into_dataclasses(
        list(flags), return_remaining_strings=True, look_for_args_file=False
    )
    if unknown:
        raise ValueError(f"Unknown flags: {' '.join(unknown)}")
    return args


def _check_credentials(token: str | None) -> None:
    try:
        role = HfApi(token=token).whoami().get("auth", {}).get("accessToken", {}).get("role")
    except Exception as error:
        raise ValueError(f"--push_to_hub needs a working token; run `hf auth login`. {error}") from None
    if role == "read":
        raise ValueError("--push_to_hub needs a write token, and this one can only read; run `hf auth login`")


def _checkpoint_to_resume(options: Namespace, args: Any) -> str | None:
    output, named = Path(args.output_dir), args.resume_from_checkpoint
    if output.exists() and not output.is_dir():
        raise ValueError(f"{output} is a file, and --output needs a folder")
    last = get_last_checkpoint(output) if output.is_dir() else None
    if named and named.lower() not in ("true", "false"):
        if not Path(named, "trainer_state.json").is_file():
            raise ValueError(f"{named} is not a checkpoint")
        return named
    if options.resume or (named or "").lower() == "true":
        if last is None:
            raise ValueError(f"There is no checkpoint in {output} to resume")
        return last
    if last or any(output.glob("*.safetensors")):
        raise ValueError(f"{output} holds another run: pass --resume to go on with it, or choose another --output")
    return None


def _lora(options: Namespace) -> ExpertLoraConfig | None:
    if options.full_finetune:
        if "nf4" in (options.expert_format, options.dense_format):
            raise ValueError("--full_finetune trains float weights, so it cannot be combined with nf4")
        return None
    if (
        min(options.lora_r, 1 if options.expert_r is None else options.expert_r) < 1
        or not 0 <= options.lora_dropout < 1
    ):
        raise ValueError("A rank must be at least 1, and --lora_dropout at least 0 and below 1")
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
    )


def _say(message: str) -> None:
    if is_first_rank():
        logger.info(message)
