"""A model's config and tokenizer, from a GGUF file's metadata."""

from typing import Any

from tokenizers import pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from ..entries import CheckpointError
from .file import Header

FAMILIES = {
    "qwen3moe": "qwen3_moe",
    "qwen2moe": "qwen2_moe",
    "granitemoe": "granitemoe",
    "llama": "mixtral",
    "olmoe": "olmoe",
}

_REQUIRED: Any = object()
_LIKE_GPT2 = (None, "default", "gpt-2", "olmo", "mpt")
_SINGLE_DIGITS = ("refact", "starcoder", "smollm")


def family_of(header: Header) -> str:
    architecture = header.metadata.get("general.architecture")
    if architecture not in FAMILIES:
        raise CheckpointError(
            f"load: the GGUF architecture {architecture!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[architecture]


def read_config(header: Header) -> Any:
    family, metadata = family_of(header), header.metadata

    def get(key: str, default: Any = _REQUIRED) -> Any:
        name = f"{metadata['general.architecture']}.{key}"
        value = metadata.get(name, default)
        if value is _REQUIRED or (default is _REQUIRED and not (isinstance(value, int | float) and value > 0)):
            raise CheckpointError(f"load: the GGUF file needs a positive {name}, and has {metadata.get(name)!r:.60}")
        return value

    experts, chosen = get("expert_count"), get("expert_used_count")
    hidden, heads, layers = get("embedding_length"), get("attention.head_count"), get("block_count")
    if "token_embd.weight" not in header.tensors:
        raise CheckpointError("load: the GGUF file is missing token_embd.weight")
    if chosen > experts or layers > len(header.tensors):
        raise CheckpointError("load: the GGUF file's expert_used_count or block_count is more than it holds")
    head_dim = get("attention.key_length", hidden // heads)
    if get("rope.dimension_count", head_dim) != head_dim or get("attention.value_length", head_dim) != head_dim:
        raise CheckpointError("load: rope.dimension_count and attention.value_length must equal the GGUF's key length")
    settings = {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "intermediate_size": get("feed_forward_length", 4 * hidden),
        "max_position_embeddings": get("context_length"),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(get),
        "num_experts" if family in ("qwen3_moe", "qwen2_moe", "olmoe") else "num_local_experts": experts,
        "num_experts_per_tok": chosen,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "pad_token_id": None,
        **{f"{token}_token_id": metadata.get(f"tokenizer.ggml.{token}_token_id") for token in ("bos", "eos")},
    }
    if (turn_end := metadata.get("tokenizer.ggml.eot_token_id")) not in (None, settings["eos_token_id"]):
        settings["eos_token_id"] = [token for token in (settings["eos_token_id"], turn_end) if token is not None]
    if family == "qwen3_moe":
        settings |= {"moe_intermediate_size": get("expert_feed_forward_length"), "norm_topk_prob": True}
    elif family == "qwen2_moe":
        width = settings["intermediate_size"]
        settings["moe_intermediate_size"] = get("expert_feed_forward_length", width // chosen)
        settings["shared_expert_intermediate_size"] = get("expert_shared_feed_forward_length", width)
    elif family == "granitemoe":
        settings["logits_scaling"] = get("logit_scale")
        settings["attention_multiplier"] = get("attention.scale", 0) or head_dim**-0.5
        settings |= {f"{part}_multiplier": get(f"{part}_scale", 0) or 1.0 for part in ("embedding", "residual")}
    elif family == "olmoe":
        settings["clip_qkv"] = get("attention.clamp_kqv", None) or None
    if family in ("qwen3_moe", "granitemoe", "olmoe"):
        settings["attention_bias"] = "blk.0.attn_q.bias" in header.tensors
    return AutoConfig.for_model(family, **settings)


def _rope(get: Any) -> dict[str, Any]:
    kind, factor = get("rope.scaling.type", "linear"), get("rope.scaling.factor", 0) or 1.0
    plain = {"rope_type": "default", "rope_theta": get("rope.freq_base", 10000.0)}
    if get("rope.scaling.attn_factor", 1) != 1:
        raise CheckpointError("load: a GGUF file's rope.scaling.attn_factor other than 1 is not supported")
    if kind == "none" or factor == 1:
        return plain
    if kind not in ("linear", "yarn"):
        raise CheckpointError(f"load: the GGUF file's rope.scaling.type {kind!r} is not supported")
    scaled = plain | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaled["original_max_position_embeddings"] = get("rope.scaling.original_context_length")
        scaled |= {key: value for key in ("beta_fast", "beta_slow") if (value := get(f"rope.scaling.yarn_{key}", 0))}
    return scaled


def read_tokenizer(header: Header) -> PreTrainedTokenizerFast:
    """Transformers' converter does the work. It lacks Granite's way of splitting text, and ignores ways it lacks."""
    from transformers.integrations.gguf import gguf_tokenizer_mapping as stock

    metadata = header.metadata
    fields, options = (
        {name: metadata[f"tokenizer.{key}"] for key, name in names.items() if f"tokenizer.{key}" in metadata}
        for names in stock.GGUF_TOKENIZER_MAPPING.values()
    )
    split = fields.get("pre_tokenizer_type")
    if "tokens" not in fields:
        raise CheckpointError("load: the GGUF file has no tokenizer")
    if fields["tokenizer_type"] == "gpt2" and split not in (
        *stock.GGUF_PRE_TOKENIZER_SPLITS,
        *_LIKE_GPT2,
        *_SINGLE_DIGITS,
    ):
        raise CheckpointError(f"load: the GGUF file's pre-tokenizer {split!r} is not supported")
    backend, _ = stock.convert_gguf_tokenizer(metadata["general.architecture"], fields)
    if split in _SINGLE_DIGITS:
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    special = {
        f"{t}_token": fields["tokens"][fields[f"{t}_token_id"]]
        for t in ("bos", "eos", "unk", "pad")
        if f"{t}_token_id" in fields
    }
    options.setdefault("add_bos_token", fields["tokenizer_type"] == "llama")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special, **options)
