"""Where the package plugs into Transformers' Auto classes and into PEFT. Every model of ours starts from its config."""

from ..adapters import hooks
from .config import MoeShardConfig

hooks.install()
