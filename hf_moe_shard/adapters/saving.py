"""From a model's adapter to a folder."""

import copy
import os
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from torch import Tensor

from ..files import staged
from ..models.structure import stock_name
from ..parallel import Collection, Whole, is_first_rank, together
from . import contract
from .card import CARD_FILE, is_ours, write_card
from .config import unsupported_feature
from .folder import SavedAdapter
from .layers import expert_factors, stock_layout
from .multimodal import for_checkpoint
from .per_expert import PREFIX, separated


def unwrapped(name: str) -> str:
    """A base tensor's name in the stock model, whichever of PEFT's layers stand around it."""
    return re.sub(r"\.(token_adapter|original_module)", "", stock_name(name))


def file_keys(model: Any, adapter: str, embeddings: bool = False) -> dict[str, str]:
    """For each key that PEFT would save, the name of its tensor in the model."""
    names = {name: name for name in model.state_dict()}
    own = [name for name in names if f".{adapter}." in f"{name}."]
    if not embeddings and all(name.rpartition(f".{adapter}.weight")[0].endswith(("lora_A", "lora_B")) for name in own):
        # PEFT's search takes as long as writing the file, and is needed only for what is not a plain factor.
        return {name.removesuffix(f"{adapter}.weight") + "weight": name for name in own}
    return get_peft_model_state_dict(model, names, adapter, save_embedding_layers=embeddings)


def beyond_plain_lora(model: Any, adapter: str) -> str | None:
    """A variant that the adapter uses, or a tensor of its that is no factor, if it has either."""
    others = (key for key in file_keys(model, adapter) if ".lora_A." not in key and ".lora_B." not in key)
    return unsupported_feature(model.peft_config[adapter]) or next(others, None)


def embedding_keys(model: PeftModel, adapter: str) -> dict[str, str]:
    """The same for the base's embedding and head, as a model with no other adapter would name them."""
    ends, keys = (model.get_input_embeddings(), model.get_output_embeddings()), {}
    for prefix, layer in ((prefix, layer) for prefix, layer in model.named_modules() if layer in ends):
        parameters = dict(layer.named_parameters(prefix))
        wrapped = any(f".{adapter}." in f"{name}." for name in parameters)
        for name, parameter in parameters.items():
            if unwrapped(name).rpartition(".")[0] == unwrapped(prefix) and parameter.is_floating_point():
                keys[name if wrapped else PREFIX + unwrapped(name)] = name
    return keys


def embeddings_changed(model: PeftModel, adapter: str) -> bool:
    whole, loaded = Whole(model), model.get_base_model().loaded_embeddings
    names = {id(whole.tensors[name]): name for name in embedding_keys(model, adapter).values()}.values()
    stored = [name for name in names if unwrapped(name) in loaded.entries and not whole.tensors[name].is_meta]
    return loaded.resized(model.config) or any(loaded.differ(unwrapped(name), whole.read(name)) for name in stored)


def collect(model: PeftModel, adapter: str, collection: Collection, embeddings: Any, state: Any) -> SavedAdapter:
    """`state` stands in for the model's tensors, under their own names or as `get_peft_model_state_dict` gives them."""
    whole, factors, keys, tensors = Whole(model), expert_factors(model), file_keys(model, adapter), {}
    if state is not None and (absent := [name for key, name in keys.items() if not {key, name} & state.keys()]):
        raise ValueError(f"state_dict has no {absent[0]}")
    if embeddings_changed(model, adapter) if embeddings == "auto" else embeddings:
        keys |= embedding_keys(model, adapter)
    for key, name in keys.items():
        value = state.get(name, state.get(key)) if state else None
        value = whole.read(name) if value is None else value.detach()
        value = stock_layout(value, factors[name].is_a) if name in factors and value.dim() == 3 else value
        # Other tensors may be tied to one another, which safetensors refuses.
        tensors[key] = collection.keep(value, copy=name not in factors)
    config, base = copy.copy(model.peft_config[adapter]), model.get_base_model()
    if config.task_type is None:
        kind = base.stock_class.__name__
        kind = kind.replace("ForCausalLM", "ForConditionalGeneration") if base.config.text_part_only else kind
        config.auto_mapping = {"base_model_class": kind, "parent_library": base.stock_class.__module__}
    saved = for_checkpoint(SavedAdapter(config, tensors, contract.describe(model, adapter)), base)
    return separated(saved, model, adapter) if collection.keeps else saved


def save_adapters(
    model: PeftModel,
    save_directory: str | os.PathLike,
    safe_serialization: bool = True,
    selected_adapters: list[str] | None = None,
    save_embedding_layers: bool | str = "auto",
    is_main_process: bool = True,
    *,
    state_dict: dict[str, Tensor] | None = None,
    published_as: str | None = None,
    **others: Any,
) -> None:
    """`PeftModel.save_pretrained`, for our models. `published_as` is the Hub id that the files are meant for."""
    # An adapter is one file, and a save always waits for the disk.
    refused = {name for name, value in others.items() if value} - {"max_shard_size", "wait_for_disk"}
    if refused or not safe_serialization:
        raise ValueError(f"{min(refused, default='safe_serialization')}= is not supported when saving this adapter")
    contract.check_frozen(model)
    names = list(model.peft_config) if selected_adapters is None else selected_adapters
    if unknown := set(names) - set(model.peft_config):
        raise ValueError(f"There is no adapter named {sorted(unknown)}; the model has {list(model.peft_config)}")
    base, sharded = model.get_base_model(), model.get_base_model().sharding is not None
    if sharded and state_dict is not None:
        raise ValueError("A sharded model saves its own weights: leave out state_dict")
    writes = is_first_rank() if sharded else is_main_process
    with together("save_pretrained") if sharded else nullcontext():
        with Collection(save_directory, everywhere=not sharded) as collection:
            adapters = {name: collect(model, name, collection, save_embedding_layers, state_dict) for name in names}
        if writes:
            with staged(save_directory) as stage:
                for name, adapter in adapters.items():
                    if published_as:
                        # PEFT records the path that the base was loaded from.
                        adapter.config.base_model_name_or_path = base.base_id
                    adapter.write(stage if name == "default" else stage / name)
                if adapters and is_ours(Path(save_directory, CARD_FILE)):
                    shown = "default" if "default" in adapters else name
                    terms: Any = adapters[shown].contract
                    title = published_as or Path(save_directory).resolve().name
                    write_card(stage, base, terms, title, None if shown == "default" else shown)
