"""`hf-moe-shard merge`"""

import logging
from argparse import Namespace
from contextlib import suppress

from .. import models
from ..adapters.merging import write_merged
from ..files import check_new, staged
from .loading import load_tokenizer, open_adapted


def run(options: Namespace) -> None:
    check_new(options.output, options.overwrite)
    model = open_adapted(options, needs_weights=True)
    with staged(options.output, replaces=["model*.safetensors", "model.safetensors.index.json"]) as stage:
        write_merged(model, stage)
        # The adapter's own tokenizer, if it has one, holds the chat template that it was trained with.
        for load in (lambda: load_tokenizer(options), lambda: models.load_tokenizer(options.adapter)):
            with suppress(OSError, ValueError):
                if len(tokenizer := load()) > len(tokenizer.all_special_tokens):
                    tokenizer.save_pretrained(stage)
    logging.getLogger(__name__).info(f"Wrote {options.output}, in {model.dtype}")
