"""A model's tokenizer, from wherever its weights are."""

import os
from typing import Any

from transformers import AutoTokenizer

from .checkpoints import gguf
from .config import locate_gguf


def load_tokenizer(source: str | os.PathLike, gguf_file: str | None = None, **kwargs: Any) -> Any:
    """`AutoTokenizer.from_pretrained`, which also knows the tokenizers in the GGUF files that this package reads.

    Args:
        source: A Hub id or a folder.
        gguf_file: The GGUF file in it that holds the tokenizer, if one does.
        **kwargs: As for `AutoTokenizer.from_pretrained`, such as `revision`.
    """
    if gguf_file is None:
        return AutoTokenizer.from_pretrained(source, **{"trust_remote_code": False} | kwargs)
    return gguf.read_tokenizer(gguf.read_header(locate_gguf(source, gguf_file, kwargs)))
