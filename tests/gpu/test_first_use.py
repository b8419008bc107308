"""A kernel is used only after it has given the reference's result on the card."""

import functools

import pytest
import torch

from hf_moe_shard import kernels
from hf_moe_shard.formats import NF4, Shape, Weight
from hf_moe_shard.kernels import Backend, Matmul
from hf_moe_shard.kernels.gpu import checked
from hf_moe_shard.kernels.gpu.checked import CheckedBackend
from hf_moe_shard.kernels.gpu.launch import Launcher
from hf_moe_shard.kernels.gpu.routes import THRESHOLDS_VARIABLE
from tests.families import adapt, batch, load
from tests.weights import WEIGHT_KINDS

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(autouse=True)
def card(monkeypatch, tmp_path):
    """One that nothing is known about, where `few` is fastest up to 4 rows an expert and `scratch` from 64."""

    def milliseconds(work, device):
        call, _, route = work.args
        return {"few": len(call.x) / call.weight.shape.experts / 4.5, "fused": 1, "scratch": 60 / len(call.x) * 2}[
            route
        ]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(checked, "milliseconds", milliseconds)


@pytest.fixture
def plant(monkeypatch):
    """Spoils the last value that the chosen launches write. Gives the list of those launches."""

    def planted(chosen):
        launch, seen = Launcher.__call__, []

        def spoiled(self, programs, tensors, *counts):
            launch(self, programs, tensors, *counts)
            if chosen(self.kernel.__name__, self.fixed, tensors):
                seen.append(self.kernel.__name__)
                tensors[0].view(-1)[-1] += tensors[0].abs().max()

        monkeypatch.setattr(Launcher, "__call__", spoiled)
        return seen

    return planted


def product(rows):
    weight = Weight(NF4(32), NF4(32).pack(torch.randn(2, 8, 32)).to(DEVICE), Shape(2, 8, 32))
    return Matmul(torch.randn(2 * rows, 32, device=DEVICE), weight, torch.arange(3, device=DEVICE).int() * rows)


def routes_taken(backend, monkeypatch):
    taken, choose = [], backend.route_for
    monkeypatch.setattr(backend, "route_for", lambda *args: taken.append(choose(*args)) or taken[-1])
    for call in map(product, (1, 4, 5, 32, 33)):
        torch.testing.assert_close(backend.multiply(call), Backend().multiply(call))
    return taken


def test_the_fastest_routes_are_taken_and_remembered(monkeypatch, caplog, tmp_path):
    assert routes_taken(CheckedBackend(DEVICE), monkeypatch) == ["few", "few", "fused", "fused", "scratch"]
    with monkeypatch.context() as later:
        later.setattr(checked, "sample_of", None)
        assert routes_taken(CheckedBackend(DEVICE), monkeypatch)[::2] == ["few", "fused", "scratch"]
    for path in tmp_path.rglob("hf_moe_shard.json"):
        path.write_text("{")
    assert routes_taken(CheckedBackend(DEVICE), monkeypatch)[0] == "few"
    assert not caplog.text


@pytest.mark.parametrize("forced", ["", "0,0"])
def test_a_wrong_route_is_never_taken(plant, monkeypatch, caplog, forced):
    plant(lambda name, *_: name == "_decode")
    monkeypatch.setenv(THRESHOLDS_VARIABLE, forced)
    assert routes_taken(CheckedBackend(DEVICE), monkeypatch) == ["few", "few", "fused", "fused", "fused"]
    assert "scratch gave wrong results" in caplog.text


def test_with_no_right_route_it_raises(plant, monkeypatch, tmp_path):
    plant(lambda *_: True)
    multiply = Backend.multiply
    monkeypatch.setattr(Backend, "multiply", lambda self, call: multiply(self, call) + (self is checked._REFERENCE))
    with pytest.raises(RuntimeError, match="Neither our kernels nor PyTorch's"):
        CheckedBackend(DEVICE).multiply(product(1))
    assert not list(tmp_path.rglob("hf_moe_shard.json"))


def test_only_experts_that_have_rows_are_sampled(caplog):
    for make in WEIGHT_KINDS.values():
        if (weight := make(3)).data.dtype == torch.uint8:
            sample = checked.sample_of(weight, torch.tensor([0, 0, 4, 5]))
            assert torch.equal(sample.decode(), weight.decode()[[1, 2, 1]])
    CheckedBackend(DEVICE).decode(product(1).weight, torch.float16)
    assert "wrong" not in caplog.text


def test_training_is_right_in_spite_of_wrong_kernels(checkpoint, plant, monkeypatch, caplog):
    """Every product with a packed weight is spoiled, and so is the activation. The other kernels pass, and run."""
    folder = checkpoint(num_hidden_layers=1, num_experts=2, num_experts_per_tok=2, num_key_value_heads=4)
    model = adapt(load(folder, expert_format="nf4")).to(DEVICE).train()
    model.gradient_checkpointing_enable()
    # The interpreter is slow at a row a program, and that route has its own tests above.
    routes = checked.routes_for
    monkeypatch.setattr(checked, "routes_for", lambda weight: tuple(x for x in routes(weight) if x != "few"))

    def step(backend):
        monkeypatch.setattr(kernels, "_choose", lambda device, name: backend)
        model.zero_grad()
        (loss := model(**{name: x.to(DEVICE) for name, x in batch(1, 6).items()}).loss).backward()
        return [loss, *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]

    expected, backend = step(Backend()), CheckedBackend(DEVICE)
    spoiled = plant(lambda name, _, tensors: name == "_swiglu" or getattr(tensors[-1], "dtype", None) == torch.uint8)
    close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-5)
    close(step(backend), expected)
    assert set(spoiled) == {"_matmul", "_decode", "_swiglu"}
    wrong = {name for verdict in backend.verdicts.values() for name in verdict["wrong"]}
    assert wrong == {"fused", "scratch", "the swiglu kernel", "the swiglu_backward kernel"}
    assert "fused and scratch gave wrong results" in caplog.text
    spoiled.clear()
    close(step(backend), expected)
    assert not spoiled
