"""`MoeShardConfig`: a family's own config, plus how to store and place its weights."""

import copy
import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from ..experts.derived import Mixin, adopt
from ..formats import NF4, Float, Format
from . import pooling_mark
from .checkpoints import gguf
from .registry import register, text_model_config

HUB_ARGUMENTS = {"revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download", "proxies"}
_LEAVES_OUTPUTS_ALONE = re.compile(
    r"^_|^output_|drop|jitter|loss_coef|implementation|dtype|label|problem_type|use_cache|return_dict|name_or_path"
    r"|config|auto_map|transformers_|architectures|model_type"
)
_NOT_SAVED = ("base_revision", "base_subfolder", "text_part_only", "overrides", "_loads_through_mixin")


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
    overlap_exchange: bool = False
    base_id: str | None = None
    gguf_file: str | None = None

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


OPTION_NAMES = [field.name for field in fields(Options)]


class MoeShardConfig(Mixin):
    """Pass one as `config=` to an Auto class. The result is an instance of the family's own config class too."""

    base_revision: str | None = None
    base_subfolder: str | None = None
    overrides: dict[str, Any] | None = None
    """The keywords that made this model differ from its checkpoint's config."""
    text_part_only = False
    """The checkpoint is a multimodal one, and its other towers are left out."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> Any:
        """Takes the keywords of `Options`, and those of `AutoConfig.from_pretrained`."""
        options = Options(**{name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs})
        head = {"pooling": kwargs.pop("pooling")} if "pooling" in kwargs else {}
        wants_unused = kwargs.pop("return_unused_kwargs", False)
        if kwargs.pop("trust_remote_code", False):
            raise ValueError("hf_moe_shard runs Transformers' own model classes only: leave out trust_remote_code")
        stock, unused = _stock_config(pretrained_model_name_or_path, options.gguf_file, **kwargs)
        unknown = sorted(unused.keys() & kwargs.keys() - HUB_ARGUMENTS)
        if unknown and not wants_unused:
            raise TypeError(f"Unknown option {', '.join(unknown)}; MoeShardConfig takes {', '.join(OPTION_NAMES)}")
        config = cls.from_config(stock, **asdict(options))
        saved = stock.to_dict()
        given = (stock.attribute_map.get(key, key) for key in kwargs)
        overrides = {key: saved[key] for key in given if key in saved and changes_outputs(key)}
        config.base_revision, config.base_subfolder = kwargs.get("revision"), kwargs.get("subfolder")
        vars(config).update(head, overrides=overrides)
        return (config, unused) if wants_unused else config

    @classmethod
    def from_config(cls, stock: PreTrainedConfig, **options: Any) -> Any:
        """The same, from a config object, which is left as it is."""
        config = cls.adopt(text_model_config(copy.deepcopy(stock)), Options(**options))
        if config.model_type != stock.model_type:
            config.text_part_only = True
        return config

    @staticmethod
    def adopt(stock: PreTrainedConfig, options: Options) -> Any:
        config = adopt(stock, MoeShardConfig)
        vars(config).update(asdict(options))
        register(config)
        return config

    @classmethod
    def derived_name(cls, stock: type) -> str:
        # Under the stock name, an Auto class that we do not serve would quietly build a stock model.
        return f"MoeShard{stock.__name__}"

    @classmethod
    def derived_attributes(cls, stock: Any) -> dict[str, Any]:
        ignored = [*getattr(stock, "keys_to_ignore_at_inference", ["cache"]), "loss_sum", "num_tokens"]
        return {"keys_to_ignore_at_inference": ignored, "__init__": stock.__init__}

    @property
    def shard_options(self) -> Options:
        return Options(**{name: getattr(self, name) for name in OPTION_NAMES if hasattr(self, name)})

    @property
    def transformers_weights(self) -> str | None:
        """`from_pretrained` reads this before any weight, so here a stock class can be kept from ignoring options."""
        options, ours = self.shard_options, "_loads_through_mixin" in vars(self)
        if not ours and ("nf4" in (options.expert_format, options.dense_format) or options.expert_parallel_size > 1):
            raise ValueError("A family's own class would ignore MoeShardConfig: load with an Auto class")
        return vars(self).get("transformers_weights")

    @transformers_weights.setter
    def transformers_weights(self, name: str | None) -> None:
        vars(self)["transformers_weights"] = name

    @transformers_weights.deleter
    def transformers_weights(self) -> None:
        del vars(self)["transformers_weights"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register(self)

    def to_dict(self) -> dict[str, Any]:
        """Options say how to load, not what was saved, so a saved config is a stock one."""
        saved = super().to_dict()  # type: ignore[misc]
        return {key: value for key, value in saved.items() if key not in (*OPTION_NAMES, *_NOT_SAVED)}

    def to_json_file(self: Any, json_file_path: str | os.PathLike, use_diff: bool = True) -> None:
        saved = json.loads(self.to_json_string(use_diff))
        if any(name.endswith("ForSequenceClassification") for name in self.architectures or ()):
            # An Auto class looks up the first, and a family's own class the second.
            saved = pooling_mark.marked(saved, ("model_type", "experts_implementation"), saved)
        Path(json_file_path).write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def changes_outputs(key: str) -> bool:
    """Whether a config's field is part of what the model computes, and not of how it loads or trains."""
    return not _LEAVES_OUTPUTS_ALONE.search(key)


def _stock_config(source: str | os.PathLike, gguf_file: str | None, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    if gguf_file is not None:
        fields = gguf.read_config(gguf.read_header(locate_gguf(source, gguf_file, kwargs))).to_dict()
    else:
        try:
            return AutoConfig.from_pretrained(source, return_unused_kwargs=True, trust_remote_code=False, **kwargs)
        except ValueError as error:
            if pooling_mark.MARK not in str(error):
                raise
        fields = pooling_mark.unmarked(PreTrainedConfig.get_config_dict(source, **kwargs)[0])
    kind = CONFIG_MAPPING[fields["model_type"]]
    return kind.from_dict(fields, return_unused_kwargs=True, name_or_path=os.fspath(source), **kwargs)


def locate_gguf(source: str | os.PathLike, gguf_file: str, kwargs: dict[str, Any]) -> list[str]:
    return gguf.locate(source, gguf_file, **{name: kwargs[name] for name in HUB_ARGUMENTS if kwargs.get(name)})
