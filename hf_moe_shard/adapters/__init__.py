"""Per-expert LoRA through PEFT, and the adapter's contract, files and exports."""

from .config import ExpertLoraConfig
from .contract import AdapterError
from .folder import SavedAdapter
from .loading import load_adapter
