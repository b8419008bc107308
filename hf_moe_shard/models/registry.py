"""Registering our model classes with the Auto classes, for one family at a time."""

import inspect
import sys
from typing import Any

import transformers

from ..experts.derived import Mixin, derive

MIXINS: dict[str, type[Mixin]] = {}
"""By Auto class name. The package fills this in, because models import the config that imports this."""


def register(config: Any) -> None:
    """Stock config classes keep their stock models: only the derived class is given ours."""
    if type(config) in transformers.AutoModel._model_mapping._extra_content:
        return
    stock_models = {
        name: mapping[config.stock_class]
        for name in MIXINS
        if config.stock_class in (mapping := getattr(transformers, name)._model_mapping)
    }
    if not any(_has_experts(model) for model in stock_models.values()):
        raise ValueError(
            f"{config.model_type!r} is not a Mixture-of-Experts family that hf_moe_shard supports: it has no routed "
            "experts on Transformers' experts interface. Load a dense model without MoeShardConfig."
        )
    for name, stock in stock_models.items():
        model = derive(MIXINS[name], stock)
        model.config_class = type(config)
        getattr(transformers, name).register(type(config), model, exist_ok=True)


def _has_experts(model: type) -> bool:
    classes = inspect.getmembers(sys.modules[model.__module__], inspect.isclass)
    return any(hasattr(member, "_apply_gate") for _, member in classes)
