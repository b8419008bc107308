"""From a model's adapter to a folder."""

import copy
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import Tensor

from ..files import staged
from ..models.structure import stock_name
from ..parallel import Collection, Whole, is_first_rank, together
from ..parallel.tensors import under_adapters
from . import contract
from .card import CARD_FILE, is_ours, write_card
from .folder import SavedAdapter
from .per_expert import separated
from .tuner import expert_factors


def file_keys(model: PeftModel, adapter: str, embeddings: bool) -> dict[str, str]:
    """For each key of an adapter's file, the name of its tensor in the model."""
    names = {name: name for name in model.state_dict()}
    own = [name for name in names if f".{adapter}." in f"{name}."]
    if not embeddings and all(
        name.endswith((f".lora_A.{adapter}.weight", f".lora_B.{adapter}.weight")) for name in own
    ):
        # PEFT's search takes as long as writing the file, and is needed only for what is not a plain factor.
        return {name.removesuffix(f"{adapter}.weight") + "weight": name for name in own}
    keys = get_peft_model_state_dict(model, names, adapter, save_embedding_layers=embeddings)
    for prefix, layer in _ends(model) if embeddings else ():
        # PEFT leaves out the end that has no LoRA, and names an end by the wrappers of other adapters too.
        if type(layer).__module__.startswith("peft.") and not isinstance(layer, LoraLayer):
            continue
        keys = {key: name for key, name in keys.items() if name in own or not name.startswith(prefix)}
        inner = "base_layer." if isinstance(layer, LoraLayer) else ""
        shown = inner if inner and adapter in layer.r else ""
        for leaf, _ in under_adapters(layer).named_parameters():
            keys[prefix + shown + leaf] = prefix + inner + leaf
    return keys


def _ends(model: PeftModel) -> list[tuple[str, Any]]:
    base = model.get_base_model()
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    return [(f"{name}.", module) for name, module in model.named_modules() if module in ends]


def _embeddings_changed(model: PeftModel, adapter: str, whole: Whole) -> bool:
    base = model.get_base_model()
    # People also set spare rows by hand, and then adapt that layer. No other is worth reading again.
    adapted = (prefix for prefix, layer in _ends(model) if isinstance(layer, LoraLayer) and adapter in layer.r)
    names = (f"{prefix}base_layer.weight" for prefix in adapted)
    return base.loaded_embeddings.known_changed(base.config) or any(
        base.loaded_embeddings.differ(stock_name(name), whole.read(name)) for name in names
    )


def collect(
    model: PeftModel,
    adapter: str,
    collection: Collection,
    embeddings: bool | str = "auto",
    state: dict[str, Tensor] | None = None,
) -> SavedAdapter:
    contract.check_frozen(model)
    base = model.get_base_model()
    whole, factors, tensors = Whole(model), expert_factors(model), {}
    if embeddings == "auto":
        embeddings = _embeddings_changed(model, adapter, whole)
    for key, name in file_keys(model, adapter, bool(embeddings)).items():
        if state is not None and name not in state and key in state:
            # As `get_peft_model_state_dict` gives it.
            tensors[key] = collection.keep(state[key].detach())
            continue
        if state is not None and name not in state and f".{adapter}." in f"{name}.":
            raise ValueError(f"state_dict has no {name}")
        value = state[name].detach() if state and name in state else whole.read(name)
        # Other tensors may be tied to one another, which safetensors refuses.
        tensors[key] = (
            collection.keep(factors[name].to_stock(value), copy=False) if name in factors else collection.keep(value)
        )
    config = copy.copy(model.peft_config[adapter])
    if config.task_type is None:
        config.auto_mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    saved = SavedAdapter(config, tensors, contract.describe(model, adapter))
    return separated(saved, model, adapter) if collection.keeps else saved


def save_adapters(
    model: PeftModel,
    save_directory: str | os.PathLike,
    safe_serialization: bool = True,
    selected_adapters: list[str] | None = None,
    save_embedding_layers: bool | str = "auto",
    is_main_process: bool = True,
    path_initial_model_for_weight_conversion: str | None = None,
    state_dict: dict[str, Tensor] | None = None,
    published_as: str | None = None,
    wait_for_disk: bool = False,
    **unused: Any,
) -> None:
    """`PeftModel.save_pretrained`, for our models. `published_as` is the Hub id that the files are meant for."""
    if not safe_serialization or path_initial_model_for_weight_conversion:
        raise ValueError("Adapters are saved as plain LoRA in safetensors only")
    if unused.get("push_to_hub"):
        raise ValueError("To upload an adapter, call push_to_hub")
    names = list(model.peft_config) if selected_adapters is None else selected_adapters
    if unknown := set(names) - set(model.peft_config):
        raise ValueError(f"There is no adapter named {sorted(unknown)}; the model has {list(model.peft_config)}")
    base = model.get_base_model()
    sharded = base.sharding is not None
    if sharded and state_dict is not None:
        raise ValueError("A sharded model saves its own weights: leave out state_dict")
    writes = is_first_rank() if sharded else is_main_process
    with together("save_pretrained") if sharded else nullcontext():
        with Collection(save_directory, everywhere=not sharded) as collection:
            adapters = {name: collect(model, name, collection, save_embedding_layers, state_dict) for name in names}
        if writes:
            with staged(save_directory, wait_for_disk=wait_for_disk) as stage:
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
