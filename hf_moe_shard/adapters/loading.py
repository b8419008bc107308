"""From a folder to a model's adapter. Everything is checked on an empty twin before the model is touched."""

import copy
import json
import os
from collections.abc import Collection
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel
from peft.auto import MODEL_TYPE_TO_PEFT_MODEL_MAPPING
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from ..experts.derived import derive
from ..garbage import collection_paused
from ..models import MoeShardModel
from ..models.base_id import stated_base_id
from ..models.embeddings import same_values
from ..models.structure import stock_name
from ..parallel import Whole, local_shape
from . import contract
from .contract import FIELDS_TO_RESUME, FIELDS_TO_USE, AdapterError, Contract
from .folder import SavedAdapter
from .layers import FILLED_FROM_FILE
from .per_expert import fused
from .saving import file_keys
from .tuner import expert_factors


@collection_paused()
def load_adapter(
    model: nn.Module,
    adapter: str | os.PathLike | SavedAdapter,
    *,
    is_trainable: bool = False,
    base_id: str | None = None,
    adapter_name: str = "default",
    allow_changed: Collection[str] = (),
    **hub_options: Any,
) -> PeftModel:
    """Load an adapter, from a folder or a Hub id, onto a base model or beside a PEFT model's other adapters.

    `base_id` says which base the model is, where its own name does not. `allow_changed` lists contract fields that
    may differ although training goes on. `hub_options` are `revision`, `token`, `subfolder` and the like.
    """
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    if not isinstance(base, MoeShardModel):
        raise TypeError("load_adapter needs a model loaded with config=MoeShardConfig.from_pretrained(...)")
    if base is model and hasattr(base, "peft_config"):
        raise ValueError("This model already has adapters: pass the PeftModel that get_peft_model or load_adapter gave")
    if base_id is not None and not base_id.strip():
        raise ValueError("base_id must not be empty")
    if refused := set(allow_changed) - (set(FIELDS_TO_RESUME) - set(FIELDS_TO_USE)):
        raise ValueError(f"allow_changed takes {FIELDS_TO_RESUME[len(FIELDS_TO_USE) :]}, not {sorted(refused)}")

    read = adapter if isinstance(adapter, SavedAdapter) else SavedAdapter.read(adapter, **hub_options)
    saved, source = fused(read, base), f"The adapter {read.source}"
    config = _config_for(saved, is_trainable)
    exists = adapter_name in getattr(model, "peft_config", ())
    required = set(FIELDS_TO_RESUME if is_trainable else FIELDS_TO_USE) - set(allow_changed)
    if exists:
        # The layers keep their own scale, so a file with another would be misapplied.
        required |= {"rank", "scale"}
    try:
        # To resume, the contract must match the layers that are there, so the config has nothing to add.
        twin = model if exists and is_trainable and saved.contract else _empty_twin(base, config, saved, adapter_name)
    except ValueError as error:
        if saved.contract:
            contract.check(saved.contract, _present(base, base_id, saved.contract, {}), required, source)
        raise AdapterError(f"{source} does not fit this model: {error}") from None
    layers = dict(contract.adapted_layers(model if exists else twin, adapter_name))
    terms = saved.contract or _stated(saved, twin, adapter_name)
    if saved.contract is None:
        required -= {"format", "dropout", "dtypes", "trains"}
    elif exists and not is_trainable:
        terms = terms | {"targets": _with_scales(terms, twin, adapter_name)}
    contract.check(terms, _present(base, base_id, terms, layers, adapter_name), required, source)
    tensors = _checked_tensors(saved, model if exists else twin, twin, adapter_name, source)

    if not exists:
        model = _attach(model, config, saved, adapter_name)
    _assign(model, tensors, adapter_name)
    if base_id:
        base.config.base_id = base_id
    if labels := terms.get("labels"):
        _name_labels(base.config, labels, terms.get("problem_type"))
    if terms.get("pools_pad_token"):
        base.config.pools_pad_token = True
    if not is_trainable:
        model.eval()
    return model


def _name_labels(config: Any, labels: list[str], problem_type: str | None) -> None:
    """What the caller has set stays."""
    config.problem_type = config.problem_type or problem_type
    if list(config.id2label.values()) == [f"LABEL_{index}" for index in range(len(labels))]:
        config.id2label, config.label2id = dict(enumerate(labels)), {name: index for index, name in enumerate(labels)}


def _config_for(saved: SavedAdapter, is_trainable: bool) -> LoraConfig:
    config = saved.config
    config.inference_mode = not is_trainable
    if saved.contract and saved.contract["targets"]:
        config.lora_dropout = max(target["dropout"] for target in saved.contract["targets"].values())
    return config


def _attach(model: nn.Module, config: LoraConfig, saved: SavedAdapter, name: str) -> PeftModel:
    config = copy.deepcopy(config)
    # Stock PEFT skips a target that matches nothing, so its adapters may name some. Their tensors are checked instead.
    trains, config.inference_mode = not config.inference_mode, True
    setattr(config, FILLED_FROM_FILE, True)
    with no_init_weights():
        if isinstance(model, PeftModel):
            model.add_adapter(name, config)
        else:
            model = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)(model, config, name)
    delattr(config, FILLED_FROM_FILE)
    config.inference_mode = not trains
    if trains:
        cast(Any, model).set_requires_grad(name)
    narrow = {key for key, value in saved.tensors.items() if ".lora_" in key and value.element_size() == 2}
    if saved.contract and narrow:
        state, names = model.state_dict(keep_vars=True), file_keys(model, name, embeddings=False)
        for key in narrow & names.keys():
            state[names[key]].data = state[names[key]].data.to(saved.tensors[key].dtype)
    for matrix, layer in contract.adapted_layers(model, name):
        if target := (saved.contract or {}).get("targets", {}).get(matrix):
            for side, trained in zip((layer.lora_A, layer.lora_B), target["trains"], strict=False):
                side[name].requires_grad_(trains and (trained or not any(target["trains"])))
    return model


def _empty_twin(base: Any, config: LoraConfig, saved: SavedAdapter, name: str) -> PeftModel:
    with torch.device("meta"), no_init_weights():
        return _attach(derive(base.mixin_class, base.stock_class)(copy.deepcopy(base.config)), config, saved, name)


def _present(base: Any, base_id: str | None, terms: Contract, layers: dict[str, Any], name: str = "") -> Contract:
    """The model's side of each field that `terms` has."""
    targets = {}
    for matrix in terms["targets"]:
        if found := contract.describe_base(base, matrix):
            targets[matrix] = found | (contract.describe_adapter(layers[matrix], name) if matrix in layers else {})
    return {
        "base_id": base_id or base.base_id,
        "base_subfolder": None if base_id else base.base_subfolder,
        "base_revision": base.config.base_revision,
        "pooling": getattr(base.config, "pooling", None),
        "config": json.loads(base.config.to_json_string(use_diff=False)) if terms.get("config") else {},
        "targets": targets,
    }


def _stated(saved: SavedAdapter, twin: PeftModel, name: str) -> Contract:
    """What an adapter made elsewhere says of itself."""
    return contract.describe(twin, name) | {
        "base_id": stated_base_id(saved.config.base_model_name_or_path or "", twin.get_base_model().base_id),
        "base_subfolder": None,
        "base_revision": None,
        # Stock classifiers read the last token.
        "pooling": "last",
    }


def _with_scales(terms: Contract, twin: PeftModel, name: str) -> dict[str, Any]:
    """For use, the config's alpha counts, as in stock PEFT, even if someone has edited it."""
    scales = {
        matrix: {"scale": contract.describe_adapter(layer, name)["scale"]}
        for matrix, layer in contract.adapted_layers(twin, name)
    }
    return {matrix: target | scales.get(matrix, {}) for matrix, target in terms["targets"].items()}


def _checked_tensors(
    saved: SavedAdapter, holder: PeftModel, twin: PeftModel, name: str, source: str
) -> dict[str, Tensor]:
    """The file's tensors under their names in the model."""
    tensors = saved.tensors
    needed = file_keys(holder, name, embeddings=False)
    allowed = needed if tensors.keys() <= needed.keys() else file_keys(holder, name, embeddings=True) | needed
    state, factors = Whole(twin).tensors, expert_factors(twin)
    shapes = {
        key: factors[n].stock_shape if n in factors else local_shape(state[n])
        for key, n in allowed.items()
        if n in state
    }
    problems = [f"{key} is missing" for key in needed if key not in tensors]
    problems += [f"{key} has no place in it" for key in tensors if key not in shapes]
    problems += [
        f"{key} has the shape {list(tensor.shape)}, and the model needs {list(shapes[key])}"
        for key, tensor in tensors.items()
        if key in shapes and tensor.shape != shapes[key]
    ]
    if problems:
        more = [f"and {len(problems) - 5} more"] if len(problems) > 5 else []
        raise AdapterError("\n  ".join([f"{source} does not fit this model.", *problems[:5], *more]))
    return {allowed[key]: tensor for key, tensor in tensors.items()}


def _assign(model: Any, tensors: dict[str, Tensor], adapter: str) -> None:
    whole, factors, loaded = Whole(model), expert_factors(model), model.get_base_model().loaded_embeddings
    for name, tensor in tensors.items():
        value, held = factors[name].from_stock(tensor) if name in factors else tensor, whole.tensors[name]
        if f".{adapter}." not in f"{name}.":
            # Stock PEFT saves an embedding or head whenever it adapts one, changed or not.
            differs = (
                loaded.differ(stock_name(name), value) if held.is_meta else not same_values(whole.read(name), value)
            )
            if not differs:
                continue
            loaded.replaced = True
        if held.is_meta:
            parameter = nn.Parameter(value.contiguous(), requires_grad=False)
            for module, _, attribute in (key.rpartition(".") for key, tied in whole.tensors.items() if tied is held):
                setattr(model.get_submodule(module), attribute, parameter)
        else:
            whole.write(name, value)
