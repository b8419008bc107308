import json
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hf_moe_shard.models.structure import stored_matrices
from tests.families import adapt, load, load_stock, logits_of
from tests.models.test_against_stock import assert_same_step
from tests.packers import PACKERS, quantize_checkpoint, write_pair
from tests.ranks import on_ranks
from tests.runs import Run, assert_same_run, train


def assert_trains_as_decoded(ours, decoded, folder):
    stock = load_stock(decoded)
    for name, module, attribute in stored_matrices(ours):
        values = module.stored(attribute).decode()
        values = values.mT if getattr(module, "is_transposed", False) else values
        torch.testing.assert_close(values.squeeze(), stock.get_parameter(name).squeeze(), rtol=2e-7, atol=0, msg=name)
    assert all(p.dtype == torch.uint8 for name, p in ours.named_parameters() if name.endswith(("up_proj", "down_proj")))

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
        ("awq", {"group_size": 64}, None, r"qzeros is torch\.int32 \(2, 8\), not"),
        ("awq", {"quant_method": "hqq"}, None, "quantized with 'hqq'"),
        ("awq", {}, lambda w: w.pop(f"{Q}.scales"), r"q_proj\.scales is missing"),
        ("awq", {}, lambda w: w.pop(f"{Q}.qweight"), r"missing: .*q_proj\.weight"),
        ("awq", {}, lambda w: w.update({f"{Q}.g_idx": torch.zeros(64)}), r"surplus: .*g_idx"),
        ("gptq-v1", {"checkpoint_format": "marlin"}, None, "checkpoint_format='marlin'"),
        ("gptq-v2-ordered", {"desc_act": False}, None, "g_idx reorders"),
        ("gptq-v2-ordered", {}, lambda w: w[f"{Q}.g_idx"].fill_(9), "groups that it does not have"),
        ("compressed-symmetric", {"format": "nvfp4-pack-quantized"}, None, "nvfp4"),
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
