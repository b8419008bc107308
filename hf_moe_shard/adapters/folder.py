"""An adapter as it lies in a folder: an ordinary PEFT adapter, with our contract in the safetensors metadata."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file

from ..models import pooling_mark
from ..upstream.transformers import RAISES_IF_MISSING
from . import contract
from .contract import AdapterError, Contract

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
COMPANION_FILES = (
    "generation_config.json", "*processor_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja",
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip
"""What Transformers reads beside an adapter's or a model's weights."""
MAX_CONFIG_BYTES = 16 << 20


class OtherMethodError(AdapterError):
    """The adapter is one of PEFT's, in safetensors, but no LoRA."""


@dataclass
class SavedAdapter:
    config: LoraConfig
    tensors: dict[str, Tensor]
    """In stock PEFT's names and layout."""
    contract: Contract | None
    source: str = ""
    """Where it was read from."""

    @classmethod
    def read(cls, source: str | os.PathLike, **hub_options: Any) -> "SavedAdapter":
        """From a folder or a Hub id. No base model is needed."""
        config_path = _locate(source, CONFIG_FILE, hub_options)
        try:
            if config_path.stat().st_size > MAX_CONFIG_BYTES:
                raise ValueError(f"it is larger than {MAX_CONFIG_BYTES >> 20} MB")
            fields = json.loads(config_path.read_bytes())
            config = LoraConfig.from_peft_type(**pooling_mark.unmarked(fields))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise AdapterError(f"{config_path} is not a LoRA config: {error}") from None

        path = _locate(source, WEIGHTS_FILE, hub_options)
        if fields["peft_type"] != "LORA":
            raise OtherMethodError(f"{config_path} is not a LoRA config: its peft_type is {fields['peft_type']}")
        try:
            with safe_open(path, framework="pt") as file:
                text = (file.metadata() or {}).get(contract.METADATA_KEY)
                terms = None if text is None else contract.parse(text, str(path))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise AdapterError(f"{path} is truncated or corrupt ({error})") from None
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
                raise AdapterError(f"{path} is corrupt: {name} holds NaN or infinity")
        return cls(config, tensors, terms, os.fspath(source))

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        metadata = {"format": "pt"} | ({contract.METADATA_KEY: json.dumps(self.contract)} if self.contract else {})
        save_file(self.tensors, folder / WEIGHTS_FILE, metadata)
        own = self.config.to_dict()
        fields = {key: own[key] for key in LoraConfig().to_dict()}
        # Stock PEFT refuses dropout on experts, even for inference. The contract keeps the real value.
        fields |= {"inference_mode": True} | ({"lora_dropout": 0.0} if self.config.target_parameters else {})
        fields = pooling_mark.marked(fields, ("task_type",), self.contract or {})
        (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2, sort_keys=True, default=sorted) + "\n")


def find_file(source: str | os.PathLike, name: str, **hub_options: Any) -> str | None:
    return cached_file(os.fspath(source), name, **{RAISES_IF_MISSING.name: False}, **hub_options)


def _locate(source: str | os.PathLike, name: str, hub_options: dict[str, Any]) -> Path:
    if (path := find_file(source, name, **hub_options)) is None:
        pickled = " Pickled adapters (adapter_model.bin) are never loaded." if name == WEIGHTS_FILE else ""
        raise AdapterError(f"{source} has no {name}.{pickled}")
    return Path(path)
