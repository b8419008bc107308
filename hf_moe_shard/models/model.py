"""What every model of ours adds to its family's class: loading, packing and saving."""

import copy
import os
import re
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_device

from ..experts.derived import Mixin
from ..files import staged
from . import attention
from .checkpoints import Entry, check_method, open_checkpoint, packed
from .config import MoeShardConfig, default_base_id
from .layers import adopt_layers
from .loading import check_entries, choose_formats, fill, read_matrix, report_packing, stored_matrices
from .quantizer import Quantizer, StoredAs

_REFUSED = (
    "quantization_config",
    "state_dict",
    "distributed_config",
    "tp_plan",
    "ignore_mismatched_sizes",
    "key_mapping",
)


class MoeShardModel(Mixin, PreTrainedModel):
    trains_new_head = True

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.adopt_layers()
        if not any(parameter.is_meta for parameter in self.parameters()):
            self._pack_fresh_weights()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, config: Any = None, **kwargs: Any) -> Any:
        for name in _REFUSED:
            if kwargs.get(name):
                raise ValueError(f"load: {name}= cannot be combined with MoeShardConfig, which decides that itself")
        config = copy.deepcopy(config) if config else MoeShardConfig.from_pretrained(pretrained_model_name_or_path)
        stored = getattr(config, "quantization_config", None) or {}
        stored = stored if isinstance(stored, dict) else stored.to_dict()
        check_method(stored)
        if not stored and not os.path.isdir(pretrained_model_name_or_path):
            # Refuse a width that cannot be packed before downloading anything.
            with torch.device("meta"):
                choose_formats(cls(copy.deepcopy(config)), config.shard_options, {})
        config.quantization_config = {"quant_method": packed.METHOD, "stored": stored}
        if config.base_revision and kwargs.get("revision") is None:
            kwargs["revision"] = config.base_revision
        kwargs["use_safetensors"] = True
        return super().from_pretrained(pretrained_model_name_or_path, *args, config=config, **kwargs)

    def adopt_layers(self) -> None:
        adopt_layers(self)
        self.loaded_vocab_size = self.config.get_text_config().vocab_size
        if self.config._attn_implementation == "sdpa" and self._can_set_attn_implementation():
            self.config._attn_implementation = attention.NAME

    @property
    def base_id(self) -> str:
        """What an adapter records as its base. Weights that came from no file go by their family."""
        return self.config.base_id or default_base_id(str(self.name_or_path)) or self.config.model_type

    def plan_loading(self, paths: list[str], stored: dict[str, Any]) -> None:
        entries = open_checkpoint(self, paths, stored)
        formats = choose_formats(self, self.config.shard_options, entries)
        self._plan = entries, check_entries(self, entries, self.trains_new_head)
        for name, module, attribute in stored_matrices(self):
            if name in formats:
                module.reserve(attribute, formats[name])
        self.config.base_id = self.config.base_id or stored.get("base_id")
        commit = re.search(r"snapshots[/\\]([0-9a-f]{40})[/\\]", paths[0])
        self.config.base_revision = stored.get("base_revision", commit and commit[1])

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        if "_plan" not in vars(model):
            return PreTrainedModel._load_pretrained_model(model, state_dict, files, load_config, expected_keys)
        (entries, report), device_map = model._plan, load_config.device_map or {"": "cpu"}
        Quantizer.validate_environment(load_config.hf_quantizer, device_map=device_map)

        def placement(name: str, dtype: torch.dtype) -> tuple[Any, torch.dtype]:
            kept = (kept for pattern, kept in load_config.dtype_plan.items() if re.search(pattern, name))
            return get_device(device_map, name, valid_torch_device=True), next(
                kept, dtype
            ) if dtype.is_floating_point else dtype

        fill(model, entries, placement)
        return report, None

    def finish_loading(self) -> None:
        vars(self).pop("_plan", None)
        described = packed.describe(self, self.base_id, self.config.base_revision)
        if described is None:
            conversions = getattr(self, "_weight_conversions", None)
            self.hf_quantizer.remove_quantization_config(self)
            vars(self.config).pop("_is_quantized", None)
            self._weight_conversions = conversions
        else:
            self.config.quantization_config, self.hf_quantizer.quantization_config = described, StoredAs(described)
            self.is_quantized, self.quantization_method = True, packed.METHOD
            self._weight_conversions = []
        report_packing(self)

    def _pack_fresh_weights(self) -> None:
        formats = choose_formats(self, self.config.shard_options, {})
        for name, module, attribute in stored_matrices(self):
            if name in formats:
                values = getattr(module, attribute).detach()
                module.reserve(attribute, formats[name])
                entry = Entry(tuple(values.shape), values.__getitem__)
                module.store(attribute, formats[name], read_matrix(entry, module, attribute, values.device))
        if formats:
            self.hf_quantizer = Quantizer(StoredAs())
            self.finish_loading()

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("repo_id", os.path.basename(os.path.abspath(save_directory)))
        variant = kwargs.get("variant") or getattr(self, "_hf_peft_config_loaded", False)
        stale = ("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json")
        with staged(save_directory, () if variant else stale) as stage:
            super().save_pretrained(str(stage), *args, **kwargs)
