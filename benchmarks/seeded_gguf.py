"""Write a Q4_K_M file of Qwen3-30B-A3B's widths, with seeded random blocks: right for speed and memory, not for text.

python -m benchmarks.seeded_gguf qwen3.gguf 48
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from .harness import GRANITE

HIDDEN, WIDTH, EXPERTS, VOCABULARY, DISTINCT_LAYERS = 2048, 768, 128, 151936, 4
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
# Random layers would drown the tokens, and a few experts would get them all. Quiet ones keep the routing spread.
QUIET = {"attn_norm": 2.0**-13, "ffn_norm": 2.0**-7, "ffn_gate_inp": 2.0**7}


def blocks(random, kind, *shape):
    """Random codes under constant scales, which give values of mean 0 and deviation 0.02."""
    count, size = np.prod(shape) // 256, gguf.GGML_QUANT_SIZES[kind][1]
    data = random.integers(1 << 64, size=count * size // 8, dtype=np.uint64).view(np.uint8).reshape(count, size)
    if kind == Q4_K:
        data[:, :16] = [*np.float16([2**-8, 7.5 * 2**-8]).view(np.uint8), *[1] * 8, *[0x11] * 4]
    else:
        data[:, 192:] = [*[1, 255] * 8, *np.float16([2**-10]).view(np.uint8)]
    return data.reshape(*shape[:-1], -1), kind


def layer(random, wide):
    router = (random.normal(0, 0.02, (EXPERTS, HIDDEN)).astype(np.float32).view(np.uint32) >> 16 << 16).view(np.float32)
    norms = {"attn_norm": HIDDEN, "ffn_norm": HIDDEN, "attn_q_norm": 128, "attn_k_norm": 128}
    floats = {name: np.ones(size, np.float32) for name, size in norms.items()} | {"ffn_gate_inp": router}
    return {name: (values * QUIET.get(name, 1), None) for name, values in floats.items()} | {
        "attn_q": blocks(random, Q4_K, 4096, HIDDEN),
        "attn_k": blocks(random, Q4_K, 512, HIDDEN),
        "attn_v": blocks(random, wide, 512, HIDDEN),
        "attn_output": blocks(random, Q4_K, HIDDEN, 4096),
        "ffn_down_exps": blocks(random, wide, EXPERTS, HIDDEN, WIDTH),
        "ffn_gate_exps": blocks(random, Q4_K, EXPERTS, WIDTH, HIDDEN),
        "ffn_up_exps": blocks(random, Q4_K, EXPERTS, WIDTH, HIDDEN),
    }


def add_settings(writer, layers):
    writer.add_block_count(layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(6144)
    writer.add_head_count(32)
    writer.add_head_count_kv(4)
    writer.add_key_length(128)
    writer.add_value_length(128)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(8)
    writer.add_expert_feed_forward_length(WIDTH)


def add_tokenizer(writer):
    """Granite's, filled up to Qwen3's size."""
    folder = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.txt"]))
    spec = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | added
    tokens = [*sorted(ids, key=ids.get), *(f"[PAD{index}]" for index in range(len(ids), VOCABULARY))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)


def write(path, layers):
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "qwen3moe")
    add_settings(writer, layers)
    add_tokenizer(writer)
    tensors = {
        "token_embd": blocks(random, Q4_K, VOCABULARY, HIDDEN),
        "output": blocks(random, Q6_K, VOCABULARY, HIDDEN),
    }
    tensors["output_norm"] = np.ones(HIDDEN, np.float32), None
    distinct = [layer(random, Q4_K if index % 2 else Q6_K) for index in range(min(layers, DISTINCT_LAYERS))]
    for index in range(layers):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in distinct[index % DISTINCT_LAYERS].items()}
    for name, (data, kind) in tensors.items():
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]))
