"""`hf-moe-shard merge`"""

import logging
from argparse import Namespace
from typing import Any

from ..adapters.folder import COMPANION_FILES, find_file
from ..adapters.merging import write_merged
from ..files import check_new, staged
from ..models.model import WEIGHT_FILES, check_no_adapter_in
from .loading import add_end_tokens, load_tokenizer, open_adapted

logger = logging.getLogger(__name__)


def run(options: Namespace) -> None:
    check_new(options.output, options.overwrite)
    model, tokenizer = open_adapted(options, needs_weights=True, towers=True), _tokenizer_if_any(options)
    check_no_adapter_in(options.output)
    if tokenizer and model.can_generate():
        add_end_tokens(model, tokenizer.eos_token_id)
    with staged(options.output, replaces=WEIGHT_FILES + COMPANION_FILES) as stage:
        write_merged(model, stage)
        if tokenizer:
            tokenizer.save_pretrained(stage)
    logger.info(f"Wrote {options.output}, in {model.dtype}")


def _tokenizer_if_any(options: Namespace) -> Any:
    """For a base without one, Transformers raises or makes up an empty one. An adapter's own must be readable."""
    try:
        tokenizer = load_tokenizer(options)
    except (OSError, ValueError) as error:
        if find_file(options.adapter, "tokenizer_config.json"):
            raise ValueError(f"The tokenizer in {options.adapter} cannot be read: {error}") from None
        logger.warning(f"The merged model will have no tokenizer: {error}")
        return None
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None
