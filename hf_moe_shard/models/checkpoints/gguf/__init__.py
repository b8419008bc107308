"""GGUF files."""

import os
from typing import Any

from transformers.utils import cached_file

from .config import read_config
from .file import Header, read_header, split_names
from .tensors import exact_in_bfloat16, read_entries
from .tokenizer import read_tokenizer

METHOD = "gguf"


def locate(source: str | os.PathLike, name: str, **hub_options: Any) -> list[str]:
    """The file's parts, in a folder or a Hub repo."""
    names = split_names(os.fspath(name))
    if os.path.isdir(source) or os.path.isabs(name):
        return [os.path.join(source, hub_options.get("subfolder") or "", part) for part in names]
    return [cached_file(source, part, **hub_options) for part in names]
