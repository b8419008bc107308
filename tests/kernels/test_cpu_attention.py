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
