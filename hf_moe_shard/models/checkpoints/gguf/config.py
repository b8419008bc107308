"""A model's config, from a GGUF file's metadata."""

import dataclasses
from collections.abc import Callable
from typing import Any

from transformers import CONFIG_MAPPING

from ..entries import CheckpointError
from .file import Header

_REQUIRED: Any = object()
_FIELDS: dict[str, tuple[str, Any]] = {
    "hidden_size": ("embedding_length", _REQUIRED),
    "num_attention_heads": ("attention.head_count", _REQUIRED),
    "max_position_embeddings": ("context_length", _REQUIRED),
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", _REQUIRED),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), ("expert_count", _REQUIRED)),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), ("expert_used_count", _REQUIRED)),
    "intermediate_size": ("feed_forward_length", None),
    "moe_intermediate_size": ("expert_feed_forward_length", _REQUIRED),
    "shared_expert_intermediate_size": ("expert_shared_feed_forward_length", _REQUIRED),
    "n_shared_experts": ("expert_shared_count", _REQUIRED),
    "first_k_dense_replace": ("leading_dense_block_count", 0),
    "routed_scaling_factor": ("expert_weights_scale", 1.0),
    "n_group": ("expert_group_count", 1),
    "topk_group": ("expert_group_used_count", 1),
    "linear_conv_kernel_dim": ("ssm.conv_kernel", _REQUIRED),
    "linear_key_head_dim": ("ssm.state_size", _REQUIRED),
    "linear_num_key_heads": ("ssm.group_count", _REQUIRED),
    "linear_num_value_heads": ("ssm.time_step_rank", _REQUIRED),
    "kv_lora_rank": ("attention.kv_lora_rank", _REQUIRED),
    "qk_rope_head_dim": ("rope.dimension_count", _REQUIRED),
    "logits_scaling": ("logit_scale", _REQUIRED),
    "embedding_multiplier": ("embedding_scale", 1.0),
    "residual_multiplier": ("residual_scale", 1.0),
    "final_logit_softcapping": ("final_logit_softcapping", None),
    "clip_qkv": ("attention.clamp_kqv", None),
}
"""The key and default of each field. A family takes those that its config class has, unless it sets them itself."""

_NEUTRAL: dict[str, tuple] = {
    "attention.causal": (True,),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_gating_func"), (0, 1)),
}
"""The values at which a key that no field takes changes nothing. For any other key, that is zero."""
_UNNEEDED = ("vocab_size", "feed_forward_length", "rope.scaling.finetuned", "rope.scaling.original_context_length")
"""Endings of keys that only describe the model, or repeat the shape of a tensor."""

_SOFTMAX, _SIGMOID = 1, 2
_TURN_ENDS = ("<turn|>", "<|tool_response>", "<|return|>", "<|call|>")
"""Gemma 4 and gpt-oss end a turn in more ways than the metadata has keys for."""


class _Metadata:
    """An architecture's keys. It remembers which were asked for, so that the rest can be refused."""

    def __init__(self, header: Header) -> None:
        self.header, self.prefix = header, f"{header.metadata['general.architecture']}."
        # Files with keys under `prism.` hold rotated weights.
        self.unread = {key: value for key, value in header.metadata.items() if key.startswith((self.prefix, "prism."))}
        self.layers = self.get("block_count") - self.get("nextn_predict_layers", 0)
        self.heads = self.get("attention.head_count")
        self.head_dim = self.get("attention.key_length", self.get("embedding_length") // self.heads)

    def get(self, key: str, default: Any = _REQUIRED, kind: Any = int | float) -> Any:
        """As in llama.cpp, zero stands for the default."""
        self.unread.pop(name := self.prefix + key, None)
        value = self.header.metadata.get(name)
        valid = value and isinstance(value, kind) and (isinstance(value, list | str) or value > 0)
        if not valid and (value or default is _REQUIRED):
            raise CheckpointError(f"load: the GGUF file's {name} cannot be {value!r:.60}")
        return value or default

    def expect(self, key: str, *values: Any) -> Any:
        """The key's value, which must be one of these. The first is its default."""
        if (value := self.get(key, values[0], type(values[0]))) not in values:
            raise CheckpointError(f"load: the GGUF file's {self.prefix}{key} must be in {values}, and is {value!r:.60}")
        return value

    def per_layer(self, key: str, default: Any = _REQUIRED) -> list:
        values = self.get(key, default, list | int)
        if isinstance(values, list) and len(values) < self.layers:
            raise CheckpointError(f"load: the GGUF file's {self.prefix}{key} lacks a value for some layers")
        return values[: self.layers] if isinstance(values, list) else [values] * self.layers

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.tensors)

    def refuse_unread(self) -> None:
        for name, value in self.unread.items():
            if value not in _NEUTRAL.get(name.removeprefix(self.prefix), (0,)) and not name.endswith(_UNNEEDED):
                raise CheckpointError(f"load: the GGUF file's {name} = {value!r:.60} is not supported")


def _rope(file: _Metadata, truncate: bool = True) -> dict[str, Any]:
    kind, factor = file.expect("rope.scaling.type", "linear", "yarn", "none"), file.get("rope.scaling.factor", 1.0)
    rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", 10000.0)}
    yarn = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attention_factor": "attn_factor"}
    yarn = {field: value for field, key in yarn.items() if (value := file.get(f"rope.scaling.yarn_{key}", None))}
    yarn["truncate"] = file.unread.pop(f"{file.prefix}rope.scaling.yarn_truncate", truncate)
    if kind != "none" and factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope |= yarn | {"original_max_position_embeddings": file.get("rope.scaling.original_context_length")}
    return rope


def _attention(file: _Metadata, partial_rotary: bool = False, truncate: bool = True) -> dict[str, Any]:
    """Grouped-query attention that is alike in every layer."""
    file.expect("attention.value_length", file.head_dim)
    rope = _rope(file, truncate)
    if partial_rotary:
        rope["partial_rotary_factor"] = file.get("rope.dimension_count", file.head_dim) / file.head_dim
    else:
        file.expect("rope.dimension_count", file.head_dim)
    key_heads = file.get("attention.head_count_kv", file.heads)
    return {"head_dim": file.head_dim, "num_key_value_heads": key_heads, "rope_parameters": rope}


def _qwen2(file: _Metadata) -> dict[str, Any]:
    width = file.get("feed_forward_length")
    return _attention(file) | {
        "moe_intermediate_size": file.get("expert_feed_forward_length", width // file.get("expert_used_count")),
        "shared_expert_intermediate_size": file.get("expert_shared_feed_forward_length", width),
    }


def _gated_delta_net(file: _Metadata) -> dict[str, Any]:
    interval = file.get("full_attention_interval", 4)
    linear = file.per_layer("attention.recurrent_layers", [(layer + 1) % interval for layer in range(file.layers)])
    settings = _attention(file, partial_rotary=True)
    if sections := file.get("rope.dimension_sections", None, list):
        settings["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    return settings | {
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in linear],
        "linear_value_head_dim": file.get("ssm.inner_size") // file.get("ssm.time_step_rank"),
    }


def _gemma4(file: _Metadata) -> dict[str, Any]:
    """Sliding and full layers differ in their heads and their rotation."""
    sliding, head_dim = file.per_layer("attention.sliding_window_pattern"), file.get("attention.key_length_swa")
    for key in ("attention.value_length", "rope.dimension_count"):
        file.expect(key, file.head_dim)
        file.expect(f"{key}_swa", head_dim)
    key_heads = file.per_layer("attention.head_count_kv")
    full = [layer for layer, slides in enumerate(sliding) if not slides]
    if sliding[-1]:
        raise CheckpointError("load: the GGUF file's attention.sliding_window_pattern must end with a full layer")
    # llama.cpp stops a pair of channels from rotating by dividing its frequency by 1e30.
    stored = file.header.tensors.get("rope_freqs.weight")
    divisors = stored.data.view("f4").tolist() if stored and stored.type == "F32" else []
    rotated = divisors.count(1)
    if len(divisors) != file.head_dim // 2 or min(divisors[rotated:], default=1e30) < 1e29:
        raise CheckpointError("load: the GGUF file's rope_freqs.weight is missing, or is not Gemma 4's")
    proportional = {"rope_type": "proportional", "partial_rotary_factor": rotated / len(divisors)}
    return {
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "head_dim": head_dim,
        "num_key_value_heads": key_heads[0],
        "per_layer_config": {i: {"head_dim": file.head_dim, "num_key_value_heads": key_heads[i]} for i in full},
        "attention_k_eq_v": not any(file.has(f"blk.{layer}.attn_v.weight") for layer in full),
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "sliding_window": file.get("attention.sliding_window"),
        "rope_parameters": {
            "full_attention": proportional | {"rope_theta": file.get("rope.freq_base")},
            "sliding_attention": {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10000.0)},
        },
    }


def _sigmoid_router(file: _Metadata) -> dict[str, Any]:
    file.expect("expert_gating_func", _SIGMOID)
    return {"norm_topk_prob": file.get("expert_weights_norm", False)}


def _deepseek2(file: _Metadata) -> dict[str, Any]:
    """Latent attention. Three families share this architecture, and differ in their routers."""
    rope = _rope(file)
    if (mscale := file.get("rope.scaling.yarn_log_multiplier", 0)) and rope["rope_type"] == "yarn":
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * mscale, 6))
    # In a file with `kv_b` split in two, the keys without `_mla` describe llama.cpp's cache, not the model's heads.
    file.expect("attention.head_count_kv", 1, file.heads)
    settings = {
        "rope_parameters": rope,
        "num_key_value_heads": file.heads,
        "q_lora_rank": file.get("attention.q_lora_rank", None),
        "qk_nope_head_dim": file.get("attention.key_length_mla", file.head_dim) - file.get("rope.dimension_count"),
        "v_head_dim": file.get("attention.value_length_mla", file.get("attention.value_length")),
    }
    if not file.has("exp_probs_b.bias"):
        file.expect("expert_gating_func", _SOFTMAX)
        method = "group_limited_greedy" if file.get("expert_group_count", 1) > 1 else "greedy"
        return settings | {"model_type": "deepseek_v2", "topk_method": method}
    if file.header.metadata.get("tokenizer.ggml.pre") == "glm4":
        dense = file.get("leading_dense_block_count", 0)
        kinds = ["dense" if layer < dense else "sparse" for layer in range(file.layers)]
        settings |= {"model_type": "glm4_moe_lite", "mlp_layer_types": kinds}
    return settings | _sigmoid_router(file)


def _gpt_oss(file: _Metadata) -> dict[str, Any]:
    # The first files of gpt-oss predate the key that says its YaRN range is not rounded.
    return _attention(file, truncate=False) | {"sliding_window": file.get("attention.sliding_window")}


def _granite(file: _Metadata) -> dict[str, Any]:
    return _attention(file) | {"attention_multiplier": file.get("attention.scale", file.head_dim**-0.5)}


ARCHITECTURES: dict[str, tuple[str, Callable[[_Metadata], dict[str, Any]]]] = {
    "qwen35moe": ("qwen3_5_moe_text", _gated_delta_net),
    "qwen3next": ("qwen3_next", _gated_delta_net),
    "qwen3moe": ("qwen3_moe", lambda file: _attention(file) | {"norm_topk_prob": True}),
    "qwen2moe": ("qwen2_moe", _qwen2),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "glm4moe": ("glm4_moe", lambda file: _attention(file, partial_rotary=True) | _sigmoid_router(file)),
    "deepseek2": ("deepseek_v3", _deepseek2),
    "granitemoe": ("granitemoe", _granite),
    "llama": ("mixtral", _attention),
    "olmoe": ("olmoe", _attention),
}
"""By llama.cpp's name: Transformers' model type, and the settings that are more than a key's value."""


def read_config(header: Header) -> Any:
    architecture = header.metadata.get("general.architecture")
    if architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"load: the GGUF architecture {architecture!r} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    (family, own_settings), file = ARCHITECTURES[architecture], _Metadata(header)
    has_layers = 0 < file.layers <= file.get("block_count") <= len(header.tensors)
    if file.get("expert_count") < file.get("expert_used_count") or not has_layers:
        raise CheckpointError("load: the GGUF file's expert_used_count or block_count is more than it holds")
    if "token_embd.weight" not in header.tensors:
        raise CheckpointError("load: the GGUF file is missing token_embd.weight")
    settings = own_settings(file) | _special_tokens(header.metadata)
    settings |= {"vocab_size": header.tensors["token_embd.weight"].shape[0], "num_hidden_layers": file.layers}
    config_class = CONFIG_MAPPING[settings.pop("model_type", family)]
    fields = {field.name for field in dataclasses.fields(config_class)} - settings.keys()
    found = {field: file.get(*source) for field, source in _FIELDS.items() if field in fields}
    file.refuse_unread()
    found |= {"attention_bias": file.has("attn_q.bias"), "use_qk_norm": file.has("attn_q_norm.weight")}
    settings["tie_word_embeddings"] = "output.weight" not in header.tensors
    return config_class(**settings, **{key: found[key] for key in fields if found.get(key) is not None})


def _special_tokens(metadata: dict[str, Any]) -> dict[str, Any]:
    bos, *ends = (metadata.get(f"tokenizer.ggml.{token}_token_id") for token in ("bos", "eos", "eot", "eom"))
    ends += [index for index, token in enumerate(metadata.get("tokenizer.ggml.tokens", ())) if token in _TURN_ENDS]
    ends = [token for token in dict.fromkeys(ends) if token is not None] or [None]
    return {"pad_token_id": None, "bos_token_id": bos, "eos_token_id": ends if len(ends) > 1 else ends[0]}
