"""What an adapter was trained on, and whether a model fits that. docs/adapters.md gives the format."""

import json
import os
import posixpath
import warnings
from collections import defaultdict
from itertools import starmap
from typing import Any

from peft import PeftModel
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from ..experts import Experts, Stored
from ..formats import Float
from ..kernels import backend_for
from ..models import SequenceClassifier
from ..models.base_id import same_base
from ..models.structure import stock_name
from ..parallel import local_shape
from ..parallel.tensors import under_adapters
from .layers import adapted_layers

VERSION = 1
METADATA_KEY = "hf_moe_shard"

Contract = dict[str, Any]

# The first must match to use an adapter, and both to train it further. The caller may waive any of the second.
FIELDS_TO_USE = ("base_id", "base_subfolder", "base_sample", "shape", "pooling", "config")
FIELDS_TO_ALLOW = ("config", "base_revision", "format", "rank", "scale", "dropout", "dtypes", "trains")
_TARGET = {"shape": list, "format": dict, "rank": int, "scale": float, "dropout": float, "dtypes": list, "trains": list}
# Trainers set these, and loading restores them.
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
_SAME_OUTPUTS = {
    "attention_dropout", "hidden_dropout", "activation_dropout", "classifier_dropout", "dropout", "dropout_rate",
    "encoder_layerdrop", "decoder_layerdrop", "router_jitter_noise", "input_jitter_noise", "router_aux_loss_coef",
    "router_z_loss_coef", "initializer_range", "pretraining_tp", "tie_word_embeddings", *_TOKEN_IDS,
}  # fmt: skip


class AdapterError(ValueError):
    """An adapter is unreadable, or does not fit the model."""


def describe_base(model: nn.Module, name: str) -> dict[str, Any]:
    """The shape and format of one of the base model's matrices."""
    path, _, attribute = name.rpartition(".")
    try:
        module = under_adapters(model.get_submodule(path))
        data = module.get_parameter(attribute)
    except AttributeError:
        return {"shape": None}
    format, shape = Float(), list(local_shape(data))
    if isinstance(module, Stored) and attribute in module.layouts and (module.rank == 3 or module.is_packed(attribute)):
        format, sizes = module.layouts[attribute]  # type: ignore[assignment]
        shape = [module.total_experts, *sizes[1:]] if isinstance(module, Experts) else list(sizes[1:])
    described = {"name": "float", "dtype": _dtype(data)} if isinstance(format, Float) else format.to_dict()
    return {"shape": shape, "format": described}


def describe_layers(model: nn.Module, adapter: str) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "rank": layer.r[adapter],
            "scale": float(f"{layer.scaling[adapter]:.12g}"),
            "dropout": float(getattr(layer.lora_dropout[adapter], "p", 0)),
            "dtypes": [_dtype(side[adapter].weight) for side in (layer.lora_A, layer.lora_B)],
            "trains": [side[adapter].weight.requires_grad for side in (layer.lora_A, layer.lora_B)],
        }
        for name, layer in adapted_layers(model, adapter)
    }


def describe(model: PeftModel, adapter: str) -> Contract:
    base, devices = model.get_base_model(), {parameter.device for parameter in model.parameters()}
    gguf_file = base.config.gguf_file and posixpath.join(base.config.base_subfolder or "", base.config.gguf_file)
    pooling = base.config.pooling if isinstance(base, SequenceClassifier) else None
    return {
        "version": VERSION,
        "base_id": base.base_id,
        "base_subfolder": base.base_subfolder,
        "base_revision": base.config.base_revision,
        "base_sample": base.base_sample,
        "gguf_file": os.path.basename(gguf_file) if gguf_file and os.path.exists(base.name_or_path) else gguf_file,
        "config": base.config.changes(),
        "pooling": pooling,
        "pools_pad_token": pooling and getattr(base.config, "pools_pad_token", False),
        "labels": pooling and [name for _, name in sorted(base.config.id2label.items())],
        "problem_type": pooling and base.config.problem_type,
        "backends": sorted({backend_for(device).name for device in devices if device.type != "meta"}),
        "targets": {name: describe_base(base, name) | own for name, own in describe_layers(model, adapter).items()},
    }


def needed_changes(changes: dict[str, Any]) -> dict[str, Any]:
    """The changes to a base's config that must be made before the model is built."""
    return {key: value for key, value in changes.items() if key not in _SAME_OUTPUTS}


def restore(saved: Contract, config: Any) -> None:
    """Give a loaded model's config the token ids and labels that it was trained with. What the caller set stays."""
    unset = saved["config"].keys() - config.changes().keys()
    config.apply_changes({key: saved["config"][key] for key in _TOKEN_IDS if key in unset})
    if labels := saved.get("labels"):
        config.problem_type = config.problem_type or saved.get("problem_type")
        if list(config.id2label.values()) == [f"LABEL_{index}" for index in range(len(labels))]:
            config.id2label, config.label2id = dict(enumerate(labels)), {name: i for i, name in enumerate(labels)}
    if saved.get("pools_pad_token"):
        config.pools_pad_token = True


def parse(text: str, source: str) -> Contract:
    try:
        if (version := (contract := {"config": {}} | json.loads(text))["version"]) == VERSION:
            kinds = [(target[key], kind) for target in contract["targets"].values() for key, kind in _TARGET.items()]
            kinds += [(value, float) for values in (contract.get("base_sample") or {}).values() for value in values]
            if not contract["base_id"].strip() or not all(starmap(isinstance, [*kinds, (contract["config"], dict)])):
                raise TypeError
            return contract
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise AdapterError(f"{source} has a corrupt contract: a field is missing or of the wrong type") from None
    raise AdapterError(f"{source} has contract version {version!r}, and this release reads {VERSION}: upgrade it")


def check(saved: Contract, base: Any, base_id: str | None, layers: dict, required: set[str], source: str) -> None:
    """Name every required field that differs, with both values. `layers` is from `describe_layers`."""
    present = {"base_id": base_id or base.base_id, "base_subfolder": None if base_id else base.base_subfolder}
    present |= {key: getattr(base.config, key, None) for key in ("base_revision", "pooling")}
    differing: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for field, value in present.items():
        if saved.get(field) and value and saved[field] != value:
            differing[field, repr(saved[field]), repr(value)] = []
    samples = saved.get("base_sample") or {}, {} if base_id else base.base_sample
    if saved["base_id"] == base.base_id and not same_base(*samples):
        differing["base_sample", f"weights of another model named {base.base_id!r}", "its own"] = []
    fields = base.config.checkpoint_fields | base.config.changes()
    for key, value in needed_changes(saved["config"]).items():
        if value != fields.get(key):
            differing["config", f"{key}={value!r}", repr(fields.get(key))] = []
    for name, target in saved["targets"].items():
        found = describe_base(base, name) | layers.get(name, {})
        # An adapter that was frozen when saved says nothing about what should train.
        for field in found.keys() & target.keys() - (set() if any(target.get("trains", ())) else {"trains"}):
            if target[field] != found[field]:
                differing[field, json.dumps(target[field]), json.dumps(found[field])].append(name)

    lines, refused = [], required & {field for field, _, _ in differing}
    for (field, theirs, ours), names in differing.items():
        where = f" of {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "") if names else ""
        line = f"  {field}{where}: the adapter has {theirs}, the model has {ours}"
        if field in required:
            lines.append(line)
        elif field == "base_revision":
            warnings.warn(f"{source} was trained on another revision of its base:{line}", stacklevel=2)
    if lines:
        raise AdapterError("\n".join([f"{source} does not fit this model.", *lines, _advice(saved, refused)]))


def _advice(saved: Contract, fields: set[str]) -> str:
    if "shape" in fields:
        return "An adapter cannot be used on other shapes: load the base that it names."
    if "pooling" in fields:
        return f"Its head was trained for pooling={saved['pooling']!r}: pass that to MoeShardConfig."
    changes = needed_changes(saved["config"]) if "config" in fields else {}
    first = f"Call config.apply_changes({changes}) before loading the base. " if changes else ""
    ways = [f"base_id={saved['base_id']!r}"] if fields - set(FIELDS_TO_ALLOW) else []
    ways += [f"allow_changed={sorted(allowed)}"] if (allowed := fields & set(FIELDS_TO_ALLOW)) else []
    return f"{first}If you mean it, call hf_moe_shard.load_adapter on the base model with {' and '.join(ways)}."


def check_frozen(model: PeftModel) -> None:
    """What trains outside the adapter would not be saved with it."""
    saved_whole = tuple(f"{n}." for n, module in model.named_modules() if isinstance(module, AuxiliaryTrainingWrapper))
    loose = [
        stock_name(name)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and ".lora_" not in name and not name.startswith(saved_whole)
    ]
    if loose:
        raise AdapterError(
            f"The base model is not frozen: {loose[0]} and {len(loose) - 1} more train but are no part of the adapter. "
            "Freeze them with requires_grad_(False), or list their modules in modules_to_save."
        )


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
