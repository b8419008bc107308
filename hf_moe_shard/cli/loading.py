"""Loading what the flags name."""

from argparse import Namespace
from typing import Any

from transformers import AutoModelForCausalLM

from .. import models
from ..models.config import OPTION_NAMES


def load_config(options: Namespace) -> Any:
    given = {name: value for name in OPTION_NAMES if (value := getattr(options, name, None)) is not None}
    return models.MoeShardConfig.from_pretrained(options.model, revision=options.revision, **given)


def load_tokenizer(options: Namespace) -> Any:
    return models.load_tokenizer(options.model, options.gguf_file, revision=options.revision)


def load_model(options: Namespace, config: Any, **loading: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(options.model, config=config, dtype=options.dtype, **loading)
