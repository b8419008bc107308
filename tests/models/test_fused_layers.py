"""Norms and attention sinks that run on our kernels, against the family's own code."""

import pytest
import torch

from hf_moe_shard.models import attention, layers
from tests.families import batch, load, load_stock
from tests.sweep import write_stock


@pytest.mark.parametrize("repo", ["openai/gpt-oss-20b", "google/gemma-4-26B-A4B", "Qwen/Qwen3.5-35B-A3B"])
def test_a_frozen_model_gives_stocks_states_and_input_gradients(repo, tmp_path, monkeypatch):
    write_stock(repo, tmp_path)
    results, calls = [], []
    on_kernel = attention._on_kernel
    monkeypatch.setattr(attention, "_on_kernel", lambda *arguments: calls.append(1) or on_kernel(*arguments))
    ours, mask = load(tmp_path), batch(length=21)["attention_mask"].flip(1)
    x = torch.randn(3, 21, 64, requires_grad=True)
    for model in (ours, load_stock(tmp_path)):
        hidden = model.requires_grad_(False).get_decoder()(inputs_embeds=x, attention_mask=mask).last_hidden_state
        results.append([hidden[mask == 1], *torch.autograd.grad(hidden[mask == 1].sin().sum(), x)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()
    assert len(calls) == sum(hasattr(layer, "self_attn") for layer in ours.get_decoder().layers)
    for name, module in ours.get_decoder().named_modules():
        assert not name.endswith("norm") or isinstance(module, layers.RMSNorm | layers.OffsetRMSNorm), name


def test_sinks_that_train_get_stocks_gradient(checkpoint):
    grads = []
    for model in (load(checkpoint("gpt_oss")), load_stock(checkpoint("gpt_oss"))):
        model(batch()["input_ids"]).logits.sin().sum().backward()
        grads.append(model.model.layers[0].self_attn.sinks.grad)
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
