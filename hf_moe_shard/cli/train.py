"""`hf-moe-shard train`"""

import atexit
import logging
import math
import os
from argparse import ArgumentTypeError, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from transformers import HfArgumentParser
from transformers.trainer_utils import get_last_checkpoint

from ..adapters import ExpertLoraConfig
from ..files import owning
from ..models.documents import attends_by_document, packing_obstacle
from ..parallel import is_first_rank
from .loading import load_config, load_model, load_tokenizer
from .plan import check_fits

try:
    from trl import SFTConfig

    from .data import read_examples
    from .tokenizing import CountingTrainer, as_dataset, typical_length
except ModuleNotFoundError as error:
    raise ImportError(f"train needs {error.name}: install this package with its `train` extra") from None

logger = logging.getLogger(__name__)


def run(options: Namespace, *flags: str) -> None:
    args = _training_arguments(options, flags)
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
    field, args.dataset_text_field = args.dataset_text_field, "text"
    examples = read_examples(options.data, options.split, options.dataset_config, field)
    held_out = options.eval_data and read_examples(options.eval_data, options.eval_split, options.dataset_config, field)
    if args.fsdp and options.engine == "auto":
        options.engine = "fsdp2"
    config, tokenizer, lora = load_config(options), load_tokenizer(options), _lora(options)
    if not options.skip_memory_check:
        check_fits(options, config, args, args.per_device_train_batch_size * typical_length(examples, tokenizer, args))
    data, held_out = as_dataset(examples, tokenizer, args), held_out and as_dataset(held_out, tokenizer, args)
    del examples

    model = load_model(options, config, device_map=args.device)
    if not any(flag.replace("-", "_").startswith(("__padding_free", "__no_padding_free")) for flag in flags):
        # Each batch becomes one row with no padding. Unlike --packing, that leaves the steps as they were.
        args.padding_free = not packing_obstacle(model) and attends_by_document(model, args.max_length or math.inf)
    trainer = CountingTrainer(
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
        # Left open, it would follow the training data's columns for the held-out data too.
        completion_only_loss=True,
        eval_packing=False,
    )
    parser._option_string_actions["--max_length"].type = _length
    args, unknown = parser.parse_args_into_dataclasses(
        list(flags), return_remaining_strings=True, look_for_args_file=False
    )
    if unknown:
        raise ValueError(f"Unknown flags: {' '.join(unknown)}")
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
    )


def _say(message: str) -> None:
    if is_first_rank():
        logger.info(message)
