"""From a model's adapter to a folder."""

import copy
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from torch import Tensor

from ..files import staged
from ..parallel import Collection, Whole, is_first_rank, together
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
    return get_peft_model_state_dict(model, names, adapter, save_embedding_layers=embeddings)


def collect(
    model: PeftModel,
    adapter: str,
    collection: Collection,
    embeddings: bool | str = "auto",
    state: dict[str, Tensor] | None = None,
) -> SavedAdapter:
    contract.check_frozen(model)
    base = model.get_base_model()
    if embeddings == "auto":
        # New rows exist nowhere else. People also set spare rows by hand, and then adapt the embedding.
        embeddings = base.embeddings_changed or adapter in getattr(base.get_input_embeddings(), "lora_embedding_A", ())
    whole, factors, tensors = Whole(model), expert_factors(model), {}
    for key, name in file_keys(model, adapter, bool(embeddings)).items():
        value = whole.read(name) if state is None else state[name].detach()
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
                    terms: Any = adapters.get("default", adapter).contract
                    write_card(stage, base, terms, published_as or Path(save_directory).resolve().name)
