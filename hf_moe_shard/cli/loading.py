"""Loading what the flags name."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
)

from .. import models
from ..adapters import SavedAdapter, load_adapter
from ..adapters.contract import needed_changes
from ..adapters.folder import find_file
from ..auto import MoeShardConfig
from ..models.config import OPTION_NAMES
from ..upstream.transformers import MODEL_MAPPING


def load_config(options: Namespace, adapter: SavedAdapter | None = None) -> Any:
    """With the changes that the adapter was trained under."""
    given = {name: value for name in OPTION_NAMES if (value := getattr(options, name, None)) is not None}
    config = MoeShardConfig.from_pretrained(options.model, revision=options.revision, **given)
    config.apply_changes(needed_changes(adapter.contract["config"] if adapter and adapter.contract else {}))
    return config


def load_tokenizer(options: Namespace) -> Any:
    """An adapter's own, if it has one, holds the tokens and the chat template that it was trained with."""
    adapter = getattr(options, "adapter", None)
    if adapter and find_file(adapter, "tokenizer_config.json"):
        return models.load_tokenizer(adapter)
    return models.load_tokenizer(options.model, options.gguf_file, revision=options.revision)


def load_model(options: Namespace, config: Any, with_tower: bool = False, **loading: Any) -> Any:
    auto = transformers.AutoModelForImageTextToText if with_tower else AutoModelForCausalLM
    return auto.from_pretrained(options.model, config=config, dtype=options.dtype, **loading)


def open_adapted(options: Namespace, needs_weights: bool, towers: bool = False) -> Any:
    """The adapter on a base that holds no weights yet. Without --model, that is the base the adapter names."""
    saved = SavedAdapter.read(options.adapter)
    if options.model is None:
        terms, options.model = saved.contract or {}, saved.config.base_model_name_or_path
        if not options.model:
            raise ValueError(f"{options.adapter} does not name its base: pass --model")
        if (subfolder := terms.get("base_subfolder")) not in (None, "."):
            raise ValueError(
                f"{options.adapter} was trained on the subfolder {subfolder} of its base: "
                f"pass that folder as --model, with --base_id {terms['base_id']}"
            )
        options.gguf_file = terms.get("gguf_file")
        # With a sample, the base went by its folder's name, and another model may be in that folder now.
        options.base_id = options.base_id or (None if terms.get("base_sample") else terms.get("base_id"))
        options.revision = options.revision or (None if Path(options.model).exists() else terms.get("base_revision"))
    inputs = options.adapter, options.model, Path(options.model, options.gguf_file or "")
    if Path(options.output).resolve() in {Path(path).resolve() for path in inputs}:
        raise ValueError(f"The output {options.output} is also an input")
    config = load_config(options, saved)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if towers and type(config) in MODEL_MAPPING.of(AutoModelForImageTextToText):
        auto = AutoModelForImageTextToText
    if saved.config.task_type == "SEQ_CLS":
        auto = AutoModelForSequenceClassification
        config.num_labels = len(next(value for key, value in saved.tensors.items() if key.endswith("score.weight")))
        config.pooling = (saved.contract or {}).get("pooling", "last")
    if needs_weights:
        base = MODEL_MAPPING.of(auto)[type(config)].without_weights(options.model, config, dtype=options.dtype)
    else:
        with torch.device("meta"):
            base = auto.from_config(config)
    return attach(base, saved)


def attach(base: Any, saved: SavedAdapter, **options: Any) -> Any:
    """An adapter that was trained with added tokens holds the whole embedding."""
    embedding = base.get_input_embeddings()
    name = next(name.rpartition(".")[2] for name, module in base.named_modules() if module is embedding)
    for key, tensor in saved.tensors.items():
        holds_it = f".{name}." in key and key.endswith(".weight") and "lora_" not in key
        if holds_it and len(tensor) != embedding.num_embeddings:
            base.resize_token_embeddings(len(tensor), mean_resizing=False)
    if base.can_generate() and (settings := find_file(saved.source, "generation_config.json")):
        add_end_tokens(base, json.loads(Path(settings).read_bytes()).get("eos_token_id"))
    return load_adapter(base, saved, **options)


def add_end_tokens(model: Any, tokens: Any) -> None:
    """Make `generate` and `Session` stop at this id, or these, as well."""
    both = model.generation_config.eos_token_id, tokens
    ids = [token for ends in both for token in (ends if isinstance(ends, list) else [ends]) if token is not None]
    model.generation_config.eos_token_id = list(dict.fromkeys(ids)) or None
