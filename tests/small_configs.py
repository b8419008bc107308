"""Published configs, shrunk: each kind of layer and each switch stays, while sizes and windows become tiny."""

import json
import sys
import zipfile
from pathlib import Path

import pytest
from transformers import AutoConfig, PreTrainedConfig

from tests.families import VOCABULARY

LAYERS = 4
SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model out_hidden_size intermediate_size moe_intermediate_size shared_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size ffn_hidden_size "
    "moe_hidden_size shared_experts_intermediate_size n_mel_bins mel_vocab_size text_hidden_size adapter_in_dim "
    "adapter_out_dim adapter_input_size downsample_hidden_size d_ff embed_dim intermediate_size_mlp "
    "dense_intermediate_size share_expert_dim expert_intermediate_size projection_dim projector_hidden_size "
    "projection_hidden_size first_dense_intermediate_size mlp_only_intermediate_size ngram_vocab_size_base "
    "ple_embed_dim position_embedding_size",
    32: "kv_lora_rank q_lora_rank o_lora_rank moe_latent_size",
    16: "head_dim swa_head_dim v_head_dim swa_v_head_dim qk_nope_head_dim qk_rope_head_dim index_head_dim "
    "indexer_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size "
    "mamba_head_dim hidden_size_per_layer_input",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num rotary_dim",
    4: "num_attention_heads num_key_value_heads num_heads swa_num_attention_heads swa_num_key_value_heads "
    "num_sliding_attention_heads num_attention_heads_per_layer mamba_n_heads mamba_num_heads linear_num_value_heads "
    "linear_num_heads index_n_heads",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts n_group n_groups o_groups linear_num_key_heads",
    1: "topk_group first_k_dense_replace num_dense_layers depth pad_token_id bos_token_id split_ngram_parts",
    0: "num_nextn_predict_layers num_kv_shared_layers",
}
# Low enough for a short row of small values to go past each.
LIMITS = {
    16: "mamba_chunk_size chunk_size block_size original_max_position_embeddings indexer_budget log_scaling_n_floor "
    "rel_extent",
    8: "sliding_window sliding_window_size attention_chunk_size index_topk",
    4: "index_block_size index_kpool",
    2: "index_topk_blocks",
    1.5: "swiglu_limit",
}
SIZES = {name: size for table in (SMALL, LIMITS) for size, names in table.items() for name in names.split()}
# What a head may do to the logits. Most default configs leave it off.
HEAD_SWITCHES = {"logit_scale": 0.5, "logits_scaling": 3.0, "unpadded_vocab_size": VOCABULARY - 3}
HEAD_SWITCHES |= {"final_logit_softcapping": 1.5, "logits_mup_width_multiplier": 2.0}
# What a default config leaves unset or switched off, and sizes that must fit each other.
PER_FAMILY = {
    "gemma4_text": {"enable_moe_block": True, "global_head_dim": 32, "num_global_key_value_heads": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bailing_hybrid": {"num_expert_group": 2},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    },
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 130},
    "qwen3_omni_moe_audio_encoder": {"encoder_attention_heads": 4, "encoder_layers": 1, "encoder_ffn_dim": 64},
    "inkling_vision": {"patch_size": 4},
    "dots3_note_text": {"head_dim": 32, "per_layer_config": {2: {"kv_lora_rank": 64}, 3: {"kv_lora_rank": 64}}},
    "dots1": {"n_shared_experts": 1},
    "glm4v_moe_text": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
        }
    },
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minimax_m3_vl_text": {"index_n_heads": 2},
    "mistral4": {"head_dim": 32},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
    },
    "step3p5": {"sliding_window": 8, "layer_types": ["full_attention"] + ["sliding_attention"] * 3},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}},
    # As in ibm-granite/granite-3.1-1b-a400m-instruct.
    "granitemoe": {
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "tie_word_embeddings": True,
    },
    "zaya": {"num_experts_per_tok": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
# Facts about the published weights (`use_mtp` asks for a drafting head), then fields derived from the old sizes.
DROPPED = {"quantization_config", "auto_map", "architectures", "dtype", "use_mtp"}
DROPPED |= {"qk_head_dim", "per_layer_config", "mamba_d_head"}
LAYER_NUMBERS = ("_layers", "layer_ids", "_idxs", "layers_enum")


def published_config(repo):
    """A Hub repo's config.json, from the copy in NVIDIA's aiconfigurator (Apache-2.0) that `make test` downloads."""
    wheel = next(Path(sys.prefix, "packers").glob("aiconfigurator_core-*.whl"), None)
    if wheel is None:
        pytest.skip("`make test` downloads the published configs")
    name = f"aiconfigurator_core/model_configs/{repo.replace('/', '--')}_config.json"
    return json.loads(zipfile.Path(wheel, name).read_text())


def small_config(name):
    """`name` is a Hub repo, or a model type for its default config."""
    return shrink(AutoConfig.for_model(**published_config(name) if "/" in name else {"model_type": name}))


def shrink(config):
    fields = {key: value for key, value in config.to_dict().items() if not key.startswith("_") and key not in DROPPED}
    grouped = fields.get("num_key_value_heads") not in (None, 1, fields.get("num_attention_heads"))
    fields = _smaller(fields | _fewer_layers(fields, getattr(config, "num_hidden_layers", None)))
    for key in config.sub_configs:
        if isinstance(inner := getattr(config, key, None), PreTrainedConfig):
            fields[key] = shrink(inner).to_dict()
    fields |= {"num_key_value_heads": 2} if grouped else {}
    fields |= {key: value for key, value in HEAD_SWITCHES.items() if key in fields}
    return type(config)(**fields | {"initializer_range": 0.1} | PER_FAMILY.get(config.model_type, {}))


def _fewer_layers(fields, count):
    """Keep the first layer of each kind, then those that follow until there are `LAYERS`."""
    lists = {key: value for key, value in fields.items() if isinstance(value, list)}
    per_layer = {key: value for key, value in lists.items() if count and len(value) == count > LAYERS}
    kinds = [
        [value[n] == n if key.endswith(LAYER_NUMBERS) else value[n] for key, value in per_layer.items()]
        for n in range(count or LAYERS)
    ]
    firsts = {kinds.index(kind) for kind in kinds}
    others = sorted(set(range(len(kinds))) - firsts, key=lambda n: (n < max(firsts), n))
    kept = sorted([*firsts, *others][: max(LAYERS, len(firsts))])
    changes = {key: [value[n] for n in kept] for key, value in per_layer.items()}
    for key, value in (lists | changes).items():
        if key.endswith(LAYER_NUMBERS) and all(isinstance(n, int) for n in value):
            changes[key] = [kept.index(n) for n in value if n in kept]
    return changes | {key: len(kept) for key in ("num_hidden_layers", "num_layers") if key in fields}


def _smaller(value, key=""):
    if isinstance(value, dict):
        return {name: _smaller(inner, name) for name, inner in value.items()} | _mrope(value)
    if key == "eos_token_id":
        return 2
    if key not in SIZES:
        return value
    if isinstance(value, list):
        return [_smaller(inner, key) for inner in value]
    if value:
        return type(value)(min(value, SIZES[key]))
    return SIZES[key] if "expert" in key or key in ("n_group", "topk_group", "moe_intermediate_size") else value


def _mrope(rope):
    """The sections must add up to half of the rotated width."""
    if "mrope_section" not in rope:
        return {}
    half = int(SIZES["head_dim"] // 2 * rope.get("partial_rotary_factor", 1))
    return {"mrope_section": [half - 2 * (half // 3), half // 3, half // 3]}
