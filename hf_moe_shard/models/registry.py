"""Registering our model classes with the Auto classes, for one family at a time."""

import inspect
import sys
from typing import Any

import transformers

from ..experts.derived import Mixin, derive

MIXINS: dict[str, type[Mixin]] = {}
"""By Auto class name. The package fills this in, because models import the config that imports this."""

_registered: set[type] = set()


def register(config: Any) -> None:
    """Stock config classes keep their stock models: only the derived class is given ours."""
    if type(config) in _registered:
        return
    if config.model_type.startswith("diffusion_"):
        raise ValueError(f"{config.model_type!r} is not a family that hf_moe_shard supports: it denoises whole blocks")
    stock_models = {name: model for name in MIXINS if (model := _stock_model(name, config.stock_class))}
    if "AutoModelForImageTextToText" in stock_models:
        stock_models.setdefault("AutoModelForCausalLM", stock_models["AutoModelForImageTextToText"])
    if "AutoModelForCausalLM" in stock_models:
        stock_models["AutoModelForSequenceClassification"] = stock_models["AutoModelForCausalLM"]
    seq2seq = stock_models.pop("AutoModelForSeq2SeqLM", None)
    text_model = _stock_model("AutoModel", type(config.get_text_config()))
    if config.model_type in ("switch_transformers", "nllb-moe"):
        stock_models = {"AutoModelForSeq2SeqLM": seq2seq}
    elif not any(_has_experts(model) for model in [*stock_models.values(), text_model] if model):
        raise ValueError(
            f"{config.model_type!r} is not a Mixture-of-Experts family that hf_moe_shard supports: it has no routed "
            "experts on Transformers' experts interface. Load a dense model without MoeShardConfig."
        )
    for name, stock in stock_models.items():
        model = derive(MIXINS[name], stock)  # type: ignore[arg-type]
        model.config_class = type(config)
        getattr(transformers, name).register(type(config), model, exist_ok=True)
    _registered.add(type(config))


def text_model_config(stock: Any) -> Any:
    """A multimodal checkpoint's text config where the family has a text model of its own, as stock loading picks."""
    causal, text = _stock_model("AutoModelForCausalLM", type(stock)), stock.get_text_config()
    if text is stock or causal is None or causal.config_class is not type(text):
        return stock
    text.name_or_path, text.dtype = stock.name_or_path, text.dtype or stock.dtype
    if quantization := getattr(stock, "quantization_config", None):
        text.quantization_config = quantization
    return text


def _stock_model(auto_class: str, config_class: type) -> Any:
    mapping = getattr(transformers, auto_class)._model_mapping
    return mapping[config_class] if config_class in mapping else None  # noqa: SIM401


def _has_experts(model: type) -> bool:
    classes = inspect.getmembers(sys.modules[model.__module__], inspect.isclass)
    return any(hasattr(member, "_apply_gate") for _, member in classes)
