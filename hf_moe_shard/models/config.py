"""What our configs add to a family's own: how to store and place its weights, and what was changed in it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..experts.derived import Mixin, adopt
from ..formats import NF4, Float, Format
from . import pooling_mark
from .checkpoints import gguf, packed

# As a real base, Transformers would make this class a dataclass with an `__init__` of its own.
_Config: Any = object

HUB_ARGUMENTS = {"revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download", "proxies"}
_ORIGIN = ("base_revision", "base_subfolder", "text_part_only", "checkpoint_fields")
# How a model is loaded and called, and what an adapter restores by other means: its vocabulary and its head.
_NOT_THE_MODEL = {
    "architectures", "auto_map", "model_type", "name_or_path", "transformers_version", "transformers_weights", "dtype",
    "quantization_config", "attn_implementation", "experts_implementation", "use_cache", "return_dict",
    "output_attentions", "output_hidden_states", "output_router_logits", "gradient_checkpointing", "vocab_size",
    "id2label", "label2id", "problem_type", "pooling", "pools_pad_token",
}  # fmt: skip


@dataclass(frozen=True)
class Options:
    """The keywords of `MoeShardConfig.from_pretrained`. Each is also an attribute of the config."""

    expert_format: str = "auto"
    dense_format: str = "auto"
    nf4_block_size: int | None = None
    nf4_double_quant: bool | None = None
    expert_parallel_size: int = 1
    whole_layers: Sequence[int] = ()
    engine: str = "auto"
    base_id: str | None = None
    gguf_file: str | None = None
    offload_experts: bool = False
    offload_folder: str | os.PathLike | None = None

    def __post_init__(self) -> None:
        for name in ("expert_format", "dense_format"):
            if getattr(self, name) not in ("auto", "float", "nf4"):
                raise ValueError(f"{name} must be 'auto', 'float' or 'nf4', not {getattr(self, name)!r}")
        if self.nf4_options and "nf4" not in (self.expert_format, self.dense_format):
            raise ValueError("nf4_block_size and nf4_double_quant need expert_format='nf4' or dense_format='nf4'")
        NF4(**self.nf4_options)
        if type(self.expert_parallel_size) is not int or self.expert_parallel_size < 1:
            raise ValueError(f"expert_parallel_size must be a positive integer, not {self.expert_parallel_size!r}")
        if self.engine not in ("auto", "zero3", "fsdp2"):
            raise ValueError(f"engine must be 'auto', 'zero3' or 'fsdp2', not {self.engine!r}")
        if self.base_id is not None and not self.base_id.strip():
            raise ValueError("base_id must not be empty")

    @property
    def nf4_options(self) -> dict[str, Any]:
        given = {"block_size": self.nf4_block_size, "double_quant": self.nf4_double_quant}
        return {name: value for name, value in given.items() if value is not None}

    def format_for(self, choice: str, stored: Format) -> Format:
        """The format to hold a matrix in, given the checkpoint's."""
        if choice == "auto":
            return stored
        if choice == "float":
            return stored if isinstance(stored, Float) else Float()
        if isinstance(stored, Float):
            return NF4(**self.nf4_options)
        if isinstance(stored, NF4) and self.nf4_options.items() <= stored.to_dict().items():
            return stored
        raise ValueError(f"it is stored as {stored}, and quantizing twice loses accuracy: leave the format at 'auto'")


OPTION_NAMES = [option.name for option in fields(Options)]


@dataclass
class LoadRequest(QuantizationConfigMixin):
    """Passed to Transformers as `quantization_config=`, which makes it hand the load to a `LoadPlan`."""

    quant_method: str = packed.METHOD
    source: str = ""
    stored: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's own `quantization_config`."""
    gguf_paths: Sequence[str] = ()
    reads_weights: bool = True


class ShardConfig(Mixin, _Config):
    """The side of `MoeShardConfig` that models use. It stands in front of the family's own config class."""

    base_revision: str | None = None
    base_subfolder: str | None = None
    offload_experts = False
    text_part_only = False
    """The checkpoint is a multimodal one, and its other towers are left out."""
    checkpoint_fields: dict[str, Any]
    """The model's fields as its checkpoint states them."""

    @classmethod
    def derived_attributes(cls, stock: Any) -> dict[str, Any]:
        ignored = [*getattr(stock, "keys_to_ignore_at_inference", ["cache"]), "loss_sum", "num_tokens"]
        return {"keys_to_ignore_at_inference": ignored, "__init__": stock.__init__}

    @property
    def shard_options(self) -> Options:
        return Options(**{name: getattr(self, name) for name in OPTION_NAMES if hasattr(self, name)})

    @property
    def stored_quantization(self) -> dict[str, Any]:
        """The checkpoint's `quantization_config`, which a multimodal one may keep in its text config."""
        found = vars(self).get("quantization_config") or vars(self.get_text_config()).get("quantization_config") or {}
        return found if isinstance(found, dict) else found.to_dict()

    def text_part(self) -> Any:
        """A multimodal config's text config, with this one's options. It is changed in place."""
        text = adopt(self.get_text_config(), self.mixin_class)
        shared = {name: value for name, value in vars(self).items() if name in (*OPTION_NAMES, *_ORIGIN, "pooling")}
        if stored := self.stored_quantization:
            shared["quantization_config"] = stored
        text.name_or_path, text.dtype = self.name_or_path, text.dtype or self.dtype
        text.__setstate__(shared | {"text_part_only": True})
        return text

    def changes(self) -> dict[str, Any]:
        """The fields that now differ from the checkpoint's, with their values, as JSON holds them."""
        fields = model_fields(self)
        return {key: value for key, value in fields.items() if self.checkpoint_fields.get(key) != value}

    def apply_changes(self, changes: dict[str, Any]) -> None:
        """The inverse of `changes`. They may come from a download, so they cannot choose what code or files load."""
        text = self.get_text_config()
        for key, value in changes.items():
            if isinstance(tower := getattr(self, key, None), PreTrainedConfig):
                ShardConfig.apply_changes(tower, value)
            elif _describes_model(key) and not callable(tower):
                for config in [config for config in (self, text) if hasattr(config, key)] or [text]:
                    setattr(config, key, value)

    @property
    def transformers_weights(self) -> str | None:
        """`from_pretrained` reads this before any weight, so here a stock class can be kept from ignoring options."""
        options = self.shard_options
        asks = "nf4" in (options.expert_format, options.dense_format) or options.expert_parallel_size > 1
        if (asks or options.offload_experts) and not isinstance(vars(self).get("quantization_config"), LoadRequest):
            raise ValueError("A family's own class would ignore MoeShardConfig: load with an Auto class")
        return vars(self).get("transformers_weights")

    @transformers_weights.setter
    def transformers_weights(self, name: str | None) -> None:
        self.__dict__["transformers_weights"] = name

    @transformers_weights.deleter
    def transformers_weights(self) -> None:
        del self.__dict__["transformers_weights"]

    def to_dict(self) -> dict[str, Any]:
        """Options say how to load, not what was saved, so a saved config is a stock one."""
        return {key: value for key, value in super().to_dict().items() if key not in (*OPTION_NAMES, *_ORIGIN)}

    def to_json_file(self, json_file_path: str | os.PathLike, use_diff: bool = True) -> None:
        saved = json.loads(self.to_json_string(use_diff))
        if self.stored_quantization.get("quant_method") == packed.METHOD:
            saved["experts_implementation"] = packed.NEEDS_THIS_PACKAGE
        if any(name.endswith("ForSequenceClassification") for name in self.architectures or ()):
            # An Auto class looks up the first, and a family's own class the second.
            saved = pooling_mark.marked(saved, ("model_type", "experts_implementation"), saved)
        Path(json_file_path).write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def model_fields(config: Any) -> dict[str, Any]:
    """What a config says that its model computes. A multimodal config's text fields stand beside its own."""
    text = config.get_text_config()
    fields = {key: value for key, value in (config.to_dict() | text.to_dict()).items() if _describes_model(key)}
    for key in config.sub_configs.keys() & fields.keys():
        tower = getattr(config, key)
        fields[key] = None if tower is None or tower is text else model_fields(tower)
    return json.loads(json.dumps(fields, default=str))


def _describes_model(key: str) -> bool:
    return not key.startswith("_") and key not in (*_NOT_THE_MODEL, *OPTION_NAMES, *_ORIGIN)


def locate_gguf(source: str | os.PathLike, gguf_file: str, kwargs: dict[str, Any]) -> list[str]:
    return gguf.locate(source, gguf_file, **{name: kwargs[name] for name in HUB_ARGUMENTS & kwargs.keys()})
