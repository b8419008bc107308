"""Tiny GGUF files, written with the gguf package's own writer and name map."""

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.families import tiny_tokenizer
from tests.packers import write_pair
from tests.weights import ggml_blocks

ARCHITECTURES = {
    "qwen3_moe": "qwen3moe",
    "qwen2_moe": "qwen2moe",
    "granitemoe": "granitemoe",
    "mixtral": "llama",
    "olmoe": "olmoe",
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
MIX = {"token_embd": "Q6_K", "attn_v": "Q6_K", "ffn_down_exps": "Q5_K", "attn_k": "Q8_0", "attn_output": "F16"}


def wide(family):
    """Changes that make a tiny model's rows whole blocks."""
    qwen2 = {"shared_expert_intermediate_size": 256, "mlp_only_layers": None, "num_hidden_layers": 2}
    return (
        WIDE
        | ({"moe_intermediate_size": 256, "head_dim": 64} if "qwen" in family else {})
        | (qwen2 if family == "qwen2_moe" else {})
    )


def _describe(writer, config, leave_out):
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    facts = {
        "block_count": config.num_hidden_layers,
        "context_length": 512,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "key_length": head,
        "value_length": head,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "layer_norm_rms_eps": config.rms_norm_eps,
        "expert_count": getattr(config, "num_local_experts", None) or config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "logit_scale": getattr(config, "logits_scaling", None),
        "attention_scale": getattr(config, "attention_multiplier", None),
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "default",
        "token_list": ["<pad>", "<s>", "</s>", "ab", *map(bytes_to_unicode().get, range(config.vocab_size - 4))],
        "token_types": [3] * 3 + [1] * (config.vocab_size - 3),
        "token_merges": ["a b"],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "chat_template": tiny_tokenizer().chat_template,
        "vocab_size": config.vocab_size,
    }
    for key, value in facts.items():
        if value is not None and key != leave_out:
            getattr(writer, f"add_{key}")(value)


def _interleaved(rows, heads):
    return rows.reshape(heads, 2, -1, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)


def write_gguf(source, folder, types=None, default="Q4_K", leave_out=None, architecture=None, **splitting):
    """Random blocks in `folder/model.gguf`. Returns a stock checkpoint of the values that gguf decodes from them."""
    config, weights = AutoConfig.from_pretrained(source), load_file(f"{source}/model.safetensors")
    name = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[name], config.num_hidden_layers)
    folder.mkdir(exist_ok=True)
    writer, stacks = gguf.GGUFWriter(folder / "model.gguf", architecture or name, **splitting), {}
    _describe(writer, config, leave_out)
    for key, weight in weights.items():
        if "input_linear" in key:
            parts = {
                key.replace("input_linear", f"experts.{w}"): half
                for w, half in zip(("w1", "w3"), weight.chunk(2, 1), strict=True)
            }
        else:
            parts = {".".join(part for i, part in enumerate(key.split(".")) if i < 3 or not part.isdigit()): weight}
        for part, values in parts.items():
            stacks.setdefault(names.get_name(part, (".weight", ".bias")), []).append(values)
    for tensor, members in sorted(stacks.items()):
        part, shape = (
            tensor.split(".")[-2],
            members[0].shape if len(members) == 1 else (len(members), *members[0].shape),
        )
        if len(shape) == 1 or "gate_inp" in part:
            writer.add_tensor(tensor, members[0].squeeze(0).numpy())
            continue
        kind = gguf.GGMLQuantizationType[(MIX if types is None else types).get(part, default)]
        blocks = ggml_blocks(kind.name, *shape).numpy()
        for member, values in zip(
            members, gguf.dequantize(blocks, kind).reshape(len(members), *members[0].shape), strict=True
        ):
            member.copy_(torch.from_numpy(values))
        if name in ("llama", "granitemoe") and part in ("attn_q", "attn_k"):
            blocks = _interleaved(
                blocks, config.num_attention_heads if part == "attn_q" else config.num_key_value_heads
            )
        writer.add_tensor(tensor, np.ascontiguousarray(blocks), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return write_pair(source, folder / "stock", {}, weights, {})[1]
