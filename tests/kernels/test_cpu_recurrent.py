"""The delta rule and the short convolution on the CPU kernels, against their definitions in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hf_moe_shard.models.recurrent import _convolve, _delta_rule

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=4).filter(lambda lengths: sum(lengths) > 8)
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def recurrence(query, key, value, g, beta, state=0):
    unit = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in unit)
    state, out = state + key.new_zeros(*value.shape[::2], key.shape[3], value.shape[3]), []
    for q, k, v, decay, strength in zip(*(x.unbind(1) for x in (query, key, value, g.exp(), beta)), strict=True):
        state = state * decay[..., None, None]
        delta = strength[..., None] * (v - torch.einsum("bhk,bhkv->bhv", k, state))
        state = state + k[..., None] * delta[..., None, :]
        out.append(torch.einsum("bhk,bhkv->bhv", q, state) * q.shape[-1] ** -0.5)
    return torch.stack(out, 1), state


def ours(query, key, value, g, beta, state=None, **options):
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True} | options
    return _delta_rule(None, query, key, value, g=g, beta=beta, **options)


def draw(batch, length, group=2, keys=16, values=16, rate=0.1, dtype=torch.float32):
    torch.manual_seed(length)
    parts = torch.randn(batch, length, 4 * keys + 2 * group * values).to(dtype)
    query, key, value = parts.split([2 * keys, 2 * keys, 2 * group * values], -1)
    gates = torch.randn(2, batch, length, 2 * group)
    heads = query.unflatten(2, (2, -1)), key.unflatten(2, (2, -1)), value.unflatten(2, (2 * group, -1))
    return *heads, -rate * F.softplus(gates[0]), gates[1].sigmoid().to(dtype)


def assert_same_results_and_gradients(function, definition, inputs):
    results = []
    for run, tensors in ((function, inputs), (definition, [x.double() for x in inputs])):
        outputs = run(*(tensors := [x.detach().requires_grad_() for x in tensors]))
        grads = [torch.arange(x.numel()).view(x.shape).sin().to(x.dtype) for x in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, tensors, grads)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= TOLERANCES[inputs[0].dtype] * expected.norm()


@given(
    LENGTHS,
    st.integers(1, 3),
    st.sampled_from([7, 16, 40]),
    st.sampled_from([5, 32, 70]),
    st.sampled_from([0.01, 1, 8]),
    st.sampled_from(list(TOLERANCES)),
)
def test_the_delta_rule_restarts_at_each_document(lengths, group, keys, values, rate, dtype):
    def apart(*inputs):
        documents = zip(*(x.split(lengths, 1) for x in inputs), strict=True)
        return [torch.cat([recurrence(*document)[0] for document in documents], 1)]

    inputs = draw(1, sum(lengths), group, keys, values, rate, dtype)
    assert_same_results_and_gradients(lambda *x: ours(*x, document_lengths=lengths)[:1], apart, inputs)


def test_the_delta_rule_takes_and_gives_a_state():
    inputs, state = draw(3, 30, keys=24, values=40), torch.randn(3, 4, 24, 40)
    assert_same_results_and_gradients(ours, recurrence, inputs)
    with torch.no_grad():
        torch.testing.assert_close(ours(*inputs, state), recurrence(*inputs, state))


def test_a_long_document_keeps_only_its_inputs_and_padding_stays_finite():
    inputs, kept = draw(1, 1000, rate=0.01), []
    inputs[1][:, :5] = inputs[4][:, 3:9] = 0
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        out, _ = ours(*(x.requires_grad_() for x in inputs))
    assert sum(kept) == sum(x.numel() for x in inputs)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), inputs))
    assert_same_results_and_gradients(ours, recurrence, draw(1, 400, rate=0.01))


def test_the_delta_rule_checks_its_shapes():
    query, key, value, g, beta = draw(1, 12)
    with pytest.raises(ValueError, match="cannot take the shapes"):
        ours(query, key[..., :8], value, g, beta)
    with pytest.raises(IndexError, match="bounds"):
        ours(query, key, value, g, beta, document_lengths=[5, 8])


@given(LENGTHS, st.sampled_from([5, 48, 1030]), st.integers(1, 4), st.booleans(), st.sampled_from(list(TOLERANCES)))
def test_the_convolution_restarts_at_each_document(lengths, channels, size, silu, dtype):
    torch.manual_seed(channels)
    conv = torch.nn.Conv1d(channels, channels, size, groups=channels, bias=size % 2).requires_grad_(False)
    weights = [None if x is None else x.double() for x in (conv.weight, conv.bias)]

    def apart(x):
        parts = (F.conv1d(F.pad(part, (size - 1, 0)), *weights, groups=channels) for part in x.split(lengths, 2))
        return [torch.cat([F.silu(part) if silu else part for part in parts], 2)]

    options = {"activation": "silu" if silu else None, "document_lengths": lengths}
    x = torch.randn(1, sum(lengths), channels).to(dtype).mT
    assert_same_results_and_gradients(lambda x: [_convolve(None, conv, x, None, 0, **options)], apart, [x])
