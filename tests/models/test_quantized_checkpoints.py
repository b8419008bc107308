import json
import re
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hf_moe_shard.models.checkpoints import expected_formats
from hf_moe_shard.models.structure import stored_matrices
from tests.families import adapt, load, load_stock, logits_of
from tests.models.test_against_stock import assert_same_step
from tests.packers import (
    OTHER_SPELLINGS,
    PACKERS,
    auto_round,
    compressed,
    quantize_checkpoint,
    quantize_layers,
    write_pair,
)
from tests.ranks import on_ranks
from tests.runs import Run, assert_same_run, train


def assert_holds_packed(ours, stock, rtol=2e-7):
    for name, module, attribute in stored_matrices(ours):
        values = module.stored(attribute).decode()
        values = values.mT if getattr(module, "is_transposed", False) else values
        torch.testing.assert_close(values.squeeze(), stock.get_parameter(name).squeeze(), rtol=rtol, atol=0, msg=name)
    assert {p.dtype for name, p in ours.named_parameters() if re.search(r"\.experts\.\w+_proj$", name)} == {torch.uint8}


def assert_trains_as_decoded(ours, decoded, folder):
    stock = load_stock(decoded)
    assert_holds_packed(ours, stock)
    ours.save_pretrained(folder / "again")
    assert torch.equal(logits_of(load(folder / "again")), logits_of(ours))
    ours = adapt(ours, target_modules="all-linear")
    ours.save_pretrained(folder / "adapter")
    assert_same_step(ours, PeftModel.from_pretrained(stock, folder / "adapter", is_trainable=True))


CASES = [*(("qwen2_moe", method) for method in PACKERS), ("mixtral", "awq"), ("granitemoe", "bitsandbytes-nested")]


@pytest.mark.parametrize(("family", "method"), CASES)
def test_values_logits_and_gradients(checkpoint, tmp_path, family, method):
    """Qwen2-MoE has biases and shared experts. Granite's experts are fused, so nested blocks straddle them."""
    packed, decoded = quantize_checkpoint(checkpoint(family), tmp_path, method)
    ours = load(packed)
    assert ours.model.layers[0].self_attn.q_proj.weight.dtype == torch.uint8
    assert_trains_as_decoded(ours, decoded, tmp_path)


@pytest.mark.parametrize("method", OTHER_SPELLINGS)
def test_values(checkpoint, tmp_path, method):
    packed, decoded = quantize_checkpoint(checkpoint(num_hidden_layers=1), tmp_path, method)
    # Multiplying by a reciprocal where the library divides: five roundings between the two sides.
    assert_holds_packed(load(packed), load_stock(decoded), 3e-7 if method == "compressed-nvfp4" else 2e-7)


def mixed_by_auto_round():
    layers = {r"attn\.\w_proj": (8, 64), r"\.up_proj": (8, 32), r"\.(gate|down)_proj": (4, 32)}
    extra = {name: {"bits": bits, "group_size": size} for name, (bits, size) in layers.items()}
    packers = {name: auto_round("qlinear_torch_zp", *kind) for name, kind in layers.items()}
    return packers, {"quant_method": "auto-round", "bits": 4, "group_size": 32, "extra_config": extra}


def mixed_by_compressed_tensors():
    layers = {
        r"attn\.[qk]_proj": compressed("pack-quantized", num_bits=8, group_size=64),
        r"attn\.[vo]_proj": OTHER_SPELLINGS["compressed-fp8-block"](),
        r"0\.mlp\.experts": PACKERS["compressed-symmetric"](),
        r"1\.mlp\.experts": OTHER_SPELLINGS["compressed-mxfp4"](),
    }
    groups = {name: own["config_groups"]["group_0"] | {"format": own["format"]} for name, (_, own) in layers.items()}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    return {name: pack for name, (pack, _) in layers.items()}, settings


@pytest.mark.parametrize("mixed", [mixed_by_auto_round, mixed_by_compressed_tensors])
def test_formats_mixed_by_layer(checkpoint, tmp_path, mixed):
    packed, decoded = quantize_layers(checkpoint(), tmp_path, *mixed())
    assert_trains_as_decoded(load(packed), decoded, tmp_path)


def mxfp4_checkpoint(source, folder):
    packed, decoded = {}, load_file(f"{source}/model.safetensors")
    for name, weight in decoded.items():
        if not name.endswith("_proj"):
            packed[name] = weight
            continue
        experts, inputs, outputs = weight.shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return write_pair(source, folder, packed, decoded, {"quant_method": "mxfp4"})


def test_mxfp4(checkpoint, tmp_path):
    packed, decoded = mxfp4_checkpoint(checkpoint("gpt_oss"), tmp_path)
    assert_trains_as_decoded(load(packed), decoded, tmp_path)


def train_each(runs):
    return [train(run) for run in runs]


def test_every_format_over_two_ranks(checkpoint, tmp_path):
    from tests.gguf_files import wide, write_gguf

    methods = ("awq", "gptq-v2-ordered", "compressed-zero-point", "bitsandbytes-nested", "block-fp8")
    methods += ("modelopt-nvfp4",)
    paths = {method: quantize_checkpoint(checkpoint(), tmp_path / method, method)[0] for method in methods}
    paths["mxfp4"] = mxfp4_checkpoint(checkpoint("gpt_oss"), tmp_path / "mxfp4")[0]
    runs = [Run(path, tmp_path / f"{name}-one", args={"max_steps": 1}) for name, path in paths.items()]
    write_gguf(checkpoint("granitemoe", **wide("granitemoe"), attention_multiplier=0.02), tmp_path / "gguf")
    runs.append(Run(tmp_path / "gguf", tmp_path / "gguf-one", {"gguf_file": "model.gguf"}, args={"max_steps": 1}))
    spread = [
        replace(run, output=f"{run.output}-two", options=run.options | {"expert_parallel_size": 2}) for run in runs
    ]
    for run, other, logs in zip(runs, spread, on_ranks(2, train_each, spread)[0], strict=True):
        assert_same_run(logs, other.output, train(run), run.output, tolerance=5e-5)


Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("method", "settings", "change", "message"),
    [
        ("awq", {"bits": 8}, None, "bits=8 is not supported"),
        ("awq", {"version": "gemv"}, None, "version='gemv'"),
        ("awq", {"group_size": 64}, None, "2 scales for 64 values, and the config names groups of 64"),
        ("awq", {"quant_method": "hqq"}, None, "quantized with 'hqq'"),
        ("awq", {}, lambda w: w.pop(f"{Q}.scales"), r"q_proj\.scales is missing"),
        ("awq", {}, lambda w: w.pop(f"{Q}.qweight"), r"missing: .*q_proj\.weight"),
        ("awq", {}, lambda w: w.update({f"{Q}.pre_quant_scale": torch.ones(64)}), r"surplus: .*pre_quant_scale"),
        ("gptq-v1", {"dynamic": {"+:.*attn": {"bits": 3}}}, None, "bits=3 is not supported"),
        ("auto-round", {"rotation_config": {"type": "hadamard"}}, None, "rotation_config=.* must be unset"),
        ("auto-round", {"data_type": "mx_int"}, None, "data_type='mx_int'"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, None, "quant_algo='nvfp4_awq'"),
        ("modelopt-nvfp4", {}, lambda w: w.pop(f"{Q}.weight_scale_2"), "weight_scale_2 is missing"),
        ("modelopt-nvfp4", {}, lambda w: w[f"{Q}.weight_scale"].view(torch.uint8)[3, 1].fill_(127), "not a number"),
        ("modelopt-fp8", {}, lambda w: w.update({f"{Q}.weight_scale": torch.ones(2)}), r"shape \(2,\)"),
        ("compressed-zero-point", {}, lambda w: w.pop(f"{Q}.weight_zero_point"), "zero_point is missing"),
        ("compressed-int8-zero-point", {}, lambda w: w.pop(f"{Q}.weight_zero_point"), "zero_point is missing"),
        ("gptq-v1", {"checkpoint_format": "marlin"}, None, "checkpoint_format='marlin'"),
        ("gptq-v2-ordered", {"desc_act": False}, None, "g_idx reorders"),
        ("gptq-v2-ordered", {}, lambda w: w[f"{Q}.g_idx"].fill_(9), "groups that it does not have"),
        ("compressed-symmetric", {"format": "marlin-24"}, None, "marlin-24"),
        ("bitsandbytes", {"bnb_4bit_quant_type": "fp4"}, None, "'fp4' is not supported"),
        ("block-fp8", {}, lambda w: w.pop(f"{Q}.weight_scale_inv"), "float8_e4m3fn, and the config does not say"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(checkpoint, tmp_path, method, settings, change, message):
    packed, _ = quantize_checkpoint(checkpoint(num_hidden_layers=1), tmp_path, method)
    config, weights = json.loads((packed / "config.json").read_text()), load_file(packed / "model.safetensors")
    config["quantization_config"] |= settings
    (packed / "config.json").write_text(json.dumps(config))
    if change:
        change(weights := {name: weight.clone() for name, weight in weights.items()})
        save_file(weights, packed / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load(packed)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "modelopt", "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}},
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
    ],
)
def test_a_checkpoint_that_quantizes_only_its_cache_is_one_of_floats(checkpoint, tmp_path, settings):
    assert expected_formats(settings) == {}
    floats = load_file(f"{checkpoint()}/model.safetensors")
    calibrated, _ = write_pair(checkpoint(), tmp_path, floats | {f"{Q}.k_scale": torch.ones(())}, floats, settings)
    ours, plain = (load(folder, expert_format="nf4", nf4_block_size=32) for folder in (calibrated, checkpoint()))
    assert torch.equal(logits_of(ours), logits_of(plain))


def test_fp8_scales_stored_as_exponent_bytes(checkpoint, tmp_path):
    packed, _ = quantize_checkpoint(checkpoint(), tmp_path, "block-fp8")
    tensors, logits = {k: v.clone() for k, v in load_file(packed / "model.safetensors").items()}, []
    exponents = {name: value.log2().ceil() for name, value in tensors.items() if name.endswith("_scale_inv")}
    for spell in (lambda power: 2**power, lambda power: (power + 127).to(torch.uint8)):
        save_file(tensors | {name: spell(power) for name, power in exponents.items()}, packed / "model.safetensors")
        logits.append(logits_of(load(packed)))
    assert torch.equal(*logits)


def test_autogptqs_biases_are_left_out_only_if_zero(checkpoint, tmp_path):
    packed, _ = quantize_checkpoint(checkpoint("mixtral"), tmp_path, "gptq-v1")
    expected, tensors = (
        logits_of(load(packed)),
        {k: v.clone() for k, v in load_file(packed / "model.safetensors").items()},
    )
    biases = {k.replace(".scales", ".bias"): torch.zeros_like(v[0]) for k, v in tensors.items() if ".scales" in k}
    save_file(tensors | biases, packed / "model.safetensors")
    assert torch.equal(logits_of(load(packed)), expected)
    biases[min(biases)] += 1
    save_file(tensors | biases, packed / "model.safetensors")
    with pytest.raises(ValueError, match="1 surplus"):
        load(packed)
