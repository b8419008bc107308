"""`hf-moe-shard export`"""

import logging
import shutil
from argparse import Namespace
from pathlib import Path

from ..adapters.contract import needed_changes
from ..adapters.exports import write_gguf, write_vllm
from ..adapters.folder import find_file
from ..adapters.saving import embedding_keys
from ..files import check_new, staged
from .loading import open_adapted

logger = logging.getLogger(__name__)


def run(options: Namespace) -> None:
    output = Path(options.output)
    check_new(output, options.overwrite)
    model = open_adapted(options, needs_weights=False)
    if not all(model.get_parameter(name).is_meta for name in embedding_keys(model, "default").values()):
        # The adapter holds embeddings, and only the base's own can tell whether they have changed.
        model = open_adapted(options, needs_weights=True)
    kept = {name: find_file(options.adapter, name) for name in ("generation_config.json", "chat_template.jinja")}
    if (options.format or ("gguf" if output.suffix.lower() == ".gguf" else "vllm")) == "gguf":
        if output.is_dir():
            raise ValueError(f"{output} is a folder; a GGUF adapter is one file, such as adapter.gguf")
        with staged(output.parent) as stage:
            write_gguf(model, stage / output.name)
    else:
        with staged(output, replaces=list(kept)) as stage:
            write_vllm(model, stage)
            for path in filter(None, kept.values()):
                shutil.copy(path, stage)
    logger.info(f"Wrote {output}")
    if changes := needed_changes(model.config.changes()):
        logger.warning(f"The adapter was trained with these changes to its base's config. Serve it so too: {changes}")
    if all(kept.values()):
        logger.info(
            f"A server takes these from the base, not from an adapter: have it use {kept['chat_template.jinja']} "
            f"and stop at the token ids {model.generation_config.eos_token_id}"
        )
