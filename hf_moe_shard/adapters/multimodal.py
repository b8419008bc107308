"""A multimodal checkpoint's own class has `model.language_model.` in its names where its text class has `model.`."""

import re
from collections.abc import Callable
from typing import Any

from ..models.structure import stock_name
from .config import shortened, text_name, towers_of, with_targets
from .contract import AdapterError
from .folder import SavedAdapter
from .per_expert import PREFIX, size_of


def for_checkpoint(saved: SavedAdapter, model: Any) -> SavedAdapter:
    """As the checkpoint's own class names things. Targets are whole names, so that the text class finds none."""
    if not (model.config.text_part_only or towers_of(model)):
        return saved
    saved = _renamed(saved, model, _whole_names(model))
    if "lm_head" in saved.config.target_modules:
        # Both classes have this one. Only the text class has the next, which PEFT refuses to adapt.
        saved.config.target_modules.add("model.layers")
    return saved


def for_model(saved: SavedAdapter, model: Any) -> SavedAdapter:
    """As `model` names things, whichever class the adapter was made on."""
    if not towers_of(model) and not any(".language_model." in key for key in saved.tensors):
        return saved
    saved = _renamed(saved, model, _whole_names(model) if towers_of(model) else text_name)
    parts = {key.removeprefix(f"{PREFIX}model.").partition(".")[0] for key in saved.tensors} - {"base_model"}
    if absent := sorted(part for part in parts if not hasattr(model.base_model, part)):
        raise AdapterError(f"{saved.source} adapts {absent[0]} too: load the base with AutoModelForImageTextToText")
    saved.config = shortened(saved.config, model)
    return saved


def _whole_names(model: Any) -> Callable[[str], str]:
    parts = "|".join(name for name, _ in getattr(model.base_model, "language_model", model.base_model).named_children())
    return lambda name: re.sub(rf"^((?:{PREFIX})?model\.)(?=({parts})\b)", r"\1language_model.", name)


def _renamed(saved: SavedAdapter, model: Any, rename: Callable[[str], str]) -> SavedAdapter:
    """The targets are read off the tensors, since a pattern in the config may hold for one spelling only."""
    config, sizes, saved_whole = saved.config, dict[str, tuple[int, float]](), set()
    parameters = {text_name(stock_name(name)) for name, _ in model.named_parameters()}
    for key in map(stock_name, saved.tensors):
        module, _, factor = key.partition(".lora_")
        if factor in ("A.weight", "embedding_A"):
            pairs = ((f"{module}.{target.rpartition('.')[2]}", target) for target in config.target_parameters or ())
            names = [name for name, target in pairs if name.endswith(target) and text_name(name) in parameters]
            sizes |= {name: size_of(config, name) for name in names} or {f"{module}.weight": size_of(config, module)}
        saved_whole |= {rename(key[: key.index(f"{m}.")] + m) for m in config.modules_to_save or () if f"{m}." in key}
    config = with_targets(config, {rename(name): size for name, size in sizes.items()}, model)
    config.modules_to_save = sorted(saved_whole) or None
    if terms := saved.contract:
        terms = terms | {"targets": {rename(name): target for name, target in terms["targets"].items()}}
    return SavedAdapter(config, {rename(key): tensor for key, tensor in saved.tensors.items()}, terms, saved.source)
