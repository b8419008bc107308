"""Logits, loss and every gradient, against stock Transformers + PEFT."""

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict

from hf_moe_shard.experts import routed
from tests.families import FAMILIES, adapt, batch, load, load_stock

PACKINGS = {
    "float": {},
    "nf4": {"expert_format": "nf4"},
    "all-nf4": {"expert_format": "nf4", "dense_format": "nf4", "nf4_block_size": 32, "nf4_double_quant": True},
}


def gradients(model):
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return (
        get_peft_model_state_dict(model, grads, save_embedding_layers=False) if hasattr(model, "peft_config") else grads
    )


def assert_same_step(ours, stock, device="cpu", **options):
    outputs = []
    for model in (ours.to(device), stock.to(device)):
        outputs.append(model.train()(**{k: v.to(device) for k, v in batch().items()}, **options))
        outputs[-1].loss.backward()
    torch.testing.assert_close(outputs[0].loss, outputs[1].loss, rtol=0, atol=1e-5)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, rtol=0, atol=1e-4)
    assert all(grad.any() for grad in gradients(stock).values())
    torch.testing.assert_close(gradients(ours), gradients(stock), rtol=1e-4, atol=2e-6)


def packed_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.dtype == torch.uint8}


def adapted_pair(path, folder, packing="float", **lora):
    ours = load(path, **PACKINGS[packing])
    # The oracle rounds only what we pack, so it would not notice an option that did nothing.
    assert any(".experts." in name for name in packed_names(ours)) == (packing != "float")
    assert any("q_proj" in name for name in packed_names(ours)) == (packing == "all-nf4")
    stock = load_stock(path, like=ours)
    ours = adapt(ours, **lora)
    ours.save_pretrained(folder)
    return ours, PeftModel.from_pretrained(stock, folder, is_trainable=True, strict_adapter_check="error")


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("family", [*FAMILIES, "qwen2_moe", "gpt_oss"])
def test_lora_step(checkpoint, tmp_path, family, packing):
    pair = adapted_pair(checkpoint(family), tmp_path, packing, target_router=True, expert_r=3, use_rslora=True)
    assert_same_step(*pair, output_router_logits=True)


def test_lora_step_on_each_backend(checkpoint, tmp_path, backend, device):
    assert_same_step(*adapted_pair(checkpoint(num_hidden_layers=1), tmp_path, "nf4"), device=device)


@pytest.mark.parametrize("family", [*FAMILIES, "gpt_oss"])
def test_full_fine_tuning_step(checkpoint, family):
    assert_same_step(load(checkpoint(family)), load_stock(checkpoint(family)), output_router_logits=True)


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": []},
        {"target_parameters": []},
        {"target_parameters": ["experts.down_proj"]},
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
        {"modules_to_save": ["lm_head"]},
        {"layers_to_transform": [2]},
        {"target_parameters": [], "use_dora": True},
    ],
    ids=str,
)
def test_other_targets(checkpoint, tmp_path, lora):
    assert_same_step(*adapted_pair(checkpoint("qwen2_moe"), tmp_path, "nf4", **lora))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(checkpoint, tmp_path, reentrant):
    ours, stock = adapted_pair(checkpoint(), tmp_path, "nf4")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(ours, stock)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_are_as_accurate_as_stock(checkpoint, tmp_path, dtype):
    # With every expert chosen, rounding cannot change the routing.
    path = checkpoint(num_experts_per_tok=6)
    ours = adapt(load(path, dtype))
    ours.save_pretrained(tmp_path)
    stock, exact = (
        PeftModel.from_pretrained(load_stock(path, dtype=dtype).to(compute), tmp_path, is_trainable=True)
        for compute in (dtype, torch.float32)
    )
    flat = []
    for model in (ours, stock, exact):
        model.train()(**batch()).loss.backward()
        flat.append(torch.cat([grad.flatten() for _, grad in sorted(gradients(model).items())]))
    assert (flat[0] - flat[2]).norm() <= (flat[1] - flat[2]).norm()
    assert ours(batch()["input_ids"]).logits.dtype == dtype


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(checkpoint, tmp_path, family):
    ours, stock = adapted_pair(checkpoint(family), tmp_path, "nf4")
    prompt = {"input_ids": batch()["input_ids"], "attention_mask": batch()["attention_mask"].flip(1)}
    tokens = [model.eval().generate(**prompt, max_new_tokens=6, do_sample=False) for model in (ours, stock)]
    assert torch.equal(*tokens)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_a_long_batch_in_parts(checkpoint, monkeypatch, family):
    monkeypatch.setattr(routed, "PART_ROWS", 3)
    assert_same_step(load(checkpoint(family)), load_stock(checkpoint(family)))
