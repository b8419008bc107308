"""What a `quantization_config` says: whether it can be read at all, and the few facts that its tensors do not show."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...formats import FP8, GGUF, NF4, NVFP4, Int4, Int8, format_from_dict
from . import packed
from .entries import CheckpointError

_GPTQ = ("gptq", "gptq_v2")
_BITS = (4, 8, 16, 32)
"""16 or 32 marks a layer that was left as floats."""
_ROUNDED = ("auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptqmodel", "auto_round:auto_awq", "auto_round")
_COMPRESSED = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
_MODELOPT = (
    "nvfp4", "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8",
    "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "w8a16", "mixed_precision",
)  # fmt: skip

_ACCEPTED: dict[str, dict[str, tuple]] = {
    packed.METHOD: {},
    "awq": {"bits": (4,), "w_bit": (4,), "version": ("gemm",), "format": ("gemm",), "zero_point": (True,)},
    "gptq": {
        "bits": _BITS, "checkpoint_format": _GPTQ, "format": _GPTQ, "pack_dtype": ("int32",),
        "adapter": (), "rotation": (),
    },
    "auto-round": {
        "bits": _BITS, "packing_format": _ROUNDED, "rotation_config": (), "spinquant_config": (),
        "data_type": ("int", "int_sym", "int_asym", "float", "fp", "bf16", "fp16"),
    },
    "compressed-tensors": {
        "format": (*(f"{kind}-quantized" for kind in _COMPRESSED), "mixed-precision", "dense"),
        "num_bits": _BITS, "transform_config": (),
    },
    "modelopt": {"quant_algo": _MODELOPT},
    "fp8": {"fmt": ("e4m3", "float8_e4m3fn"), "quant_algo": _MODELOPT},
    "fbgemm_fp8": {},
    "mxfp8": {},
    "mxfp4": {},
    "bitsandbytes": {"load_in_8bit": (False,), "bnb_4bit_quant_type": ("nf4",)},
}  # fmt: skip
"""For each method, the values that these settings may have, for the whole model or for any layer, if they are set."""

_NOT_ABOUT_WEIGHTS = ("input_activations", "output_activations", "kv_cache_scheme", "meta")
_SKIP_LISTS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "dynamic", "extra_config")
_NAMED_FORMATS = {"bitsandbytes": NF4(), "nvfp4": NVFP4(), "fp4": GGUF("MXFP4"), "fp8|float": FP8()}
"""Where a config names several, its experts have the first."""


class Scheme(NamedTuple):
    sizes: set[int]
    """How many rows or columns may share a scale."""
    bits: set[int]
    """The widths that integer codes may have."""
    awq_layout: bool
    zeros_minus_one: bool
    """GPTQ's first version stores each zero point less one."""
    ordered: bool
    """GPTQ's activation order."""
    asymmetric: bool
    """Every matrix must have zero points."""


def method_of(settings: dict[str, Any]) -> str:
    # Older releases of ModelOpt do not name themselves.
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    return str(getattr(method, "value", method)).lower()


def check_method(settings: dict[str, Any]) -> None:
    """Refuse, from the config alone, a checkpoint that could not be read exactly."""
    if not settings:
        return
    if (method := method_of(settings)) not in _ACCEPTED:
        raise CheckpointError(
            f"load: the checkpoint is quantized with {method!r}; hf_moe_shard reads float checkpoints, GGUF files and "
            f"{', '.join(_ACCEPTED)}"
        )
    for name, accepted in _ACCEPTED[method].items():
        for value in _values(settings, name):
            if value not in accepted:
                listed = " or ".join(map(repr, accepted)) or "unset"
                raise CheckpointError(f"load: {method} with {name}={value!r} is not supported; it must be {listed}")
    if method == packed.METHOD:
        packed.check_version(settings)


def scheme_of(settings: dict[str, Any]) -> Scheme:
    method, packing = method_of(settings), settings.get("packing_format", _ROUNDED[0])
    named = _values(settings, "group_size", "q_group_size", "weight_block_size", "block_structure")
    sizes = {size for value in named for size in (value if isinstance(value, list | tuple) else [value])}
    layout = packing if method == "auto-round" else method
    return Scheme(
        sizes={size for size in sizes if isinstance(size, int) and size > 0} or {128},
        bits={*_values(settings, "bits", "num_bits")} & {4, 8} or {4},
        awq_layout=layout.endswith("awq"),
        zeros_minus_one=layout.endswith("gptq") and "gptq_v2" not in _values(settings, "checkpoint_format", "format"),
        ordered=any(_values(settings, "desc_act")),
        asymmetric=set(_values(settings, "symmetric")) == {False},
    )


def expected_formats(settings: dict[str, Any]) -> dict[str, Any]:
    """The likely formats of the "experts" and the "dense" layers, for use before any download. Floats are left out."""
    check_method(settings)
    method, names_a_type = method_of(settings), any(_values(settings, "quant_algo", "num_bits"))
    # These two may quantize only the attention cache.
    if not settings or (method in ("modelopt", "compressed-tensors") and not names_a_type):
        return {}
    if method == packed.METHOD:
        groups = sorted(settings["weights"], key=lambda group: len(group["names"]))
        return {"dense" if len(g["shape"]) == 2 else "experts": format_from_dict(g["format"]) for g in groups}
    words = " ".join(map(str, _values(settings, "quant_method", "quant_algo", "format", "type", "expert_dtype")))
    scheme = scheme_of(settings)
    integers = (Int8 if scheme.bits == {8} or "w8a16" in words else Int4)(min(scheme.sizes))
    format = next((format for pattern, format in _NAMED_FORMATS.items() if re.search(pattern, words)), integers)
    if method == "fp8":
        return {"experts": format, "dense": FP8()}
    # Attention is most of the dense weights, and is often left as floats.
    skipped = re.search(r"(attn|mixer)(?![\w.]*(norm|index))", str([*_values(settings, *_SKIP_LISTS)]))
    return {"experts": format} | ({} if skipped or method == "mxfp4" or "mixed" in words else {"dense": format})


def _values(settings: dict[str, Any], *names: str) -> Iterator[Any]:
    """What these settings are set to, at any depth, with strings in lower case."""
    for name, value in settings.items():
        if name in names and value not in (None, {}):
            yield value.lower() if isinstance(value, str) else value
        elif isinstance(value, dict) and name not in _NOT_ABOUT_WEIGHTS:
            yield from _values(value, *names)
