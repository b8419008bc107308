"""Adding an adapter into its base. Sums are in fp32 and are rounded once."""

import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError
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
from .config import towers_of

OTHER_FILES = ("*processor_config.json", "LICENSE*", "NOTICE*", "USAGE_POLICY*")
SHARD_BYTES = 2 << 30
STOCK_DIFFERS = {
    "nllb-moe": "Stock Transformers sends NLLB-MoE's tokens to the wrong experts, so it gives other results than "
    "this model was trained to: load it with MoeShardConfig."
}

logger = logging.getLogger(__name__)


def check_mergeable(model: Any) -> None:
    if model.sharding or model.config.offload_experts:
        kind = "A sharded" if model.sharding else "An offloaded"
        raise ValueError(f"{kind} model cannot be merged in place: save the adapter and run hf-moe-shard merge")


class Merger:
    """Takes a tuner's layers off the model, and then adds them into whichever part of it is at hand."""

    def __init__(self, tuner: Any, adapter_names: list[str] | None = None) -> None:
        check_mergeable(tuner.model)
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
        if getattr(self.model, "hf_quantizer", None) or self.model.config.gguf_file:
            # A float base's own names are kept. Any other's become the family's usual ones.
            SAVED_CONVERSIONS.set(self.model, self.model.own_conversions() or None)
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
                        summed = self._summed(module.stored(name), factors[name], format.transposed)
                        module.store(name, format, summed if module.rank == 3 else summed[0])
            elif factors or others:
                module.weight = nn.Parameter(self._summed(float_weight(module.weight), factors["weight"])[0])
            for layer, names in others:
                layer.merge(safe_merge=True, adapter_names=names)
            untied = module is self.model.get_output_embeddings() and not self.tied
            if untied and (scale := self.model.untied_head_scale()) != 1:
                module.weight = nn.Parameter(module.weight * scale)

    def _summed(self, weight: Weight, adapters: Sequence[Lora], transposed: bool = False) -> Tensor:
        experts, outputs, inputs = weight.shape
        is_float = weight.data.is_floating_point()
        dtype = weight.data.dtype if is_float else self.dtype
        shape = (experts, inputs, outputs) if transposed else weight.shape
        # Experts are never tied, so they change in place: a mapped weight's pages are replaced and not added to.
        out = weight.data.detach() if is_float and weight.data.dim() == 3 else weight.data.new_empty(shape, dtype=dtype)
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
            model.config.apply_changes({"tie_word_embeddings": False})
            model.all_tied_weights_keys = {}
        return model


def write_merged(adapted: Any, folder: Path) -> None:
    """Read, merge and write a layer at a time. `adapted` has a base from `without_weights`."""
    merger = Merger(adapted.base_model)
    model, size, files = merger.model, 0, dict[Path, list[str]]()
    _copy_other_files(model, folder)
    for tensors in filter(None, _shards(merger)):
        path = folder / f"model-{len(files) + 1:05}"
        save_file({key: value.contiguous() for key, value in tensors.items()}, path, {"format": "pt"})
        files[path] = list(tensors)
        size += sum(value.nbytes for value in tensors.values())
        tensors.clear()
    index: dict[str, str] = {}
    for path, keys in files.items():
        index |= dict.fromkeys(keys, path.rename(f"{path}-of-{len(files):05}.safetensors").name)
    listing = {"metadata": {"total_size": size}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2, sort_keys=True))
    config = merger.finish().config
    config.architectures, config.dtype = [type(model).__name__], merger.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # Its save_pretrained refuses settings that published models have, such as a temperature without sampling.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _shards(merger: Merger) -> Iterator[dict[str, Tensor]]:
    # A tower is written whole, since one of its checkpoint's tensors may feed several layers.
    model, towers = merger.model, [f"model.{name}" for name in sorted(towers_of(merger.model))]
    units = [*towers, *(name for name in units_of(model) if ".".join(name.split(".")[:2]) not in towers)]
    shared, prefixes = set(model.all_tied_weights_keys if merger.tied else ()), tuple(f"{name}." for name in units)
    for name in units:
        unit = model.get_submodule(name)
        if (wanted := unit.state_dict(prefix=f"{name}.")).keys() - shared:
            model.load_plan.read(model, [key for key, value in wanted.items() if value.is_meta])
            merger.merge(unit)
            yield revert_weight_conversion(model, unit.state_dict(prefix=f"{name}."))
            unit.to_empty(device="meta")
    # Servers use parts that Transformers leaves out, such as the layers for multi-token prediction.
    entries, own = model.load_plan.entries, model.state_dict()
    tensors, held = {}, 0
    for name, entry in entries.items():
        if not name.startswith(prefixes) and (name in own or (model.can_generate() and not model.config.gguf_file)):
            tensors[name] = entry.whole().to(merger.dtype) if entry.format else entry.whole()
            if (held := held + tensors[name].nbytes) > SHARD_BYTES:
                yield tensors
                tensors, held = {}, 0
    yield tensors


def _copy_other_files(model: Any, folder: Path) -> None:
    source, inner = model.name_or_path, Path(model.config.base_subfolder or "")
    if not Path(source).is_dir():
        patterns = [(inner / pattern).as_posix() for pattern in OTHER_FILES]
        try:
            source = snapshot_download(source, revision=model.config.base_revision, allow_patterns=patterns)
        except IncompleteSnapshotError as error:
            logger.warning(f"The merged model lacks small files of its base: {error}")
            source = error.snapshot_path
    for path in (path for pattern in OTHER_FILES for path in Path(source, inner).glob(pattern) if path.is_file()):
        shutil.copyfile(path, folder / path.name)
