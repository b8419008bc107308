"""From a folder to a model's adapter. Everything is checked on an empty twin before the model is touched."""

import copy
import os
from collections.abc import Collection
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.auto import MODEL_TYPE_TO_PEFT_MODEL_MAPPING
from peft.tuners.tuners_utils import cast_adapter_dtype
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from ..experts.derived import derive
from ..garbage import collection_paused
from ..models import MoeShardModel
from ..models.base_id import stated_base_id
from ..models.config import HUB_ARGUMENTS
from ..models.embeddings import same_values
from ..parallel import Whole, local_shape
from . import contract
from .contract import FIELDS_TO_ALLOW, FIELDS_TO_USE, AdapterError
from .folder import SavedAdapter
from .layers import FILLED_FROM_FILE, adapted_layers, expert_factors
from .multimodal import for_model
from .per_expert import fused
from .saving import embedding_keys, file_keys, unwrapped


@collection_paused()
def load_adapter(
    model: nn.Module,
    adapter: str | os.PathLike | SavedAdapter,
    *,
    is_trainable: bool = False,
    base_id: str | None = None,
    adapter_name: str = "default",
    allow_changed: Collection[str] = (),
    autocast_adapter_dtype: bool | None = None,
    **hub_options: Any,
) -> PeftModel:
    """Load a LoRA adapter. One that does not fit raises `AdapterError` and leaves the model as it was.

    Args:
        model: A base model loaded with `MoeShardConfig`, or a `PeftModel` over one.
        adapter: A folder or a Hub id.
        is_trainable: Whether to go on training it.
        base_id: Which base the model is, where its own name does not say.
        adapter_name: Its name beside the model's other adapters. One that has this name is replaced.
        allow_changed: Fields of the contract that may differ, such as `"format"` or `"config"`.
        autocast_adapter_dtype: True for fp32 factors, False for the model's dtype. By default they stay as trained.
        **hub_options: `revision`, `token`, `subfolder` and the like.
    """
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    name, exists = adapter_name, adapter_name in getattr(model, "peft_config", ())
    if not isinstance(base, MoeShardModel):
        raise TypeError("load_adapter needs a model loaded with config=MoeShardConfig.from_pretrained(...)")
    if base is model and hasattr(base, "peft_config"):
        raise ValueError("This model already has adapters: pass the PeftModel that get_peft_model or load_adapter gave")
    if base_id is not None and not base_id.strip():
        raise ValueError("base_id must not be empty")
    if refused := set(allow_changed) - set(FIELDS_TO_ALLOW):
        raise ValueError(f"allow_changed takes {FIELDS_TO_ALLOW}, not {sorted(refused)}")
    if unknown := hub_options.keys() - HUB_ARGUMENTS:
        raise ValueError(f"{min(unknown)}= is not supported when loading an adapter onto this model")

    read = adapter if isinstance(adapter, SavedAdapter) else SavedAdapter.read(adapter, **hub_options)
    saved, source = fused(for_model(read, base), base), f"The adapter {read.source}"
    # An adapter made elsewhere has only the name of its base. Stock classifiers read the last token.
    stated = stated_base_id(saved.config.base_model_name_or_path or "", base.base_id)
    terms = saved.contract or {"base_id": stated, "pooling": "last", "config": {}, "targets": {}}
    required = set(FIELDS_TO_USE + FIELDS_TO_ALLOW if is_trainable else FIELDS_TO_USE) - set(allow_changed)
    # Layers that exist keep their own scale. New ones take their dropout, dtypes and what trains from the file.
    required = required | {"rank", "scale"} if exists else required - {"dropout", "dtypes", "trains"}
    resumes = is_trainable and saved.contract is not None
    if resumes and "base_sample" in terms:
        # A change that only the model has counts too. Contracts without this field recorded only some changes.
        stored = {key: base.config.checkpoint_fields.get(key) for key in base.config.changes()}
        terms = terms | {"config": stored | terms["config"]}
    try:
        twin = model if exists and resumes else _empty_twin(base, saved, name)
    except ValueError as error:
        contract.check(terms, base, base_id, {}, required, source)
        raise AdapterError(f"{source} does not fit this model: {error}") from None
    if not resumes:
        # The config's alpha counts, as in stock PEFT, even if someone has edited it.
        built = contract.describe_layers(twin, name)
        sizes = {m: terms["targets"].get(m, {}) | {"rank": t["rank"], "scale": t["scale"]} for m, t in built.items()}
        terms = terms | {"targets": terms["targets"] | sizes}
    holder = model if exists else twin
    contract.check(terms, base, base_id, contract.describe_layers(holder, name), required, source)
    tensors = _checked_tensors(saved.tensors, holder, twin, name, source)

    if not exists:
        model = _attach(model, saved, name, is_trainable)
        for key in (key for key in tensors if ".lora_" in key and (saved.contract or autocast_adapter_dtype is False)):
            factor = model.get_parameter(key)
            factor.data = factor.data.to(base.dtype if autocast_adapter_dtype is False else tensors[key].dtype)
    cast_adapter_dtype(model, name, bool(autocast_adapter_dtype))
    _assign(model, tensors, name)
    if base_id:
        base.config.base_id, base.base_sample = base_id, {}
    contract.restore(terms, base.config)
    return model if is_trainable else model.eval()


def _attach(model: Any, saved: SavedAdapter, name: str, trains: bool) -> PeftModel:
    config: LoraConfig = copy.deepcopy(saved.config)
    targets = saved.contract["targets"] if saved.contract else {}
    config.lora_dropout = max((target["dropout"] for target in targets.values()), default=config.lora_dropout)
    # Stock PEFT skips a target that matches nothing, so its adapters may name some. Their tensors are checked instead.
    vars(config).update({"inference_mode": True, FILLED_FROM_FILE: True})
    with no_init_weights():
        if isinstance(model, PeftModel):
            model.add_adapter(name, config)
        else:
            model = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)(model, config, name)
    delattr(config := model.peft_config[name], FILLED_FROM_FILE)
    if trains:
        config.inference_mode = False
        model.set_requires_grad(name)
        for matrix, layer in adapted_layers(model, name):
            if any(sides := targets.get(matrix, {}).get("trains", ())):
                layer.lora_A[name].weight.requires_grad, layer.lora_B[name].weight.requires_grad = sides
    return model


def _empty_twin(base: Any, saved: SavedAdapter, name: str) -> PeftModel:
    with torch.device("meta"), no_init_weights():
        return _attach(derive(base.mixin_class, base.stock_class)(copy.deepcopy(base.config)), saved, name, False)


def _checked_tensors(tensors: dict[str, Tensor], holder: Any, twin: Any, name: str, source: str) -> dict[str, Tensor]:
    """The file's tensors under their names in `holder`. `twin` has the shapes that the file's config asks for."""
    needed = allowed = file_keys(holder, name)
    if tensors.keys() - needed.keys():
        allowed = file_keys(holder, name, embeddings=True) | embedding_keys(holder, name) | needed
    shapes = {n: local_shape(tensor) for n, tensor in (Whole(holder).tensors | Whole(twin).tensors).items()}
    shapes |= {n: factor.stock_shape for n, factor in expert_factors(twin).items()}
    problems = [f"{key} is missing" for key in needed if key not in tensors]
    for key, tensor in tensors.items():
        if key not in allowed:
            problems.append(f"{key} has no place in it")
        elif tensor.shape != (shape := shapes[allowed[key]]):
            problems.append(f"{key} has the shape {list(tensor.shape)}, and the model needs {list(shape)}")
    if problems:
        more = [f"and {len(problems) - 5} more"] if len(problems) > 5 else []
        raise AdapterError("\n  ".join([f"{source} does not fit this model.", *problems[:5], *more]))
    return {allowed[key]: tensor for key, tensor in tensors.items()}


def _assign(model: Any, tensors: dict[str, Tensor], adapter: str) -> None:
    whole, factors, loaded = Whole(model), expert_factors(model), model.get_base_model().loaded_embeddings
    first: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        value, held = factors[name].from_stock(tensor) if name in factors else tensor, whole.tensors[name]
        # The file holds two values for what this model ties.
        unties = first.setdefault(id(held), value) is not value and not same_values(first[id(held)], value)
        # Stock PEFT saves an embedding or head whenever it adapts one, changed or not.
        if f".{adapter}." not in f"{name}." and not unties:
            same = not loaded.differ(unwrapped(name), value) if held.is_meta else same_values(whole.read(name), value)
            if same:
                continue
        if held.is_meta or unties:
            parameter = nn.Parameter(value.to("cpu" if held.is_meta else held.device, held.dtype).contiguous(), False)
            for key in [name] if unties else [key for key, tied in whole.tensors.items() if tied is held]:
                setattr(model.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2], parameter)
        else:
            whole.write(name, value)
