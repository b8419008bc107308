"""`MoeShardConfig`: a family's own config, plus how to store and place its weights."""

import copy
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.utils import cached_file

from ..experts.derived import adopt
from ..models import pooling_mark
from ..models.checkpoints import gguf
from ..models.config import HUB_ARGUMENTS, OPTION_NAMES, Options, ShardConfig, locate_gguf, model_fields
from .registry import register

SIZE_LIMITS = {
    r"layers$|^depth$": 1 << 10,
    r"experts$|heads$": 1 << 16,
    r"(hidden|intermediate)_size|_(dim|rank)$|^d_": 1 << 20,
    r"^vocab_size$|^max_position_embeddings$": 1 << 27,
}
"""By a pattern of field names. A config is built, and an empty model, before the weights can contradict them."""


class MoeShardConfig(ShardConfig):
    """Pass one as `config=` to an Auto class. It is an instance of the family's own config class too."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> Any:
        """Read a checkpoint's config.

        Args:
            pretrained_model_name_or_path: A Hub id or a folder.
            expert_format: "auto" keeps what the checkpoint stores, "nf4" packs float experts, "float" unpacks them.
            dense_format: The same for attention, shared experts and dense MLPs.
            nf4_block_size: Values per NF4 scale. The default is 64.
            nf4_double_quant: Whether to quantize those scales too.
            expert_parallel_size: How many ranks split each layer's experts.
            whole_layers: The MoE layers whose experts are not split.
            engine: "zero3" or "fsdp2" shards the model over all ranks. "auto" follows the launcher.
            base_id: The base's name in adapters, if not the Hub id or the folder's name.
            gguf_file: The GGUF file to read from that repo or folder.
            offload_experts: Keep the frozen experts off the device that computes, and fetch a layer's as it runs.
            offload_folder: Where to write those that cannot be mapped from the checkpoint as they are. By default
                they stay in host memory beside a GPU, and go to the Hugging Face cache on a CPU.
            pooling: For a classifier, "last", "first", "mean" or "max".
            **kwargs: As for `AutoConfig.from_pretrained`: `revision`, `token`, or new values for the config's fields.
        """
        source, wants_unused = os.fspath(pretrained_model_name_or_path), kwargs.pop("return_unused_kwargs", False)
        options = Options(**{name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs})
        hub = {name: kwargs.pop(name) for name in HUB_ARGUMENTS if name in kwargs}
        head = {"pooling": kwargs.pop("pooling")} if "pooling" in kwargs else {}
        if kwargs.pop("trust_remote_code", False):
            raise ValueError("hf_moe_shard runs Transformers' own model classes only: leave out trust_remote_code")
        fields = _read_fields(source, options.gguf_file, hub)
        _check_sizes(fields | kwargs)
        family = CONFIG_MAPPING[fields["model_type"]]
        stock, unused = family.from_dict(
            copy.deepcopy(fields), return_unused_kwargs=True, name_or_path=source, **kwargs
        )
        if unused and not wants_unused:
            raise TypeError(f"Unknown option {', '.join(unused)}; MoeShardConfig takes {', '.join(OPTION_NAMES)}")
        config = cls.from_config(stock, **asdict(options))
        if config.stored_quantization:
            # Without one, Transformers would take the dtype of whichever tensor comes first, perhaps a scale.
            config.dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
        config.base_revision, config.base_subfolder = hub.get("revision"), hub.get("subfolder")
        vars(config).update(head, checkpoint_fields=model_fields(family.from_dict(fields)))
        return (config, unused) if wants_unused else config

    @classmethod
    def from_config(cls, stock: PreTrainedConfig, **options: Any) -> Any:
        """The same, from a config object, which is left as it is."""
        config = adopt(copy.deepcopy(stock), MoeShardConfig)
        config.__setstate__(asdict(Options(**options)) | {"checkpoint_fields": model_fields(stock)})
        return config

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Every config passes through here, also one that is unpickled in a new process."""
        self.__dict__.update(state)
        classes: Any = type(self), self.get_text_config().__class__
        register(*classes)


def _read_fields(source: str, gguf_file: str | None, hub: dict[str, Any]) -> dict[str, Any]:
    if gguf_file is not None:
        return gguf.read_config(gguf.read_header(locate_gguf(source, gguf_file, hub))).to_dict()
    fields = pooling_mark.unmarked(PreTrainedConfig.get_config_dict(source, **hub)[0])
    # It chooses among stock's ways to run experts, or makes stock refuse a packed model.
    fields.pop("experts_implementation", None)
    if "model_type" not in fields:
        raise ValueError(f"load: {source} has no config.json with a model_type")
    if fields["model_type"] == "kimi_k2":  # Its remote code is DeepSeek-V3's.
        fields["model_type"] = "deepseek_v3"
    if fields["model_type"] not in CONFIG_MAPPING:
        raise ValueError(
            f"load: this release of Transformers does not define {fields['model_type']!r}, and remote code never runs"
        )
    if not any(part.get("quantization_config") for part in (fields, fields.get("text_config") or {})):
        fields |= _modelopt_fields(source, hub)
    return fields


def _modelopt_fields(source: str, hub: dict[str, Any]) -> dict[str, Any]:
    """Many of ModelOpt's checkpoints name their format only in a file of their own."""
    with suppress(OSError):
        path = Path(cached_file(source, "hf_quant_config.json", **hub))
        try:
            return {"quantization_config": {"quant_method": "modelopt", **json.loads(path.read_bytes())}}
        except (ValueError, TypeError) as error:
            raise ValueError(f"load: {path} is not a JSON object: {error}") from None
    return {}


def _check_sizes(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith("_config"):
            _check_sizes(value)
        for pattern, limit in SIZE_LIMITS.items():
            if isinstance(value, int) and value > limit and re.search(pattern, key):
                raise ValueError(f"load: the config's {key} is {value:,}, and the limit is {limit:,}")
