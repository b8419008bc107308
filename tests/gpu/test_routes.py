"""What the conformance suite does not reach: each matmul route, work that spans tiles, and refusals."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import triton
from transformers.models.qwen3_moe.modeling_qwen3_moe import apply_rotary_pos_emb
from triton.runtime import interpreter

from hf_moe_shard.formats import NF4, Shape, Weight, float_weight
from hf_moe_shard.kernels import BACKEND_VARIABLE, Backend, LogitTransform, LowRank
from hf_moe_shard.kernels.gpu import TritonBackend, routes
from hf_moe_shard.kernels.gpu.dot import dot
from hf_moe_shard.kernels.gpu.launch import Launcher
from hf_moe_shard.kernels.gpu.routes import ONLY, THRESHOLDS_VARIABLE, Thresholds
from tests.families import adapt, load
from tests.weights import make_weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REFERENCE = Backend()


@dataclass(frozen=True)
class WithoutDecoder(NF4):
    pass


@pytest.fixture
def gpu():
    return TritonBackend()


@pytest.fixture
def launches(monkeypatch):
    """The name of each kernel launched, marked if it ran a row per program."""
    seen, launch = [], Launcher.__call__

    def record(self, *args):
        seen.append((name := self.kernel.__name__) + ("_few" if name == "_matmul" and self.fixed[-3] == 1 else ""))
        launch(self, *args)

    monkeypatch.setattr(Launcher, "__call__", record)
    return seen


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Fresh memory is often zero, which would hide a row that nothing wrote."""
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: new_empty(*args, **options).fill_(99))


def random(*size, dtype=torch.float32):
    return torch.randn(size, device=DEVICE).to(dtype)


def error(actual, expected):
    return (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)


def check_matmul(gpu, weight, counts, transpose=False, spare=2, rank=3):
    experts, columns, depth = weight.shape
    columns, depth = (depth, columns) if transpose else (columns, depth)
    rows, offsets = sum(counts) + spare, torch.tensor([0, *counts], device=DEVICE).cumsum(0).int()
    options = {
        "gather": torch.randint(9, (rows,), dtype=torch.int32, device=DEVICE),
        "transpose": transpose,
        "low_rank": LowRank(random(rows, rank), random(experts, *((rank, columns) if transpose else (columns, rank)))),
        "bias": random(experts, columns),
    }
    x = random(9, depth)
    assert error(gpu.matmul(x, weight, offsets, **options), REFERENCE.matmul(x, weight, offsets, **options)) < 2e-6


def small_nf4(experts, format=None):
    format, shape = format or NF4(32), Shape(experts, 20, 96)
    return Weight(format, format.pack(random(*shape)), shape)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    ("route", "kernels"), [("few", ["_matmul_few"]), ("fused", ["_matmul"]), ("scratch", ["_decode", "_matmul"])]
)
def test_each_route(gpu, launches, route, kernels, transpose):
    gpu.thresholds = ONLY[route]
    check_matmul(gpu, make_weight("nf4-32-double", 3, DEVICE)[0], [1, 0, 1], transpose, spare=1, rank=19)
    assert launches == kernels


@pytest.mark.parametrize("counts", [[0, 0, 0, 0], [0, 0, 0, 130], [64, 65, 0, 1]], ids=str)
def test_groups_that_are_empty_or_span_tiles(gpu, counts):
    check_matmul(gpu, small_nf4(4), counts, spare=70)


def test_the_route_follows_rows_per_expert(gpu, launches):
    gpu.thresholds = Thresholds(few=1, scratch=3)
    for counts in ([1, 1], [3, 2], [6, 0]):
        check_matmul(gpu, small_nf4(2), counts, spare=0)
    assert launches == ["_matmul_few", "_matmul", "_decode", "_matmul"]


def test_scratch_is_bounded(gpu, launches, monkeypatch):
    gpu.thresholds = ONLY["scratch"]
    monkeypatch.setattr(routes, "SCRATCH_BYTES", 2 * 20 * 96 * 4)
    check_matmul(gpu, small_nf4(5), [70, 2, 0, 3, 1])
    assert launches == ["_decode", "_matmul"] * 3


def test_a_format_without_a_decoder_goes_a_piece_at_a_time(gpu, launches, monkeypatch):
    monkeypatch.setattr(routes, "REFERENCE_VALUES", 1)
    check_matmul(gpu, small_nf4(3, WithoutDecoder(32)), [5, 0, 4], transpose=True)
    assert launches == ["_matmul"] * 3


@pytest.mark.parametrize("transpose", [False, True])
def test_a_dense_product_is_ours_only_with_an_update(gpu, launches, transpose):
    weight, x = float_weight(random(67, 67)), random(70, 67)
    for update, kernels in (
        (None, []),
        (LowRank(random(70, 2), random(*((2, 67) if transpose else (67, 2)))), ["_matmul"]),
    ):
        options = {"transpose": transpose, "low_rank": update, "bias": random(67)}
        assert error(gpu.matmul(x, weight, **options), REFERENCE.matmul(x, weight, **options)) < 2e-6
        assert launches == kernels


def test_work_longer_than_a_block(gpu):
    choices = torch.randint(-1, 4, (700, 3), device=DEVICE)
    assert all(map(torch.equal, gpu.route(choices, 3), REFERENCE.route(choices, 3)))
    left, right = random(1100, 3), random(1100, 20)
    assert error(gpu.outer(left, right), REFERENCE.outer(left, right)) < 2e-6

    logits, labels = random(2, 9000), torch.tensor([8999, 8500], device=DEVICE)
    logits[1, :8300] = -torch.inf
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    assert error(gpu.cross_entropy_(logits, labels, LogitTransform(), 0), expected) < 2e-6
    assert logits.isfinite().all()


def test_bf16_rows_do_not_narrow_an_fp32_factor(gpu, monkeypatch):
    if DEVICE == "cpu":
        # The interpreter keeps bf16 as its bits, and would multiply those as integers.
        def widened(tile):
            return interpreter.TensorHandle(
                (tile.data.astype(np.uint32) << 16).view(np.float32), triton.language.float32
            )

        plain = interpreter.InterpreterBuilder.create_dot
        monkeypatch.setattr(
            interpreter.InterpreterBuilder,
            "create_dot",
            lambda self, a, b, *rest: plain(self, widened(a), widened(b), *rest),
        )
    x, factor, reduced = random(20, 96, dtype=torch.bfloat16), random(16, 96), random(20, 16)
    assert error(gpu.matmul(x, float_weight(factor), out_dtype=torch.float32), x.float() @ factor.T) < 2e-5
    assert error(gpu.outer(reduced, x)[0], reduced.T @ x.float()) < 2e-5


@pytest.mark.parametrize("normed", [False, True])
def test_rotary_against_transformers(gpu, normed):
    """Two rows share their angles. There are more heads than a program takes at once, and of no power of two."""
    heads, angles = [random(6, count * 12).requires_grad_() for count in (18, 2)], (random(3, 12), random(3, 12))
    gains, grads = (random(12), random(12)) if normed else (None, None), (random(6, 216), random(6, 24))
    split = [x.view(2, 3, -1, 12) for x in heads]
    split = (
        [torch.nn.functional.rms_norm(x, [12], w, 0.1) for x, w in zip(split, gains, strict=True)] if normed else split
    )
    expected = [x.reshape(6, -1) for x in apply_rotary_pos_emb(*split, *(x[None] for x in angles), unsqueeze_dim=2)]
    expected += torch.autograd.grad(expected, heads, grads)
    for backend in (gpu, REFERENCE):
        found = *backend.rotate(*heads, *angles, gains, 0.1), *backend.rotate(*heads, *angles, gains, 0.1, grads)
        assert max(map(error, found, expected)) < 2e-6


def test_a_missing_compiler_is_named_with_its_remedy(gpu, monkeypatch):
    def fail(*args, **options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(type(dot), "run", fail)
    with pytest.raises(RuntimeError, match=r"(?s)Failed to find C compiler.*apt install gcc.*=reference"):
        gpu.rms_norm(random(2, 59), random(59), 1e-6)


def test_sizes_that_would_read_out_of_bounds_are_refused(gpu):
    weight, x, offsets = small_nf4(2), random(8, 96), torch.tensor([0, 3, 8], dtype=torch.int32, device=DEVICE)
    for message, arguments, options in [
        ("width 95", (x[:, 1:], weight, offsets), {}),
        ("among 1 experts", (x, weight), {}),
        ("but has 0", (x, weight._replace(data=weight.data[:0]), offsets), {}),
        ("LoRA factor", (x, weight, offsets), {"low_rank": LowRank(random(8, 4), random(2, 4, 20))}),
        ("bias", (x, weight, offsets), {"bias": random(20)}),
        ("and meta", (x, weight, offsets.to("meta")), {}),
    ]:
        with pytest.raises(ValueError, match=message):
            gpu.matmul(*arguments, **options)


def test_thresholds_from_the_environment(monkeypatch):
    monkeypatch.setenv(THRESHOLDS_VARIABLE, "0.5,inf")
    assert TritonBackend().thresholds == (0.5, float("inf"))
    monkeypatch.setenv(THRESHOLDS_VARIABLE, "fast")
    with pytest.raises(ValueError, match=THRESHOLDS_VARIABLE):
        TritonBackend()


def test_launches_do_not_grow_with_the_number_of_experts(checkpoint, launches, monkeypatch):
    models = [adapt(load(checkpoint(num_experts=n, num_hidden_layers=1), expert_format="nf4")) for n in (4, 12)]
    monkeypatch.setenv(BACKEND_VARIABLE, "triton")
    counts = []
    for model in models:
        launches.clear()
        block = model.to(DEVICE).get_base_model().model.layers[0].mlp
        block(torch.randn(1, 16, model.config.hidden_size, device=DEVICE, requires_grad=True)).sum().backward()
        counts.append(len(launches))
    assert counts[0] == counts[1] > 0
