"""Our ops under torch.compile."""

import os
from unittest.mock import patch

import pytest
import torch

from hf_moe_shard.formats import GGUF, NF4, Joined, Shape, Weight, float_weight
from hf_moe_shard.kernels import BACKEND_VARIABLE, LogitTransform, eager_backend
from hf_moe_shard.kernels.ops import TRACED
from tests.families import EXPERTS, adapt, batch, load
from tests.weights import make_weight

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_an_adapted_layer_is_one_graph_for_any_number_of_tokens(checkpoint):
    model = adapt(load(checkpoint(num_hidden_layers=1), expert_format="nf4"))
    layer = model.get_submodule("base_model.model.model.layers.0.mlp.experts")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for step, tokens in enumerate((5, 9, 14)):
        x, weights = torch.randn(tokens, 64, requires_grad=True), torch.rand(tokens, 2, requires_grad=True)
        choices, grad = torch.randint(EXPERTS + 1, (tokens, 2)), torch.randn(tokens, 64)
        leaves = [x, weights, *(p for p in layer.parameters() if p.requires_grad)]
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            outputs = [run(x, choices, weights) for run in (compiled, layer)]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(out, leaves, grad) for out in outputs))


@pytest.mark.parametrize("targets", [None, ["q_proj", "lm_head"]], ids=["usual", "head"])
def test_a_training_step_with_its_loss_is_one_graph(checkpoint, targets):
    base = load(checkpoint("granitemoe", num_hidden_layers=1, tie_word_embeddings=False), expert_format="nf4")
    model = adapt(base, target_modules=targets).train()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for step, length in enumerate((9, 12, 17)):
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            outputs = [run(**batch(length=length), use_cache=False) for run in (compiled, model)]
        torch.testing.assert_close(*((out.loss, torch.autograd.grad(out.loss, leaves), out.logits) for out in outputs))


def test_the_other_ops_trace():
    shape = Shape(2, 4, 64)
    packed, floats = (
        Weight(NF4(32, True), NF4(32, True).pack(torch.randn(shape)), shape),
        float_weight(torch.randn(shape)),
    )
    x, gains, labels = torch.randn(3, 64), torch.randn(64), torch.tensor([1, -100, 63])

    def run(backend):
        logits = backend.rms_norm(x, gains, 1e-5) + backend.rms_norm(x, gains, 1e-5, x.cos())
        losses = backend.cross_entropy_(logits, labels, LogitTransform(0.5, 3.0), 0.1)
        return logits, losses, backend.decode(packed, torch.float32), backend.decode(floats, torch.float32)

    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(TRACED), run(eager_backend(CPU)))


def test_every_format_reaches_its_operator():
    weights = [make_weight(kind, 2, CPU)[0] for kind in ("int4-ordered", "fp8", "halves-apart", "halves-mixed")]
    mixed, plain = weights[-1], make_weight("halves-apart", 2, CPU)[0]
    data = torch.cat([mixed.data, plain.data.flatten(1)], dim=1)
    weights.append(Weight(Joined(mixed.format, GGUF("Q4_K")), data, mixed.shape._replace(outputs=52)))

    def run():
        return [TRACED.decode(weight, torch.float32) for weight in weights]

    # The reference backend spares the test compiling CPU decoders.
    with patch.dict(os.environ, {BACKEND_VARIABLE: "reference"}):
        decoded = torch.compile(run, fullgraph=True, backend="aot_eager")()
    assert all(map(torch.equal, decoded, [weight.decode() for weight in weights]))
