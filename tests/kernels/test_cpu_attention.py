import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hf_moe_shard.models.attention import attend


def assert_matches_sdpa(queries, keys, width, mask, causal=False):
    heads = [torch.randn(2, n, length, width, requires_grad=True) for n, length in ((6, queries), (2, keys), (2, keys))]
    module = torch.nn.Module()
    module.is_causal, module.num_key_value_groups = causal, 3
    out = attend(module, *heads, mask, scaling=0.3)[0]
    expected = F.scaled_dot_product_attention(*heads, mask, is_causal=causal, scale=0.3, enable_gqa=True).transpose(
        1, 2
    )
    grad = torch.randn_like(out)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-5)
    ours, theirs = (torch.autograd.grad(result, heads, grad) for result in (out, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=5e-5)


@given(queries=st.integers(9, 150), keys=st.integers(1, 300), width=st.sampled_from([4, 20, 64]))
def test_any_runs_of_keys(queries, keys, width):
    low, high = torch.randint(keys + 1, (2, 2, 1, queries, 1))
    assert_matches_sdpa(queries, keys, width, (torch.arange(keys) >= low) & (torch.arange(keys) < high))


@pytest.mark.parametrize("causal", [False, True])
def test_no_mask(causal):
    assert_matches_sdpa(101, 101, 32, None, causal)


def test_a_mask_with_gaps():
    assert_matches_sdpa(20, 30, 16, torch.rand(2, 1, 20, 30) < 0.5)


def test_a_mask_that_adds_to_the_scores():
    hidden = torch.zeros(2, 1, 20, 30).masked_fill(torch.arange(30) > 24, torch.finfo(torch.float32).min)
    assert_matches_sdpa(20, 30, 16, hidden)
    assert_matches_sdpa(20, 30, 16, hidden[:, :, :1])
    assert_matches_sdpa(20, 30, 16, hidden.masked_fill(torch.arange(30) < 5, -1))


def test_a_position_bias_and_dropout():
    length, rate, module = 70, 0.25, torch.nn.Module()
    module.gradient_checkpointing = False
    heads = query, key, value = [torch.randn(2, 3, length, length, requires_grad=True) for _ in range(3)]
    bias, places = torch.randn(1, 3, length, length), torch.arange(length)
    mask = ((places <= places[:, None]) & (places > places[:, None] - 20)).expand(2, 1, -1, -1)

    def run(values):
        torch.manual_seed(1)
        return attend(module, query, key, values, mask, scaling=0.1, dropout=rate, position_bias=bias)[0].transpose(
            1, 2
        )

    # With the identity as values, the result is the dropped weights themselves.
    kept = run(torch.eye(length).expand_as(value)) != 0
    assert kept.sum() / (3 * mask.sum()) == pytest.approx(1 - rate, abs=0.02)
    assert not torch.equal(kept[0], kept[1]) and not torch.equal(kept[0, 0], kept[0, 1])
    weights = (query @ key.mT * 0.1 + bias).masked_fill(~mask, -torch.inf).softmax(-1)
    results, grad = (run(value), (weights * kept / (1 - rate)) @ value), torch.randn_like(value)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, heads, grad)) for y in results), rtol=1e-4, atol=5e-5)
