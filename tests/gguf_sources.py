"""Tiny checkpoints of every family that GGUF files hold, with the published models' kinds of settings."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.families import tiny_tokenizer


class Source(NamedTuple):
    family: str
    pre: str
    settings: dict
    flags: tuple = ()
    as_f16: tuple = ()
    draft_layer: bool = False
    """The checkpoint has a layer for multi-token prediction."""


_SPECIAL = ["<pad>", "<s>", "</s>", "[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"]
_COMMON = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
_QWEN = {"num_experts": 6, "moe_intermediate_size": 32, "head_dim": 32}
_SHARED = _QWEN | {"shared_expert_intermediate_size": 64}
_HYBRID = _SHARED | {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
_QWEN35 = _HYBRID | {"rope_parameters": _MROPE}
_ROUTED = {"n_routed_experts": 8, "moe_intermediate_size": 32, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
_LATENT = _ROUTED | {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64, "qk_rope_head_dim": 16}
_LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 48}
_GROUPS = {"n_group": 4, "topk_group": 2}
_GPT_OSS = {"num_local_experts": 6, "head_dim": 32, "sliding_window": 8}
_GEMMA4 = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
}
_GRANITE = {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}


def _deepseek_yarn(mscale):
    return {"rope_parameters": _YARN | {"mscale": mscale, "mscale_all_dim": mscale}}


SOURCES = {
    "qwen3.5": Source("qwen3_5_moe_text", "qwen35", _QWEN35, draft_layer=True),
    "qwen3-next": Source("qwen3_next", "qwen2", _HYBRID, ("--no-mtp",)),
    "qwen3": Source("qwen3_moe", "qwen2", _QWEN | {"norm_topk_prob": True, "rope_parameters": _YARN}),
    "qwen2": Source("qwen2_moe", "qwen2", _SHARED | {"head_dim": 16}),
    "gemma4": Source("gemma4_text", "", _GEMMA4),
    "gpt-oss": Source("gpt_oss", "gpt-4o", _GPT_OSS | {"rope_parameters": _YARN | {"truncate": True}}),
    "glm4": Source(
        "glm4_moe", "glm4", _ROUTED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}, draft_layer=True
    ),
    "glm4-lite": Source("glm4_moe_lite", "glm4", _LATENT | {"scoring_func": "sigmoid"}),
    "deepseek-v3": Source(
        "deepseek_v3", "deepseek-v3", _LATENT | _GROUPS | _deepseek_yarn(1.0) | {"scoring_func": "sigmoid"}
    ),
    "deepseek-v2": Source("deepseek_v2", "deepseek-llm", _LATENT | _deepseek_yarn(0.707)),
    "granite": Source("granitemoe", "refact", _GRANITE | {"num_local_experts": 6, "tie_word_embeddings": True}),
    "mixtral": Source("mixtral", "", {"num_local_experts": 6}),
    "olmoe": Source("olmoe", "olmo", {"num_experts": 6, "num_key_value_heads": 4, "rms_norm_eps": 1e-5}),
}
"""One of each family, which llama.cpp can run."""

VARIANTS = {
    "qwen3.5-heads-within-blocks": SOURCES["qwen3.5"]._replace(
        settings=_QWEN35 | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}, flags=("--fuse-gate-up-exps",)
    ),
    "qwen3-next-mixed-types": SOURCES["qwen3-next"]._replace(as_f16=("attn_gate.weight", "ffn_up_exps.weight")),
    "gpt-oss-mxfp4": SOURCES["gpt-oss"]._replace(settings=_GPT_OSS | {"rope_parameters": _YARN | {"truncate": False}}),
    "deepseek-v2-lite-grouped": SOURCES["deepseek-v2"]._replace(
        settings=_LATENT | _GROUPS | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
    ),
}


def _exact_in_q8_0(shape):
    """Multiples of one step, with 127 of them in every run of 32 along either side. bf16 holds these too."""
    codes = (50 * torch.randn(shape)).round().clamp(-127, 127)
    peaks = (torch.arange(shape[-2])[:, None] + torch.arange(shape[-1])) % 16 == 0
    return torch.where(peaks, 127.0 * (codes.sign() + 0.5).sign(), codes) / 512


def write_source(folder, source):
    """A stock checkpoint that loses nothing when it is converted to Q8_0."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        settings = json.loads(json.dumps(_COMMON | source.settings))
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(source.family, **settings))
        for name, tensor in model.state_dict().items():
            if tensor.dim() > 1 and not name.endswith("bias"):
                tensor.copy_(_exact_in_q8_0(tensor.shape))
            else:
                values = torch.zeros_like(tensor) if name.endswith(("A_log", "dt_bias")) else tensor
                tensor.copy_((values + 0.2 * torch.randn_like(tensor)).bfloat16())
    model.save_pretrained(folder)
    _tokenizer(byte_level=bool(source.pre)).save_pretrained(folder)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if source.draft_layer:
        qwen = "qwen" in source.family
        layer, own = ("mtp.layers.0", "mtp") if qwen else ("model.layers.2",) * 2
        join, *norms = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden") if qwen else ("eh_proj", "enorm", "hnorm")
        weights |= {k.replace("model.layers.1", layer): v.clone() for k, v in weights.items() if ".layers.1." in k}
        weights |= {f"{own}.{join}.weight": torch.ones(64, 128)} | {f"{own}.{n}.weight": torch.ones(64) for n in norms}
        save_file(weights, folder / "model.safetensors")
    config |= dict.fromkeys(("mtp_num_hidden_layers", "num_nextn_predict_layers"), int(source.draft_layer))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _tokenizer(byte_level):
    """A token for each byte, spelled as GPT-2 or as SentencePiece does."""
    spelled = bytes_to_unicode().values() if byte_level else [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab"]
    tokens = [*_SPECIAL, *spelled, "ab"]
    tokens += [f"unused{index}" for index in range(len(tokens), _COMMON["vocab_size"])]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")], byte_fallback=not byte_level))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False) if byte_level else None
    backend.decoder = decoders.ByteLevel() if byte_level else decoders.Sequence([decoders.ByteFallback()])
    backend.add_special_tokens(_SPECIAL)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny_tokenizer().chat_template, **special)
