"""One load, from the empty model to the filled one. Transformers drives it, through its interface for quantizers."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from ..parallel.offload import offload
from ..upstream.transformers import SAVED_CONVERSIONS
from .base_id import sample_of
from .checkpoints import Entry, gguf, open_checkpoint, packed
from .checks import check_entries, choose_formats
from .config import LoadRequest
from .loading import fill, report_packing
from .offload_folder import OffloadFolder
from .placement import sharding_for, shards_at_load, whole_layers
from .structure import experts_of, stored_matrices


@register_quantization_config(packed.METHOD)
class _OpenedWithoutConfig(LoadRequest):
    @classmethod
    def from_dict(cls, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(f"load: this model is {packed.NEEDS_THIS_PACKAGE}")


@register_quantizer(packed.METHOD)
class LoadPlan(HfQuantizer):
    """Holds the checkpoint's open files, under the model's names, until the weights are read.

    A packed model keeps its plan as `hf_quantizer`, by which trainers know that it needs an adapter.
    """

    is_trainable = is_compileable = True
    quantization_config: LoadRequest
    entries: dict[str, Entry]

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, checkpoint_files: list[str] | None, **unused: Any) -> None:
        """Check the empty model against the files, and give it its packed sizes, before devices are assigned."""
        request, config = self.quantization_config, model.config
        paths, stored = list(request.gguf_paths or checkpoint_files or ()), request.stored
        self.folder = OffloadFolder(config, paths, stored) if config.offload_experts else None
        offloaded = experts_of(model) if self.folder else {}
        self.hosted = {f"{prefix}.{name}" for prefix, experts in offloaded.items() for name in experts.layouts}
        self.entries = open_checkpoint(model, paths, {"quant_method": gguf.METHOD} if request.gguf_paths else stored)
        formats = choose_formats(model, config.shard_options, self.entries)
        self.report = check_entries(model, self.entries, model.trains_new_head)
        model.loaded_embeddings.find(model, self.entries)
        for name, module, attribute in stored_matrices(model):
            if name in formats:
                module.reserve(attribute, formats[name])
        kept_whole = whole_layers(model, config.shard_options)
        if shards_at_load(config.shard_options):
            model.sharding = sharding_for(model)
            model.sharding.split_experts(experts_of(model), kept_whole)
        commit = re.search(r"snapshots[/\\]([0-9a-f]{40})[/\\]", paths[0])
        config.base_revision = stored.get("base_revision", commit and commit[1])
        if "base_id" in stored:
            config.base_id, config.base_subfolder = config.base_id or stored["base_id"], stored.get("base_subfolder")
        model.name_or_path = request.source
        model.base_sample = sample_of(model, self.entries, quantized=bool(stored or request.gguf_paths))

    def load(self, model: Any, device_map: dict[str, Any] | None, dtypes: dict[str, Any]) -> None:
        """`dtypes` are those of the modules that the family keeps wider, by a pattern of their names."""
        if "disk" in (device_map or {}).values():
            raise ValueError("load: hf_moe_shard cannot offload weights to disk; pack them, or use more devices")
        self.device_map = device_map or {"": model.sharding.ranks.device if model.sharding else "cpu"}
        self.dtypes, devices = dtypes, set(map(torch.device, self.device_map.values() if self.hosted else ()))
        if len(devices) > 1:
            raise ValueError("load: offload_experts computes on one device: name it in device_map")
        if self.quantization_config.reads_weights:
            on_disk = self.hosted and (model.config.offload_folder or devices.pop().type == "cpu")
            fill(model, self.entries, self._place, folder=self.folder if on_disk else None)
            offload(experts_of(model).values() if self.hosted else ())
            del self.entries
        else:
            model.load_plan = self

    def read(self, model: Any, names: Iterable[str]) -> None:
        """Fill these tensors of a model from `without_weights`. They are copied, so that freeing them frees memory."""
        sources = {name: name if name in self.entries else model.all_tied_weights_keys[name] for name in names}
        fill(model, {name: self.entries[source] for name, source in sources.items()}, self._place, briefly=True)

    def _place(self, name: str, dtype: Any) -> tuple[Any, Any]:
        wider = (wide for pattern, wide in self.dtypes.items() if dtype.is_floating_point and re.search(pattern, name))
        device = "cpu" if name in self.hosted else get_device(self.device_map, name, valid_torch_device=True)
        return device, next(wider, dtype)

    def postprocess_model(self, model: Any, **unused: Any) -> None:
        """Leave a packed model describing its formats, and a float one like any stock model."""
        model.name_or_path = model.config.name_or_path = self.quantization_config.source
        if described := packed.describe(model, model.base_id, model.config.base_revision, model.base_subfolder):
            super().postprocess_model(model)
            model.hf_quantizer, model.is_quantized, model.quantization_method = self, True, packed.METHOD
            model.config.quantization_config = described
            SAVED_CONVERSIONS.set(model, [])
        else:
            vars(model).pop("hf_quantizer", None)
            vars(model.config).pop("quantization_config", None)
        if model.sharding:
            model.sharding.rest(model.to(model.sharding.ranks.device))
        if self.quantization_config.reads_weights:
            report_packing(model)
