import pytest
import torch

from hf_moe_shard.experts.rowwise import drop


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_what_is_kept_is_scaled_and_backward_drops_the_same(dtype, rate):
    x = (1 + torch.rand(3, 50, 77)).to(dtype).requires_grad_()
    out, grad = drop(x, rate), torch.randn_like(x)
    gain = (out != 0) / (1 - rate)
    torch.testing.assert_close(out, (x * gain).to(dtype))
    torch.testing.assert_close(torch.autograd.grad(out, x, grad)[0], (grad * gain).to(dtype))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_draws_are_independent_across_rows_columns_and_calls(rate):
    masks = torch.stack([drop(torch.ones(500, 500), rate) == 0 for _ in range(4)])
    scores = (masks.double() - rate) / (rate * (1 - rate)) ** 0.5
    # Each statistic has a standard deviation of one.
    assert abs(scores.mean() * 1000) < 4
    for dimension in range(3):
        assert abs((scores * scores.roll(1, dimension)).mean() * 1000) < 4
        assert (scores.mean(dimension).std() * masks.shape[dimension] ** 0.5).item() == pytest.approx(1, abs=0.06)


def test_torchs_seed_decides_the_mask():
    def mask(seed):
        torch.manual_seed(seed)
        return drop(torch.ones(9, 40), 0.5)

    assert torch.equal(mask(1), mask(1)) and not torch.equal(mask(1), mask(2))
