"""Tiny replicas of published quantized checkpoints, each with the `quantization_config` of the real one."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests import sweep
from tests.families import load, load_stock, logits_of
from tests.packers import PACKERS, block_fp8, modelopt_fp8, modelopt_nvfp4, quantize_layers
from tests.small_configs import PER_FAMILY, published_config

EXPERTS, STACKS = r"\.experts\.\d+\.\w+\.weight$", r"\.experts\.\w+_proj$"
BLOCKS = {"weight_block_size": [16, 32]}
per_tensor_fp8 = modelopt_fp8(torch.squeeze)


def with_cache_scale(pack):
    def packed(weight):
        tensors, values = pack(weight)
        return tensors | {".k_scale": torch.ones(())}, values

    return packed


def stacked(pack, spell=lambda end: end.removeprefix(".weight"), turned=False):
    """A stack packed an expert at a time. A `turned` one is `[E, K, N]`, and its groups still run along K."""

    def packed(stack):
        parts, values = zip(*(pack((matrix.T if turned else matrix).contiguous()) for matrix in stack), strict=True)
        tensors = {spell(end): torch.stack([part[end] for part in parts]) for end in parts[0]} | {
            None: torch.stack(values)
        }
        tensors = {end: value.mT if turned and value.dim() == 3 else value for end, value in tensors.items()}
        return tensors, tensors.pop(None)

    return packed


def modelopt_stack(end):
    return "" if end == ".weight" else end.replace(".", "_")


def deepseek_v4(fp4):
    """Seeded codes, with the values that Transformers decodes from them."""

    def pack(weight):
        (outputs, inputs), height = weight.shape, 1 if fp4 else 16
        codes = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
        codes = codes if fp4 else (weight * 40).to(torch.float8_e4m3fn)
        scales = torch.randint(120, 123, (outputs // height, inputs // 32), dtype=torch.uint8).view(
            torch.float8_e8m0fnu
        )
        return {".weight": codes, ".scale": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)

    return pack


def assert_like_stock(packed, decoded, auto):
    ours = load(packed)
    assert {p.dtype for name, p in ours.named_parameters() if name.endswith(("s.down_proj", "up_proj"))} == {
        torch.uint8
    }
    torch.testing.assert_close(logits_of(ours), logits_of(load_stock(decoded, auto=auto)), rtol=1e-3, atol=1e-4)


def settings_of(repo):
    config = published_config(repo)
    return config.get("quantization_config") or config["text_config"]["quantization_config"]


V4_DENSE = r"(attn\.(wq_[ab]|wkv|wo_[ab])|shared_experts\.w\d)\.weight$"
LAYOUTS = {
    "MiniMaxAI/MiniMax-M2.7": ({EXPERTS + r"|_proj\.weight$": block_fp8}, BLOCKS),
    "deepseek-ai/DeepSeek-V4-Flash": ({EXPERTS: deepseek_v4(fp4=True), V4_DENSE: deepseek_v4(fp4=False)}, BLOCKS),
    "nvidia/DeepSeek-V4-Flash-NVFP4": ({EXPERTS: modelopt_nvfp4, V4_DENSE: deepseek_v4(fp4=False)}, BLOCKS),
    "nvidia/Qwen3.6-35B-A3B-NVFP4": (
        {
            EXPERTS + r"|shared_expert\.|lm_head": modelopt_nvfp4,
            r"self_attn\.k_proj": with_cache_scale(per_tensor_fp8),
            r"attn\.(in_proj_(qkv|z)|\w+_proj)\.weight": per_tensor_fp8,
        },
        {},
    ),
    "moonshotai/Kimi-K2.5": ({EXPERTS: lambda weight: PACKERS["compressed-symmetric"]()[0](weight)}, {}),
    "stepfun-ai/Step-3.7-Flash-FP8": ({r"\.moe\.\w+_proj\.weight$": stacked(block_fp8, str)}, BLOCKS),
}


@pytest.mark.parametrize("repo", LAYOUTS)
def test_as_published(repo, tmp_path):
    (packers, changes), auto = LAYOUTS[repo], sweep.write_stock("step3p7" if "Step" in repo else repo, tmp_path / "m")
    assert_like_stock(*quantize_layers(tmp_path / "m", tmp_path, packers, settings_of(repo) | changes), auto)


def test_a_format_that_only_modelopts_own_file_names(tmp_path):
    auto = sweep.write_stock("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", tmp_path / "m")
    packers = {r"(up|down|in|out)_proj\.weight$": modelopt_nvfp4}
    packed, decoded = quantize_layers(tmp_path / "m", tmp_path, packers, None)
    with pytest.raises(ValueError, match="do not match the model"):
        load(packed)
    described = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (packed / "hf_quant_config.json").write_text(json.dumps(described))
    assert_like_stock(packed, decoded, auto)


def test_experts_one_by_one_in_a_family_that_stacks_them(tmp_path):
    repo = "nvidia/Gemma-4-26B-A4B-NVFP4"
    auto, tensors = sweep.write_stock(repo, tmp_path / "m"), load_file(tmp_path / "m" / "model.safetensors")
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    packed, decoded = quantize_layers(tmp_path / "m", tmp_path, {}, settings_of(repo))
    split = {name: value for name, value in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - split.keys():
        layer, _, matrix = name.rpartition(".")
        tensors[name] = tensors[name].clone()
        for expert, weight in enumerate(tensors[name]):
            for part, rows in zip(parts[matrix], weight.chunk(len(parts[matrix])), strict=True):
                found, rows[:] = modelopt_nvfp4(rows)
                split |= {f"{layer}.{expert}.{part}{end}": value for end, value in found.items()}
    save_file(split, packed / "model.safetensors")
    save_file(tensors, decoded / "model.safetensors")
    assert_like_stock(packed, decoded, auto)

    # Saved as floats, it is a checkpoint that stock Transformers reads.
    load(packed, auto=AutoModelForImageTextToText, expert_format="float").save_pretrained(tmp_path / "floats")
    assert load_file(tmp_path / "floats" / "model.safetensors").keys() == tensors.keys()


@pytest.mark.parametrize(
    "pack",
    [
        stacked(modelopt_nvfp4, modelopt_stack, turned=True),
        stacked(modelopt_fp8(torch.squeeze, axis=0), modelopt_stack, turned=True),
        stacked(block_fp8, turned=True),
    ],
    ids=["nvfp4", "fp8-channel", "fp8-block"],
)
@pytest.mark.parametrize("repo", ["openai/gpt-oss-20b", "Qwen/Qwen3-VL-30B-A3B-Instruct"])
def test_transposed_stacks(repo, pack, tmp_path, monkeypatch):
    """gpt-oss's down projection is square, as in the real one."""
    if "Qwen" in repo:
        monkeypatch.setitem(PER_FAMILY, "qwen3_vl_moe_text", {"moe_intermediate_size": 96})
    auto = sweep.write_stock(repo, tmp_path / "m")
    packers = {STACKS: (lambda stack: pack(stack.mT)) if "Qwen" in repo else pack}
    assert_like_stock(*quantize_layers(tmp_path / "m", tmp_path, packers, {"quant_method": "fp8"} | BLOCKS), auto)


def test_kimi_k2_is_a_deepseek_v3(tmp_path):
    auto = sweep.write_stock("deepseek-ai/DeepSeek-V3", tmp_path / "m")
    settings = settings_of("moonshotai/Kimi-K2-Instruct") | BLOCKS
    packed, decoded = quantize_layers(tmp_path / "m", tmp_path, {EXPERTS: block_fp8}, settings)
    own = {key: published_config("moonshotai/Kimi-K2-Instruct")[key] for key in ("model_type", "auto_map")}
    (packed / "config.json").write_text(json.dumps(json.loads((packed / "config.json").read_text()) | own))
    assert_like_stock(packed, decoded, auto)
