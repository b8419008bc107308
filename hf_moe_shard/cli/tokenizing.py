"""Handing examples to TRL's tokenizing unchanged, and saying what it cuts."""

import copy
import json
import logging
import zlib
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import SFTTrainer
from trl.chat_template_utils import get_training_chat_template

from ..models import load_tokenizer
from ..parallel import is_first_rank
from ..training import MoeTrainerMixin
from .data import Examples

_TURNS = ("messages", "prompt", "completion")


def as_dataset(examples: Examples, tokenizer: Any, args: Any) -> Dataset:
    if "tools" not in next(iter(examples.values())):
        if args.assistant_only_loss:
            raise ValueError("--assistant_only_loss needs conversations, and the data is plain text")
        return Dataset.from_list(list(examples.values()))
    _check_renders(examples, tokenizer, args)
    return Dataset.from_list([_sealed(example) for example in examples.values()])


def _check_renders(examples: Examples, tokenizer: Any, args: Any) -> None:
    """TRL would find out only after the model has loaded, and would not name the row."""
    if (path := args.chat_template_path) and Path(path).is_file():
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
    elif path:
        tokenizer = load_tokenizer(path)
    if not tokenizer.chat_template:
        raise ValueError("The data holds conversations, but the model has no chat template: pass --chat_template_path")
    if args.assistant_only_loss:
        try:
            get_training_chat_template(tokenizer, require_prefix_preservation=False)
        except ValueError:
            raise ValueError(
                "--assistant_only_loss needs a chat template with {% generation %} marks: pass one as "
                "--chat_template_path, or give the data as `prompt` and `completion`"
            ) from None
    for where, example in examples.items():
        turns = [turn for name in _TURNS for turn in example.get(name, ())]
        if args.assistant_only_loss and all(turn["role"] != "assistant" for turn in turns):
            raise ValueError(f"{where}: there is no assistant turn for --assistant_only_loss to train on")
        try:
            tokenizer.apply_chat_template(turns, tokenize=False, **_settings(example))
        except Exception as error:
            raise ValueError(f"{where}: the chat template refuses this conversation ({error})") from None


def _settings(example: dict[str, Any]) -> dict[str, Any]:
    return {"tools": example["tools"], **(example["chat_template_kwargs"] or {})}


def _sealed(example: dict[str, Any]) -> dict[str, Any]:
    """Arrow would round a tool call's numbers and reorder its keys, so each turn crosses it as JSON text."""
    sealed = {
        name: [{"role": turn["role"], "content": json.dumps(turn)} for turn in example[name]]
        for name in _TURNS
        if name in example
    }
    return sealed | {"chat_template_kwargs": {"sealed": json.dumps(_settings(example))}}


class _Unsealing:
    """Stands in for the tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.decode = tokenizer, tokenizer.decode

    def apply_chat_template(self, turns: list[dict[str, str]], sealed: str, **options: Any) -> Any:
        turns = [json.loads(turn["content"]) for turn in turns]
        return self.tokenizer.apply_chat_template(turns, **options | json.loads(sealed))


def typical_length(examples: Examples, tokenizer: Any, args: Any) -> int:
    """On the low side, so that a run that fits is not stopped."""
    sample = list(examples.values())[:: max(1, len(examples) // 100)]
    fields = (example[name] for example in sample for name in (*_TURNS, "text") if name in example)
    texts = (text for f in fields for text in ([f] if isinstance(f, str) else [turn["content"] for turn in f]))
    typical = sum(len(tokenizer.encode(text, verbose=False)) for text in texts) // len(sample)
    if args.packing:
        typical = typical * len(examples) // args.per_device_train_batch_size
    return min(typical, args.max_length or typical)


class CountingTrainer(MoeTrainerMixin, SFTTrainer):
    def _prepare_dataset(
        self, dataset: Any, tokenizer: Any, args: Any, packing: bool, formatting: Any, name: str
    ) -> Any:
        """TRL cuts and drops long examples without a word, so tokenize first and count them."""
        reader = _Unsealing(tokenizer) if "chat_template_kwargs" in dataset.column_names else tokenizer
        limit, args.max_length = args.max_length, None
        try:
            dataset = super()._prepare_dataset(dataset, reader, args, False, formatting, name)
        finally:
            args.max_length = limit
        span = slice(-limit, None) if limit and args.truncation_mode == "keep_end" and not packing else slice(limit)
        cut = dropped = tokens = checksum = 0
        for labels in dataset["labels"]:
            kept = labels if packing and args.packing_strategy != "bfd" else labels[span]
            unlabelled = all(label == -100 for label in kept)
            cut, dropped = cut + (len(kept) < len(labels) and not unlabelled), dropped + unlabelled
            tokens, checksum = tokens + len(kept), zlib.crc32(repr(kept).encode(), checksum)
        if dropped == len(dataset):
            raise ValueError(f"No {name} example has anything to learn in its {limit} tokens: raise --max_length")
        if name == "train":
            self._checksum = f"{checksum:08x}"
        if is_first_rank():
            logging.getLogger(__name__).info(
                f"{name}: {len(dataset):,} examples, {tokens:,} tokens; "
                f"{cut:,} cut and {dropped:,} dropped at --max_length {limit}"
            )
        return super()._prepare_dataset(dataset, tokenizer, args, packing, None, name)

    def describe_data(self) -> dict[str, Any]:
        return super().describe_data() | {"checksum of the tokens": self._checksum}
