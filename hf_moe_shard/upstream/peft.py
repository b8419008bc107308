"""PEFT's private names."""

from . import Private

_TUNER, _LORA = "peft.tuners.tuners_utils", "peft.tuners.lora"

CAST_ADAPTER_DTYPE = Private(_TUNER, "_cast_adapter_dtype")
EXPAND_ALL_LINEAR = Private(_TUNER, "_maybe_include_all_linear_layers")
GET_STATE_DICT = Private(_TUNER, "_get_adapter_state_dict")
PREPARE_MODEL = Private(_TUNER, "_prepare_model")
REMAP_STATE_DICT = Private(_TUNER, "_remap_adapter_state_dict_for_load")
CREATE_LAYER = Private(f"{_LORA}.model", "_create_new_module")
CUSTOM_LAYERS = Private(f"{_LORA}.config", "_custom_modules")
CHECK_FORWARD_ARGS = Private(f"{_LORA}.layer", "_check_forward_args")
IN_OUT_FEATURES = Private(f"{_LORA}.layer", "_get_in_out_features")
PARAMETER_NDIM = Private(f"{_LORA}.layer", "_param_ndim")
