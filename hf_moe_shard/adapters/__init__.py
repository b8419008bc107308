"""Per-expert LoRA through PEFT, and the adapter's contract, files and exports."""

from . import hooks
from .config import ExpertLoraConfig
from .contract import AdapterError
from .folder import SavedAdapter
from .loading import load_adapter

hooks.install()

__all__ = ["AdapterError", "ExpertLoraConfig", "SavedAdapter", "load_adapter"]
