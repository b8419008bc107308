"""Our place in Transformers' loading sequence: after the empty model is built, before devices are assigned."""

from typing import Any

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..experts.derived import adopt
from .checkpoints.packed import METHOD
from .config import MoeShardConfig, Options
from .registry import MIXINS


@register_quantization_config(METHOD)
class StoredAs(QuantizationConfigMixin):
    """Carries a checkpoint's own `quantization_config`, if it has one, past Transformers' choice of quantizer."""

    def __init__(self, stored: dict[str, Any] | None = None, **described: Any) -> None:
        self.quant_method, self.described = METHOD, described if stored is None else stored

    def to_dict(self) -> dict[str, Any]:
        return self.described


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("load: hf_moe_shard cannot offload weights to disk; pack them, or use more devices")

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **kwargs: Any) -> None:
        if not isinstance(model, MIXINS["AutoModel"]):
            # A packed model of ours, opened with no `config=`.
            MoeShardConfig.adopt(model.config, Options())
            if model.config.is_encoder_decoder or not (model.can_generate() or model.base_model is model):
                raise ValueError("load: open this packed model with config=MoeShardConfig.from_pretrained(...)")
            adopt(model, MIXINS["AutoModelForCausalLM" if model.can_generate() else "AutoModel"]).adopt_layers()
        model.plan_loading(checkpoint_files, self.quantization_config.described)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        model.finish_loading()
