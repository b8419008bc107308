"""What every model of ours adds to its family's class: loading, packing and saving."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_device
from transformers.utils import ADAPTER_CONFIG_NAME

from ..experts.derived import Mixin
from ..files import staged
from ..parallel import Collection, Sharding, Whole, is_first_rank, together
from ..parallel.ranks import join
from . import attention
from .base_id import default_base_id
from .checkpoints import Entry, check_method, gguf, open_checkpoint, packed
from .checkpoints.names import rename
from .checks import check_entries, choose_formats
from .config import MoeShardConfig, locate_gguf
from .documents import isolate_documents
from .embeddings import LoadedEmbeddings
from .layers import adopt_layers
from .loading import fill, read_matrix, report_packing
from .placement import check_training, sharding_for, shards_at_load, whole_layers
from .quantizer import Quantizer, StoredAs
from .structure import experts_of, stored_matrices

_REFUSED = (
    "quantization_config",
    "state_dict",
    "distributed_config",
    "tp_plan",
    "ignore_mismatched_sizes",
    "key_mapping",
)


WEIGHT_FILES = ("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json")


def check_no_adapter_in(folder: str | os.PathLike) -> None:
    if os.path.exists(os.path.join(folder, ADAPTER_CONFIG_NAME)):
        raise FileExistsError(
            f"{folder} holds an adapter, which Transformers would add to a model saved there: choose another folder"
        )


class MoeShardModel(Mixin, PreTrainedModel):
    trains_new_head = True
    head_options: tuple[str, ...] = ()
    """Config fields that `from_pretrained` takes too."""
    sharding: Sharding | None = None

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.reshape()
        self.adopt_layers()
        if not any(parameter.is_meta for parameter in self.parameters()):
            if self.config.shard_options.expert_parallel_size > 1:
                raise ValueError("load: expert_parallel_size needs from_pretrained, so that all ranks hold one model")
            self._pack_fresh_weights()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, config: Any = None, **kwargs: Any) -> Any:
        for name in _REFUSED:
            if kwargs.get(name):
                raise ValueError(f"load: {name}= cannot be combined with MoeShardConfig, which decides that itself")
        config = copy.deepcopy(config) if config else MoeShardConfig.from_pretrained(pretrained_model_name_or_path)
        for name in [name for name in cls.head_options if name in kwargs]:
            setattr(config, name, kwargs.pop(name))
        stored = (
            getattr(config, "quantization_config", None)
            or getattr(config.get_text_config(), "quantization_config", None)
            or {}
        )
        stored = stored if isinstance(stored, dict) else stored.to_dict()
        check_method(stored)
        vars(config.get_text_config()).pop("quantization_config", None)
        if shards_at_load(config.shard_options):
            join(config.expert_parallel_size)
            given = kwargs.pop("device_map", None)
            if given == "auto" or (isinstance(given, dict) and len(set(given.values())) > 1):
                raise ValueError("load: each rank of a sharded model uses its own device; leave out device_map")
        if config.base_revision and kwargs.get("revision") is None:
            kwargs["revision"] = config.base_revision
        if (subfolder := kwargs.get("subfolder") or config.base_subfolder) not in (None, "."):
            kwargs["subfolder"] = config.base_subfolder = subfolder
        source, gguf_file = pretrained_model_name_or_path, kwargs.pop("gguf_file", None) or config.gguf_file
        if config.gguf_file not in (None, gguf_file):
            raise ValueError(f"load: the config was read from {config.gguf_file}, not from {gguf_file}")
        if gguf_file:
            config.gguf_file, paths = gguf_file, locate_gguf(source, gguf_file, kwargs)
            stored = {"quant_method": gguf.METHOD, "paths": paths, "source": os.fspath(source)}
            config.dtype = config.dtype or (
                torch.bfloat16 if gguf.exact_in_bfloat16(gguf.read_header(paths)) else torch.float32
            )
            # Transformers is shown no file, or it would decode this one itself.
            source, kwargs = None, kwargs | {"state_dict": {}, "revision": None, "adapter_kwargs": None}
        elif not stored and not os.path.isdir(source):
            # Refuse a width that cannot be packed before downloading anything.
            with torch.device("meta"):
                choose_formats(cls(copy.deepcopy(config)), config.shard_options, {})
        config.quantization_config = {"quant_method": packed.METHOD, "stored": stored}
        config._loads_through_mixin = True
        return super().from_pretrained(source, *args, config=config, **kwargs | {"use_safetensors": True})

    @classmethod
    def without_weights(cls, source: str, config: Any, **kwargs: Any) -> Any:
        """The model, checked against its checkpoint but still empty; `pending_weights` is what `fill` needs."""
        config = copy.deepcopy(config)
        config._defers_weights = True
        return cls.from_pretrained(source, config=config, use_kernels=False, **kwargs)

    def reshape(self) -> None:
        """Change the stock model's modules, before ours stand in front of them."""

    def own_conversions(self) -> list[Any]:
        """Rules for reading and writing checkpoints that follow from `reshape`."""
        return []

    def adopt_layers(self) -> None:
        adopt_layers(self)
        self.base_model.register_forward_pre_hook(_TrainingGuard(self))
        if not self.config.is_encoder_decoder:
            self.base_model.register_forward_pre_hook(isolate_documents, with_kwargs=True)
        text = self.config.get_text_config()
        self.loaded_embeddings = LoadedEmbeddings(text.vocab_size)
        if text._attn_implementation == "sdpa" and self._can_set_attn_implementation():
            text._attn_implementation = attention.NAME

    @property
    def base_id(self) -> str:
        """What an adapter records as its base. Weights that came from no file go by their family."""
        config = self.config
        return config.base_id or default_base_id(str(self.name_or_path), config.gguf_file) or config.model_type

    @property
    def base_subfolder(self) -> str | None:
        """Which of a repo's models this is: "." for the top one, and None if the caller has named the base."""
        if self.config.gguf_file:
            # A GGUF repo's folders hold formats of one model.
            return None
        if self.config.base_subfolder:
            return Path(self.config.base_subfolder).as_posix()
        return None if self.config.base_id else "."

    def load_adapter(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("Load the base model, and then call hf_moe_shard.load_adapter(model, adapter)")

    def plan_loading(self, paths: list[str], stored: dict[str, Any]) -> None:
        if stored.get("quant_method") == gguf.METHOD:
            paths, self.name_or_path = stored["paths"], stored["source"]
            self.config.name_or_path = self.name_or_path
        entries = open_checkpoint(self, paths, stored)
        formats = choose_formats(self, self.config.shard_options, entries)
        self._plan = entries, check_entries(self, entries, self.trains_new_head)
        self.loaded_embeddings.find(self, entries)
        for name, module, attribute in stored_matrices(self):
            if name in formats:
                module.reserve(attribute, formats[name])
        options = self.config.shard_options
        kept_whole = whole_layers(self, options)
        if shards_at_load(options):
            self.sharding = sharding_for(self)
            self.sharding.split_experts(experts_of(self), kept_whole, options.overlap_exchange)
        self.config.base_id = self.config.base_id or stored.get("base_id")
        commit = re.search(r"snapshots[/\\]([0-9a-f]{40})[/\\]", paths[0])
        self.config.base_revision = stored.get("base_revision", commit and commit[1])
        if "base_id" in stored:
            self.config.base_subfolder = stored.get("base_subfolder")

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        if "_plan" not in vars(model):
            return PreTrainedModel._load_pretrained_model(model, state_dict, files, load_config, expected_keys)
        (entries, report), device_map = (
            model._plan,
            load_config.device_map or {"": model.sharding.ranks.device if model.sharding else "cpu"},
        )
        Quantizer.validate_environment(load_config.hf_quantizer, device_map=device_map)

        def placement(name: str, dtype: torch.dtype) -> tuple[Any, torch.dtype]:
            kept = (kept for pattern, kept in load_config.dtype_plan.items() if re.search(pattern, name))
            return get_device(device_map, name, valid_torch_device=True), next(
                kept, dtype
            ) if dtype.is_floating_point else dtype

        if vars(model.config).pop("_defers_weights", False):
            model.pending_weights = entries, placement
        else:
            fill(model, entries, placement)
        return report, None

    def finish_loading(self) -> None:
        self.__dict__.pop("_plan", None)
        described = packed.describe(self, self.base_id, self.config.base_revision, self.base_subfolder)
        if described is None:
            conversions = getattr(self, "_weight_conversions", None)
            self.hf_quantizer.remove_quantization_config(self)
            self.config.__dict__.pop("_is_quantized", None)
            self._weight_conversions = conversions
        else:
            self.config.quantization_config, self.hf_quantizer.quantization_config = described, StoredAs(described)
            self.is_quantized, self.quantization_method = True, packed.METHOD
            self._weight_conversions = []
        if self.sharding:
            self.sharding.rest(self.to(self.sharding.ranks.device))
        if not hasattr(self, "pending_weights"):
            report_packing(self)

    def _pack_fresh_weights(self) -> None:
        formats = choose_formats(self, self.config.shard_options, {})
        for name, module, attribute in stored_matrices(self):
            if name in formats:
                values = getattr(module, attribute).detach()
                module.reserve(attribute, formats[name])
                rows = range(len(getattr(module, attribute)))
                module.store(
                    attribute, formats[name], read_matrix(Entry.of(values), module, attribute, values.device, rows)
                )
        if formats:
            self.hf_quantizer = Quantizer(StoredAs())
            self.finish_loading()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes a checkpoint's names too. `Trainer` resumes through this, and would skip experts stored one by one."""
        if state_dict.keys() - self.state_dict().keys():
            renamed, _ = rename(self, {name: Entry.of(tensor) for name, tensor in state_dict.items()})
            state_dict = {name: entry.whole() for name, entry in renamed.items()}
        return super().load_state_dict(state_dict, *args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        if self.sharding or self.get_input_embeddings().weight.dtype == torch.uint8:
            raise NotImplementedError("Sharded or packed embeddings cannot be resized: resize and save a float model")
        return super().resize_token_embeddings(*args, **kwargs)

    def untied_head_scale(self) -> float:
        """What a tied head's weight must be multiplied by to give the same logits once it is untied."""
        return 1.0

    def save_pretrained(self, save_directory: str | os.PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        """Every rank of a sharded model calls this, and the first writes."""
        if not self.sharding:
            return self._write(save_directory, **kwargs) if is_main_process else None
        with together("save_pretrained"):
            whole, found = Whole(self), {}
            with Collection(save_directory) as collection:
                for name, tensor in whole.tensors.items():
                    if id(tensor) not in found:
                        found[id(tensor)] = collection.keep(whole.read(name))
            if is_first_rank():
                state = {name: found[id(tensor)] for name, tensor in whole.tensors.items()}
                self._write(save_directory, **{"max_shard_size": "5GB"} | kwargs | {"state_dict": state})

    def _write(self, folder: str | os.PathLike, **kwargs: Any) -> None:
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("repo_id", os.path.basename(os.path.abspath(folder)))
        variant = kwargs.get("variant") or getattr(self, "_hf_peft_config_loaded", False)
        if not variant:
            check_no_adapter_in(folder)
        # With a quantizer present, Transformers ignores the state dict that it is given.
        quantizer = self.__dict__.pop("hf_quantizer", None)
        try:
            with staged(folder, () if variant else WEIGHT_FILES) as stage:
                super().save_pretrained(str(stage), **kwargs)
        finally:
            if quantizer:
                self.hf_quantizer = quantizer


class _TrainingGuard:
    """A hook on the backbone, which every trainer calls, even one that runs the head itself."""

    def __init__(self, model: MoeShardModel) -> None:
        self.model = model

    def __call__(self, backbone: Any, inputs: Any) -> None:
        if backbone.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            check_training(self.model)
