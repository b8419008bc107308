"""Adding an adapter into its base. Sums are in fp32 and are rounded once."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import tqdm

from ..experts import Lora, Stored
from ..formats import Float, Weight, float_weight
from ..kernels import backend_for
from ..models.placement import units_of
from ..models.structure import stored_matrices
from ..upstream.transformers import IS_QUANTIZED, SAVED_CONVERSIONS
from . import layers

SHARDED_MERGE = "A sharded model cannot be merged in place: save the adapter and run hf-moe-shard merge"
STOCK_DIFFERS = {
    "nllb-moe": "Stock Transformers sends NLLB-MoE's tokens to the wrong experts, so it gives other results than "
    "this model was trained to: load it with MoeShardConfig."
}

logger = logging.getLogger(__name__)


class Merger:
    """Takes a tuner's layers off the model, and then adds them into whichever part of it is at hand."""

    def __init__(self, tuner: Any, adapter_names: list[str] | None = None) -> None:
        if tuner.model.sharding:
            raise ValueError(SHARDED_MERGE)
        self.names = tuner.active_adapters if adapter_names is None else adapter_names
        if unknown := set(self.names) - set(tuner.peft_config):
            raise ValueError(f"There is no adapter named {sorted(unknown)}")
        self.layers: dict[nn.Module, list[Any]] = defaultdict(list)
        for layer in tuner.modules():
            if isinstance(layer, LoraLayer | TrainableTokensLayer):
                self.layers[layer.get_base_layer()].append(layer)
        for wrapper in [module for module in tuner.modules() if isinstance(module, ModulesToSaveWrapper)]:
            # Unloading leaves the original module, so put the trained copy in its place.
            wrapper.original_module = wrapper.unload_and_optionally_merge_module(True, False, self.names)
        self.model, self.dtype = tuner.unload(), tuner.model.dtype
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        self.tied = head is not None and head.weight is embedding.weight and not self.layers.keys() & {embedding, head}
        if packed := {m.layouts[name][0].name for _, m, name in stored_matrices(self.model) if m.is_packed(name)}:
            logger.warning(
                f"The base is packed as {', '.join(sorted(packed))}. The merged weights are its decoded values plus "
                f"the adapter, stored as {self.dtype}: full size, with the precision of the packed base."
            )
        if caveat := STOCK_DIFFERS.get(self.model.config.model_type):
            logger.warning(caveat)

    @torch.no_grad()
    def merge(self, part: nn.Module, progressbar: bool = False) -> None:
        for module in tqdm([*part.modules()], desc="Merging", disable=not progressbar):
            factors: dict[str, list[Lora]] = defaultdict(list)
            others = []
            for layer in self.layers.get(module, ()):
                names = [name for name in self.names if name not in layer.merged_adapters]
                if layers.is_plain(layer):
                    pairs = [layers.factors(layer, name) for name in names if name in layer.lora_A]
                    factors[getattr(layer, "parameter_name", "weight")] += pairs
                else:
                    others.append((layer, names))
            if isinstance(module, Stored):
                for name in module.layouts:
                    if module.is_packed(name) or factors[name] or others:
                        format = Float(getattr(module, "is_transposed", False))
                        summed = self._summed(module.stored(name), factors[name], format.transposed, module.rank == 3)
                        module.store(name, format, summed if module.rank == 3 else summed[0])
            elif factors or others:
                module.weight = nn.Parameter(self._summed(float_weight(module.weight), factors["weight"])[0])
            for layer, names in others:
                layer.merge(safe_merge=True, adapter_names=names)
            untied = module is self.model.get_output_embeddings() and not self.tied
            if untied and (scale := self.model.untied_head_scale()) != 1:
                module.weight = nn.Parameter(module.weight * scale)

    def _summed(
        self, weight: Weight, adapters: Sequence[Lora], transposed: bool = False, untied: bool = False
    ) -> Tensor:
        experts, outputs, inputs = weight.shape
        is_float = weight.data.is_floating_point()
        dtype = weight.data.dtype if is_float else self.dtype
        shape = (experts, inputs, outputs) if transposed else weight.shape
        # In place where that is safe, so that a mapped weight's pages are replaced and not added to.
        out = weight.data.detach() if is_float and untied else weight.data.new_empty(shape, dtype=dtype)
        total = out.new_empty(outputs, inputs, dtype=torch.float32)
        for expert in range(experts):
            total.copy_(backend_for(out.device).decode(weight.expert(expert), dtype if is_float else torch.float32)[0])
            for a, b, scale, _ in adapters:
                a, b = (float_weight(factor).expert(expert).decode()[0].to(out.device) for factor in (a, b))
                total.addmm_(b, a, alpha=scale)
            if not torch.stack(total.aminmax()).to(dtype).isfinite().all():
                raise ValueError(f"A merged weight is not finite in {dtype}")
            out[expert] = total.T if transposed else total
        return out

    def finish(self) -> Any:
        """Leave the model describing itself as a float one, and as another base than before."""
        model = self.model
        model.config.base_id, model.config.base_revision = f"{model.base_id}-merged", None
        model.config.base_subfolder, model.base_sample = None, {}
        model.name_or_path = model.config.name_or_path = ""
        if getattr(model, "hf_quantizer", None):
            model.hf_quantizer.remove_quantization_config(model)
            vars(model.config).pop(IS_QUANTIZED.name, None)
            SAVED_CONVERSIONS.set(model, model.own_conversions() or None)
        if self.tied:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight
        elif model.get_output_embeddings() is not None:
            seen = set()
            for module in model.modules():
                # Saving would keep only one of the embeddings that still share a weight.
                if isinstance(module, nn.Embedding) and not module.weight.is_meta:
                    if module.weight.data_ptr() in seen:
                        module.weight = nn.Parameter(module.weight.detach().clone())
                    seen.add(module.weight.data_ptr())
            model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
        return model


def write_merged(adapted: Any, folder: Path) -> None:
    """Read, merge and write a layer at a time. `adapted` has a base from `without_weights`."""
    merger = Merger(adapted.base_model)
    model, size = merger.model, 0
    index: dict[str, str] = {}
    shared = set(model.all_tied_weights_keys if merger.tied else ())
    SAVED_CONVERSIONS.set(model, model.own_conversions() or None)
    for number, name in enumerate(units := units_of(model), 1):
        unit = model.get_submodule(name)
        wanted = unit.state_dict(prefix=f"{name}.")
        if wanted.keys() <= shared:
            continue
        model.load_plan.read(model, [key for key, value in wanted.items() if value.is_meta])
        merger.merge(unit)
        tensors = revert_weight_conversion(model, unit.state_dict(prefix=f"{name}."))
        file = f"model-{number:05}-of-{len(units):05}.safetensors"
        save_file({key: value.contiguous() for key, value in tensors.items()}, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
        size += sum(value.nbytes for value in tensors.values())
        unit.to_empty(device="meta")
    if loose := [name for name in model.state_dict() if not name.startswith(tuple(f"{unit}." for unit in units))]:
        raise NotImplementedError(f"{loose[0]} belongs to no layer, so this model cannot be merged a layer at a time")
    listing = {"metadata": {"total_size": size}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2, sort_keys=True))
    config = merger.finish().config
    config.architectures, config.dtype = [type(model).__name__], merger.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # Its save_pretrained refuses settings that published models have, such as a temperature without sampling.
        model.generation_config.to_json_file(folder / "generation_config.json")
