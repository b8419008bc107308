"""The name by which an adapter knows its base."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

_GGUF_NAME_NOISE = re.compile(
    r"(^(ggml-)?model)?((^|[-._])(ud-)?([it]?q\d\w*|b?f16|f32|mxfp4\w*))?(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE
)


def default_base_id(name_or_path: str, gguf_file: str | None = None) -> str:
    """A Hub id as given, and a local path's last part. For a GGUF file, that is its name without the type."""
    path = Path(name_or_path)
    if not name_or_path or not path.exists():
        return name_or_path
    path = Path(os.path.abspath(path))
    return _cached_repo(path.parts) or _GGUF_NAME_NOISE.sub("", os.path.basename(gguf_file or "")) or path.name


def _cached_repo(parts: Sequence[str]) -> str | None:
    """The Hub id, if these are the parts of a snapshot's path in the Hub's cache."""
    if len(parts) > 2 and parts[-2] == "snapshots" and parts[-3].startswith("models--"):
        return "/".join(parts[-3].split("--")[1:])
    return None


def stated_base_id(stated: str, ours: str) -> str:
    """PEFT records whatever was passed to `from_pretrained`, which may be a path on another machine."""
    parts = stated.replace("\\", "/").rstrip("/").split("/")
    if repo := _cached_repo(parts):
        return repo
    is_path = len(parts) != 2 or parts[0] in ("", ".", "..") or os.path.isdir(stated)
    same_name = parts[-1] == ours.rpartition("/")[2] and (is_path or "/" not in ours)
    return ours if same_name else parts[-1] if is_path else stated
