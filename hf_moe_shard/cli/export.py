"""`hf-moe-shard export`"""

import logging
from argparse import Namespace
from pathlib import Path

from ..adapters.exports import write_gguf, write_vllm
from ..adapters.saving import embedding_keys
from ..files import check_new, staged
from .loading import open_adapted


def run(options: Namespace) -> None:
    output = Path(options.output)
    check_new(output, options.overwrite)
    model = open_adapted(options, needs_weights=False)
    if not all(model.get_parameter(name).is_meta for name in embedding_keys(model, "default").values()):
        # The adapter holds embeddings, and only the base's own can tell whether they have changed.
        model = open_adapted(options, needs_weights=True)
    if (options.format or ("gguf" if output.suffix.lower() == ".gguf" else "vllm")) == "gguf":
        if output.is_dir():
            raise ValueError(f"{output} is a folder; a GGUF adapter is one file, such as adapter.gguf")
        with staged(output.parent) as stage:
            write_gguf(model, stage / output.name)
    else:
        with staged(output) as stage:
            write_vllm(model, stage)
    logging.getLogger(__name__).info(f"Wrote {output}")
