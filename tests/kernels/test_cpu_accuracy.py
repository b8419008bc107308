"""The CPU kernels' 16-bit products, result by result, on operands whose channels differ greatly in size."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_moe_shard.formats import Shape, Weight, float_weight
from hf_moe_shard.formats.gguf import GGUF
from hf_moe_shard.kernels import backend_for
from tests.weights import WEIGHT_KINDS, make_weight

CPU = torch.device("cpu")


def assert_as_fine_as_bf16(actual, left, right):
    """bf16 rounds each operand and each result by up to 2^-8, so its error scales with the norm of a sum's terms."""
    left, right = left.double(), right.double()
    exact, terms = left @ right, (left.square() @ right.square()).sqrt()
    assert ((actual - exact).abs() <= 2**-8 * exact.abs() + 2**-6 * terms).all()


@settings(max_examples=40)
@given(
    power=st.sampled_from([-40, -13, -7, 5, 7, 9, 13, 40]),
    channels=st.sampled_from([1, 20, 300]),
    rows=st.sampled_from([slice(None), slice(7, 8)]),
    columns=st.sampled_from([slice(None), slice(40, 41)]),
    seed=st.integers(0, 9),
)
def test_channels_scaled_one_way_in_rows_and_the_other_in_the_weight(power, channels, rows, columns, seed):
    torch.manual_seed(seed)
    left, right, picked = torch.randn(64, 600).bfloat16(), torch.randn(600, 96).bfloat16(), torch.randperm(600)
    left[rows, picked[:channels]] *= 2.0**power
    right[picked[:channels], columns] /= 2.0**power
    backend = backend_for(CPU)
    assert_as_fine_as_bf16(backend.matmul(left, float_weight(right.T.contiguous())), left, right)
    assert_as_fine_as_bf16(backend.matmul(left, float_weight(right), transpose=True), left, right)
    assert_as_fine_as_bf16(backend.outer(left.T.contiguous(), right, out_dtype=torch.bfloat16)[0], left, right)


@pytest.mark.parametrize(("x_scale", "weight_scale"), [(1e-33, 1e25), (1e25, 1e-25), (0, 1), (1, 0)])
def test_operands_at_the_ends_of_the_range(x_scale, weight_scale):
    x, matrix = (torch.randn(12, 256) * x_scale).bfloat16(), (torch.randn(64, 256) * weight_scale).bfloat16()
    assert_as_fine_as_bf16(backend_for(CPU).matmul(x, float_weight(matrix)), x, matrix.T)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("kind", WEIGHT_KINDS)
def test_an_outlier_where_a_packed_weight_is_smallest(kind, rows):
    weight, values = make_weight(kind, 1, CPU)
    x = torch.randn(rows, values.shape[2]).bfloat16()
    x[:, values[0].abs().amin(0).argmin()] = 2.0**13
    assert_as_fine_as_bf16(backend_for(CPU).matmul(x, weight), x, values[0].T)


@pytest.mark.parametrize("kind", WEIGHT_KINDS)
def test_one_row_with_outliers_of_every_size(kind):
    """Integer products give way to fp32 somewhere along these powers, and sooner where a weight is nearly zero."""
    weight, values = make_weight(kind, 1, CPU)
    channels = values[0].abs().amin(0).argsort()
    for power in range(-18, 19, 2):
        for count in (1, 12):
            x = torch.randn(1, values.shape[2]).bfloat16()
            x[:, channels[:count]] *= 2.0**power
            assert_as_fine_as_bf16(backend_for(CPU).matmul(x, weight), x, values[0].T)


@pytest.mark.parametrize("kind", ["nf4", "Q4_K", "Q8_0", "int4-128"])
def test_one_row_at_the_ends_of_the_range(kind):
    weight, values = make_weight(kind, 1, CPU)
    for scale in (0, 1e-33, 1e-12, 1e25):
        x = (torch.randn(1, values.shape[2]) * scale).bfloat16()
        assert_as_fine_as_bf16(backend_for(CPU).matmul(x, weight), x, values[0].T)
    for poison in (torch.nan, torch.inf):
        x = torch.randn(1, values.shape[2]).bfloat16().index_fill(1, torch.tensor(70), poison)
        assert not backend_for(CPU).matmul(x, weight).isfinite().any()


def test_one_row_with_tiny_values_where_a_packed_weight_is_huge():
    scales, codes = torch.tensor([2.0**13] + [1.0] * 7).half(), torch.randint(-127, 128, (8, 8, 32), dtype=torch.int8)
    blocks = torch.cat([scales.view(torch.uint8).view(8, 2).expand(8, 8, 2), codes.view(torch.uint8)], dim=2)
    x = torch.randn(1, 256).bfloat16()
    x[:, :32] /= 2.0**13
    out = backend_for(CPU).matmul(x, Weight(GGUF("Q8_0"), blocks.view(1, -1), Shape(1, 8, 256)))
    assert_as_fine_as_bf16(out, x, (codes * scales.float()[:, None]).view(8, 256).T)
