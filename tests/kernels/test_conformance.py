"""Every op, over every backend, format and dtype, against plain loops and autograd in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hf_moe_shard.formats import float_weight
from hf_moe_shard.kernels import LogitTransform, LowRank
from tests.weights import WEIGHT_KINDS, make_weight

TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 6e-3}


@pytest.fixture(params=TOLERANCE, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request, backend, device):
    if backend.name == "triton" and device.type == "cpu" and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bf16 arithmetic")
    return request.param


def assert_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= TOLERANCE[dtype] * expected.norm()


def offsets_of(counts, device):
    return torch.tensor([0, *counts], device=device).cumsum(0).int()


def naive_matmul(x, matrices, counts):
    parts = x.double().split([*counts, len(x) - sum(counts)])
    products = [part @ matrix.double() for part, matrix in zip(parts, matrices, strict=False)]
    return torch.cat([*products, x.new_zeros(len(parts[-1]), matrices.shape[2])])


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("kind", WEIGHT_KINDS)
def test_matmul(backend, device, dtype, kind, transpose):
    counts = [17, 0, 1, 3, 7]
    weight, values = make_weight(kind, len(counts), device)
    matrices = values if transpose else values.mT
    x = torch.randn(11, matrices.shape[1], device=device).to(dtype)
    gather = torch.randint(11, (sum(counts) + 2,), device=device, dtype=torch.int32)
    reduced = torch.randn(len(gather), 5, device=device)
    factor = torch.randn(len(counts), 5, matrices.shape[2], device=device) / 8
    bias = torch.randn(len(counts), matrices.shape[2], device=device)

    low_rank = LowRank(reduced, factor if transpose else factor.mT.contiguous())
    out = backend.matmul(
        x, weight, offsets_of(counts, device), gather=gather, transpose=transpose, low_rank=low_rank, bias=bias
    )

    expected = naive_matmul(x[gather], matrices, counts) + naive_matmul(reduced, factor, counts)
    expected += naive_matmul(x.new_ones(len(gather), 1), bias[:, None], counts)
    assert out.dtype == dtype
    assert_close(out, expected, dtype)
    assert not out[sum(counts) :].any()


@pytest.mark.parametrize("kind", WEIGHT_KINDS)
def test_decode_is_exact(backend, device, kind):
    weight, values = make_weight(kind, 3, device)
    torch.testing.assert_close(backend.decode(weight, torch.float32), values, rtol=2e-7, atol=0)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(0, 8, 8), (1, 1, 1), (1100, 19, 33), (9, 531, 1027)])
@pytest.mark.parametrize("transpose", [False, True])
def test_dense_matmul_at_odd_sizes(backend, device, dtype, rows, outputs, inputs, transpose):
    matrix = torch.randn(outputs, inputs, device=device).to(dtype)
    x = torch.randn(rows, outputs if transpose else inputs, device=device).to(dtype)
    out = backend.matmul(x, float_weight(matrix), transpose=transpose)
    assert_close(out, x.double() @ (matrix if transpose else matrix.T).double(), dtype)


def test_fp32_output_does_not_narrow_an_fp32_weight(backend, device, dtype):
    factor, x = torch.randn(16, 96, device=device), torch.randn(20, 96, device=device).to(dtype)
    out = backend.matmul(x, float_weight(factor), out_dtype=torch.float32)
    assert (out - x.double() @ factor.double().T).norm() < 2e-5 * out.norm()


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_bad_value_reaches_its_own_row_only(backend, device, dtype, poison):
    x = torch.randn(9, 64, device=device).to(dtype)
    x[4, 13] = poison
    out = backend.matmul(x, float_weight(torch.randn(24, 64, device=device).to(dtype)))
    assert out.isfinite().all(1).tolist() == [row != 4 for row in range(9)]


@pytest.mark.parametrize(("outputs", "inputs"), [(5, 300), (270, 16), (33, 35)])
def test_outer(backend, device, dtype, outputs, inputs):
    counts = [70, 0, 1, 9]
    left, right = torch.randn(20, outputs, device=device).to(dtype), torch.randn(30, inputs, device=device)
    first, second = (torch.randint(n, (sum(counts) + 3,), device=device, dtype=torch.int32) for n in (20, 30))
    out = backend.outer(left, right, offsets_of(counts, device), gather_left=first, gather_right=second)
    pairs = zip(left[first[:-3]].split(counts), right[second[:-3]].split(counts), strict=True)
    assert out.dtype == torch.float32
    assert_close(out, torch.stack([a.double().T @ b.double() for a, b in pairs]), dtype)
    assert_close(backend.outer(left, right[:20]), (left.double().T @ right[:20].double())[None], dtype)


@pytest.mark.parametrize("counts", [[300, 0, 1, 90], [9, 0]], ids=["many-rows", "few-rows"])
def test_a_weights_gradient_in_its_own_dtype(backend, device, dtype, counts):
    left, right = (torch.randn(sum(counts), width, device=device).to(dtype) for width in (70, 131))
    picks = torch.randperm(sum(counts), device=device).int()
    out = backend.outer(left, right, offsets_of(counts, device), gather_right=picks, out_dtype=dtype)
    pairs = zip(left.split(counts), right[picks].split(counts), strict=True)
    assert out.dtype == dtype
    assert_close(out, torch.stack([a.double().T @ b.double() for a, b in pairs]), dtype)
    assert_close(backend.outer(left, right, out_dtype=dtype), (left.double().T @ right.double())[None], dtype)


@given(tokens=st.integers(0, 40), per_token=st.integers(1, 4), experts=st.integers(1, 9), seed=st.integers(0, 99))
def test_route_and_combine(backend, device, tokens, per_token, experts, seed):
    torch.manual_seed(seed)
    choices = torch.randint(-1, experts + 2, (tokens, per_token), device=device)
    routing = backend.route(choices, experts)

    groups = [[s for s, e in enumerate(choices.flatten().tolist()) if e == expert] for expert in range(experts)]
    slots = [slot for group in groups for slot in group]
    assert routing.offsets.tolist() == offsets_of(map(len, groups), "cpu").tolist()
    assert routing.slots[: len(slots)].tolist() == slots
    assert routing.tokens[: len(slots)].tolist() == [slot // per_token for slot in slots]
    values = torch.randn(len(slots), 21, device=device)
    expected = values.new_zeros(tokens, 21).index_add(0, routing.tokens[: len(slots)], values)
    torch.testing.assert_close(backend.combine(values, routing.rows), expected)


def test_swiglu(backend, device, dtype):
    gate_up = (4 * torch.randn(13, 2 * 37, device=device)).to(dtype)
    gate_up[0, :2] = torch.tensor([-200, 200])
    weights, grad = torch.rand(13, device=device), torch.randn(13, 37, device=device).to(dtype)
    leaves = gate_up.double().requires_grad_(), weights.double().requires_grad_()
    expected = F.silu(leaves[0][:, :37]) * leaves[0][:, 37:] * leaves[1][:, None]

    assert_close(backend.swiglu(gate_up, weights), expected, dtype)
    grads = backend.swiglu_backward(grad, gate_up, weights)
    for actual, wanted in zip(grads, torch.autograd.grad(expected, leaves, grad), strict=True):
        assert_close(actual, wanted, dtype)


@pytest.mark.parametrize(("scale", "cap", "smoothing"), [(1, 0, 0), (1 / 6, 0, 0.1), (2, 5, 0.2)])
def test_cross_entropy(backend, device, dtype, scale, cap, smoothing):
    logits = (3 * torch.randn(6, 1301, device=device)).to(dtype)
    labels = torch.tensor([0, 1300, -100, 7, 650, -100], device=device)
    leaf = logits.double().requires_grad_()
    transformed = torch.tanh(leaf * scale / cap) * cap if cap else leaf * scale
    expected = F.cross_entropy(transformed, labels, label_smoothing=smoothing, reduction="none")

    assert_close(backend.cross_entropy_(logits, labels, LogitTransform(scale, cap), smoothing), expected, torch.float32)
    assert_close(logits, torch.autograd.grad(expected.sum(), leaf)[0], dtype)


def test_rms_norm(backend, device, dtype):
    x, grad = (torch.randn(7, 45, device=device).to(dtype) for _ in range(2))
    weight, leaf = torch.randn(45, device=device).to(dtype), x.double().requires_grad_()
    expected = F.rms_norm(leaf, (45,), weight.double(), 1e-3)
    assert_close(backend.rms_norm(x, weight, 1e-3), expected, dtype)
    assert_close(backend.rms_norm(x, weight, 1e-3, grad), torch.autograd.grad(expected, leaf, grad)[0], dtype)
