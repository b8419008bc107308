"""Files for offloaded experts that a checkpoint does not hold as the model needs them: written once, then mapped."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_ASSETS_CACHE
from torch import Tensor

from ..files import staged
from .checkpoints import packed

DEFAULT_FOLDER = os.path.join(HF_ASSETS_CACHE, "hf_moe_shard")


class OffloadFolder:
    """A file of raw bytes for each matrix, whose name holds a digest of everything that those bytes depend on."""

    def __init__(self, config: Any, paths: Sequence[str], stored: dict[str, Any]) -> None:
        """Make it before the checkpoint's `paths` are opened, so that an old file never passes for a new one."""
        model = [os.path.abspath(path) for path in paths], config.expert_format, config.shard_options.nf4_options
        self.path = Path(config.offload_folder or DEFAULT_FOLDER, _digest(model, config.dtype))
        files = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, paths)]
        self.source = files, stored, packed.VERSION

    def mapped(self, name: str, layout: Any, like: Tensor, read: Callable[[], Tensor]) -> Tensor:
        """A matrix of `like`'s shape and dtype. `read` is called only if its file is not there yet."""
        path = self.path / f"{name}.{_digest(self.source, layout, like.dtype)}"
        if not path.is_file() or path.stat().st_size != like.nbytes:
            if not self.path.exists():
                logging.getLogger(__name__).info(f"Writing the experts to {self.path}, for this run and later ones.")
            with staged(self.path, replaces=[f"{name}.*"]) as stage:
                (stage / path.name).write_bytes(read().to(like.dtype).contiguous().view(torch.uint8).numpy().data)
        return torch.from_file(str(path), shared=False, size=like.numel(), dtype=like.dtype).view(like.shape)


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
