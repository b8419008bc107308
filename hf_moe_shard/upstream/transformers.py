"""Private names of Transformers."""

from . import Private

_MODELING, _LOADING = "transformers.modeling_utils", "transformers.core_model_loading"

# Configs and Auto classes
ATTENTION_NAME = Private("transformers.configuration_utils", "_attn_implementation")
MODEL_MAPPING = Private("transformers.models.auto.auto_factory", "_model_mapping")

# Loading and saving
LOAD_WEIGHTS = Private(_MODELING, "_load_pretrained_model")
DROP_IGNORED_KEYS = Private(_MODELING, "_adjust_missing_and_unexpected_keys")
FP32_MODULES = Private(_MODELING, "_keep_in_fp32_modules_strict")
TIED_WEIGHTS = Private(_MODELING, "_tied_weights_keys")
IS_INITIALIZED = Private(_MODELING, "_is_hf_initialized")
IS_QUANTIZED = Private("transformers.quantizers.base", "_is_quantized")
SAVED_CONVERSIONS = Private(_LOADING, "_weight_conversions")

# Running
CUSTOM_LOSS = Private(_MODELING, "_loss_function")
APPLY_GATE = Private("transformers.integrations.moe", "_apply_gate")
DEFAULT_GATE = Private("transformers.integrations.moe", "_default_apply_gate")
APPLY_EXPERT_NORM = Private("transformers.integrations.moe", "_apply_post_expert_norm")
