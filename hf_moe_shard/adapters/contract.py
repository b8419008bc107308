"""What an adapter was trained on, and whether a model fits that. docs/adapters.md gives the format."""

import json
import os
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from ..experts import Experts, Stored
from ..formats import Float
from ..kernels import backend_for
from ..models import SequenceClassifier
from ..models.structure import stock_name
from ..parallel import local_shape
from ..parallel.tensors import under_adapters

VERSION = 1
METADATA_KEY = "hf_moe_shard"

Contract = dict[str, Any]

FIELDS_TO_USE = ("base_id", "base_subfolder", "shape", "pooling")
FIELDS_TO_RESUME = (*FIELDS_TO_USE, "base_revision", "format", "rank", "scale", "dropout", "dtypes", "trains")
_TARGET_FIELDS = {
    "shape": list,
    "format": dict,
    "rank": int,
    "scale": float,
    "dropout": float,
    "dtypes": list,
    "trains": list,
}


class AdapterError(ValueError):
    """An adapter is unreadable, or does not fit the model."""


def adapted_layers(model: nn.Module, adapter: str) -> Iterator[tuple[str, Any]]:
    """Each LoRA layer of `adapter`, under the stock name of the matrix that it adapts."""
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and adapter in layer.lora_A:
            yield f"{stock_name(name)}.{getattr(layer, 'parameter_name', 'weight')}", layer


def describe_base(model: nn.Module, name: str) -> dict[str, Any] | None:
    """The shape and format of one of the base model's matrices."""
    path, _, attribute = name.rpartition(".")
    try:
        module = under_adapters(model.get_submodule(path))
        data = module.get_parameter(attribute)
    except AttributeError:
        return None
    format, shape = Float(), list(local_shape(data))
    if isinstance(module, Stored) and attribute in module.layouts and (module.rank == 3 or module.is_packed(attribute)):
        format, sizes = module.layouts[attribute]  # type: ignore[assignment]
        shape = [module.total_experts, *sizes[1:]] if isinstance(module, Experts) else list(sizes[1:])
    described = {"name": "float", "dtype": _dtype(data)} if isinstance(format, Float) else format.to_dict()
    return {"shape": shape, "format": described}


def describe_adapter(layer: Any, adapter: str) -> dict[str, Any]:
    pair = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    return {
        "rank": layer.r[adapter],
        "scale": float(f"{layer.scaling[adapter]:.12g}"),
        "dropout": float(getattr(layer.lora_dropout[adapter], "p", 0)),
        "dtypes": [_dtype(factor) for factor in pair],
        "trains": [factor.requires_grad for factor in pair],
    }


def describe(model: PeftModel, adapter: str) -> Contract:
    base = model.get_base_model()
    gguf_file = base.config.gguf_file and posixpath.join(base.config.base_subfolder or "", base.config.gguf_file)
    pooling = base.config.pooling if isinstance(base, SequenceClassifier) else None
    return {
        "version": VERSION,
        "base_id": base.base_id,
        "base_subfolder": base.base_subfolder,
        "base_revision": base.config.base_revision,
        "gguf_file": os.path.basename(gguf_file) if gguf_file and os.path.exists(base.name_or_path) else gguf_file,
        "config": base.config.changes(),
        "pooling": pooling,
        "pools_pad_token": pooling and getattr(base.config, "pools_pad_token", False),
        "labels": pooling and [name for _, name in sorted(base.config.id2label.items())],
        "problem_type": pooling and base.config.problem_type,
        "backends": sorted(
            {backend_for(device).name for device in {p.device for p in base.parameters()} if device.type != "meta"}
        ),
        "targets": {
            name: (describe_base(base, name) or {}) | describe_adapter(layer, adapter)
            for name, layer in adapted_layers(model, adapter)
        },
    }


def parse(text: str, source: str) -> Contract:
    try:
        contract = json.loads(text)
        version = contract["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise AdapterError(f"{source} has a corrupt contract in its metadata") from None
    if version != VERSION:
        raise AdapterError(f"{source} has contract version {version!r}, and this release reads {VERSION}: upgrade it")
    targets = contract.get("targets")
    whole = isinstance(targets, dict) and all(
        isinstance(target, dict) and isinstance(target.get(field), kind)
        for target in targets.values()
        for field, kind in _TARGET_FIELDS.items()
    )
    if not (
        whole
        and isinstance(contract.get("config", {}), dict)
        and isinstance(contract.get("base_id"), str)
        and contract["base_id"]
    ):
        raise AdapterError(f"{source} has a corrupt contract in its metadata: a field is missing or of the wrong type")
    return contract


def check(saved: Contract, present: Contract, required: Collection[str], source: str) -> None:
    """Name every required field that differs, with both values."""
    differing: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for field in ("base_id", "base_subfolder", "base_revision", "pooling"):
        if saved.get(field) and present[field] and saved[field] != present[field]:
            differing[field, repr(saved[field]), repr(present[field])] = []
    for key, value in saved.get("config", {}).items():
        if (own := present["config"].get(key)) != value:
            warnings.warn(f"{source} was trained with {key}={value!r}, and the model has {own!r}", stacklevel=2)
    for name, target in saved["targets"].items():
        found = present["targets"].get(name) or {"shape": None}
        # An adapter that was frozen when saved says nothing about what should train.
        for field in found.keys() - (set() if any(target["trains"]) else {"trains"}):
            if target[field] != found[field]:
                differing[field, json.dumps(target[field]), json.dumps(found[field])].append(name)

    def line(field: str, theirs: str, ours: str, names: list[str]) -> str:
        where = f" of {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "") if names else ""
        return f"  {field}{where}: the adapter has {theirs}, the model has {ours}"

    fields = sorted({key[0] for key in differing if key[0] in required})
    if not fields:
        for key in differing:
            if key[0] == "base_revision":
                warnings.warn(f"{source} was trained on another revision of its base:{line(*key, [])}", stacklevel=2)
        return
    lines = [line(*key, names) for key, names in differing.items() if key[0] in required]
    if "shape" in fields:
        lines.append("An adapter cannot be used on other shapes: load the base that it names.")
    elif "pooling" in fields:
        lines.append(f"Its head was trained for pooling={saved['pooling']!r}: pass that to MoeShardConfig.")
    else:
        ways = [f"base_id={saved['base_id']!r}"] if set(FIELDS_TO_USE).intersection(fields) else []
        ways += [f"allow_changed={changed}"] if (changed := [f for f in fields if f not in FIELDS_TO_USE]) else []
        lines.append(f"If you mean it, call hf_moe_shard.load_adapter on the base model with {' and '.join(ways)}.")
    raise AdapterError("\n".join([f"{source} does not fit this model.", *lines]))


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
