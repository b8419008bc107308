"""Private names of Transformers."""

from . import Private

_MODELING, _LOADING, _TRAINER = "transformers.modeling_utils", "transformers.core_model_loading", "transformers.trainer"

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
CONVERSION_RULES = Private("transformers.conversion_mapping", "get_model_conversion_mapping")
NATURAL_ORDER = Private(_LOADING, "dot_natural_key")
RENAME_KEY = Private(_LOADING, "rename_source_key")
SAVED_CONVERSIONS = Private(_LOADING, "_weight_conversions")
RAISES_IF_MISSING = Private("transformers.utils.hub", "_raise_exceptions_for_missing_entries")

# Running
CUSTOM_LOSS = Private(_MODELING, "_loss_function")
APPLY_GATE = Private("transformers.integrations.moe", "_apply_gate")
DEFAULT_GATE = Private("transformers.integrations.moe", "_default_apply_gate")
APPLY_EXPERT_NORM = Private("transformers.integrations.moe", "_apply_post_expert_norm")
SAMPLE = Private("transformers.generation.utils", "_sample")
USERS_CACHE = Private("transformers.generation.utils", "_is_user_defined")

# Training
PREPARE = Private(_TRAINER, "_prepare_for_training")
RUN_EPOCH = Private(_TRAINER, "_run_epoch")
MOVE_MODEL = Private(_TRAINER, "_move_model_to_device")
CLIP = Private(_TRAINER, "_clip_grad_norm")
GRAD_NORM = Private(_TRAINER, "_get_grad_norm")
OUTPUT_DIR = Private(_TRAINER, "_get_output_dir")
SAVE_CHECKPOINT = Private(_TRAINER, "_save_checkpoint")
SAVE_OPTIMIZER = Private(_TRAINER, "_save_optimizer_and_scheduler")
LOAD_CHECKPOINT = Private(_TRAINER, "_load_from_checkpoint")
LOAD_BEST = Private(_TRAINER, "_load_best_model")
LOAD_OPTIMIZER = Private(_TRAINER, "_load_optimizer_and_scheduler")
LOAD_SCALER = Private(_TRAINER, "_load_scaler")
ALREADY_SHARDED = Private(_TRAINER, "is_distributed_loading_by_transformers")
GPU_COUNT = Private("transformers.training_args", "_n_gpu")
GENERATION_HASH = Private("transformers.generation.configuration_utils", "_original_object_hash")
