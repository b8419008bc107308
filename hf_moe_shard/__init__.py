"""Fine-tune and run Mixture-of-Experts models with packed experts and a LoRA for each.

Names are imported when first used, so that the command line starts without torch.
"""

import logging
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapters import ExpertLoraConfig, load_adapter
    from .decoding import Candidates, Session
    from .models import MoeShardConfig, load_tokenizer
    from .training import MoeTrainer, MoeTrainerMixin

_HOMES = {
    "ExpertLoraConfig": "adapters",
    "load_adapter": "adapters",
    "MoeShardConfig": "models",
    "load_tokenizer": "models",
    "Candidates": "decoding",
    "Session": "decoding",
    "MoeTrainer": "training",
    "MoeTrainerMixin": "training",
}

__all__ = [
    "Candidates",
    "ExpertLoraConfig",
    "MoeShardConfig",
    "MoeTrainer",
    "MoeTrainerMixin",
    "Session",
    "load_adapter",
    "load_tokenizer",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Our models must never meet PEFT or `generate` without our hooks in place.
    import_module(".decoding", __name__)
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


class _UnlessConfigured(logging.Handler):
    """Show what a load packed even in a program that never set up logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"[hf_moe_shard] {record.getMessage()}", file=sys.stderr)


logging.getLogger(__name__).setLevel(logging.INFO)
logging.getLogger(__name__).addHandler(_UnlessConfigured())

if "transformers" in sys.modules:
    # Lets a plain `import hf_moe_shard` open packed models.
    import_module(".decoding", __name__)
