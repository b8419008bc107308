"""Registering our model classes with the Auto classes, for one family at a time."""

import inspect
import sys
from functools import cache
from typing import Any

import transformers

from ..decoding.generation import CompiledGenerate
from ..experts.derived import derive
from ..models import EncoderDecoder, MoeShardModel, SequenceClassifier
from ..models.encoder_decoder import STOCK_NAMES
from ..upstream.transformers import APPLY_GATE, MODEL_MAPPING


@cache
def register(config_class: Any, text_class: type) -> None:
    """Stock config classes keep their stock models: only the derived `config_class` is given ours."""
    family = config_class.model_type

    def stock(auto_class: str, of: type = config_class.stock_class) -> Any:
        return MODEL_MAPPING.of(getattr(transformers, auto_class)).get(of, None)

    multimodal = stock("AutoModelForImageTextToText")
    causal = stock("AutoModelForCausalLM") or multimodal
    text_model = stock("AutoModel", getattr(text_class, "stock_class", text_class))
    models = {
        "AutoModel": (MoeShardModel, stock("AutoModel")),
        "AutoModelForCausalLM": (CompiledGenerate, causal),
        "AutoModelForImageTextToText": (CompiledGenerate, multimodal),
        "AutoModelForSequenceClassification": (SequenceClassifier, causal),
    }
    if family in STOCK_NAMES:
        models = {"AutoModelForSeq2SeqLM": (EncoderDecoder, stock("AutoModelForSeq2SeqLM"))}
    elif family.startswith("diffusion_"):
        raise ValueError(f"{family!r} is not a family that hf_moe_shard supports: it denoises whole blocks")
    elif not any(map(_has_experts, (causal, stock("AutoModel"), text_model))):
        raise ValueError(
            f"{family!r} is not a Mixture-of-Experts family that hf_moe_shard supports: it has no routed experts on "
            "Transformers' experts interface. Load such a model without MoeShardConfig."
        )
    for auto_class, (mixin, model) in models.items():
        if model is not None:
            ours = derive(mixin, model)
            ours.config_class = derive(config_class.mixin_class, model.config_class)
            MODEL_MAPPING.of(getattr(transformers, auto_class)).register(config_class, ours, exist_ok=True)


def _has_experts(model: type | None) -> bool:
    classes = inspect.getmembers(sys.modules[model.__module__], inspect.isclass) if model else []
    return any(hasattr(member, APPLY_GATE.name) for _, member in classes)
