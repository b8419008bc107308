"""`hf-moe-shard merge`"""

import logging
from argparse import Namespace
from contextlib import suppress
from typing import Any

from ..adapters.merging import write_merged
from ..files import check_new, staged
from ..models.model import WEIGHT_FILES, check_no_adapter_in
from .loading import add_end_tokens, load_tokenizer, open_adapted


def run(options: Namespace) -> None:
    check_new(options.output, options.overwrite)
    model, tokenizer = open_adapted(options, needs_weights=True, towers=True), _tokenizer_if_any(options)
    check_no_adapter_in(options.output)
    if tokenizer and model.can_generate():
        add_end_tokens(model, tokenizer.eos_token_id)
    with staged(options.output, replaces=WEIGHT_FILES) as stage:
        write_merged(model, stage)
        if tokenizer:
            tokenizer.save_pretrained(stage)
    logging.getLogger(__name__).info(f"Wrote {options.output}, in {model.dtype}")


def _tokenizer_if_any(options: Namespace) -> Any:
    """For a folder without one, Transformers raises or makes up an empty one."""
    with suppress(OSError, ValueError):
        if len(tokenizer := load_tokenizer(options)) > len(tokenizer.all_special_tokens):
            return tokenizer
    return None
