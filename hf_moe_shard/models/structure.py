"""Finding a model's parts by what they are, since families name them differently."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..experts import Experts, Stored
from ..parallel import local_shape

_ATTENTION_KINDS = ("Attention", "DeltaNet", "ShortConv")


def experts_of(model: nn.Module) -> dict[str, Experts]:
    """By their names in the stock model, whatever adapters wrap them."""
    return {stock_name(name): module for name, module in model.named_modules() if isinstance(module, Experts)}


def experts_per_token(config: Any) -> int:
    names, text = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"), config.get_text_config()
    return next((value for name in names if isinstance(value := getattr(text, name, None), int)), 1)


def stock_name(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def routers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The module beside each layer's experts whose weight has a row per expert."""
    found = {}
    for name, experts in experts_of(model).items():
        block = name.rpartition(".")[0]
        for path, module in model.get_submodule(block).named_modules():
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if weight is None or "shared" in path or "lora_" in path:
                continue
            named = any(word in path.partition(".")[0] for word in ("gate", "router"))
            shape = local_shape(weight)
            if named and len(shape) == 2 and shape[0] == experts.total_experts:
                found[stock_name(f"{block}.{path}")] = module
    return found


def attention_linears(model: nn.Module) -> list[str]:
    found: dict[str, None] = {}
    for prefix, layer in layers_of(model).items():
        for name, module in layer.named_modules(prefix=prefix):
            if module is not layer and any(kind in type(module).__name__ for kind in _ATTENTION_KINDS):
                # An indexer picks keys, and no gradient reaches it.
                found |= dict.fromkeys(path for path in _linears(module, name) if "indexer" not in path)
    return list(found)


def body_linears(model: nn.Module) -> list[str]:
    """The dense layers inside decoder layers, routers apart: attention, shared experts and dense MLPs."""
    routers = routers_of(model)
    names = (name for prefix, layer in layers_of(model).items() for name in _linears(layer, prefix))
    # A shared expert's gate is a router too, with a single output.
    return [name for name in names if name not in routers and model.get_submodule(name).out_features != 1]


def layers_of(model: nn.Module) -> dict[str, Any]:
    """The repeated blocks: the members of each outermost module list with experts in it, so not a vision tower's."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        outermost = isinstance(module, nn.ModuleList) and not any(name.startswith(f"{layer}.") for layer in found)
        if outermost and any(isinstance(inner, Experts) for inner in module.modules()):
            found |= {f"{name}.{index}": layer for index, layer in enumerate(module)}
    return found


def _linears(module: nn.Module, prefix: str) -> list[str]:
    """Subclasses have a forward of their own, which may read the weight in any way."""
    plain = (
        name
        for name, child in module.named_modules(prefix=prefix)
        if getattr(child, "stock_class", type(child)) is nn.Linear and "lora_" not in name
    )
    return [stock_name(name) for name in plain]


def stored_matrices(model: nn.Module) -> Iterator[tuple[str, Stored, str]]:
    for prefix, module in model.named_modules():
        for attribute in module.layouts if isinstance(module, Stored) else ():
            yield f"{prefix}.{attribute}", module, attribute
