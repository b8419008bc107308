"""What the interpreter would forgive a decoder and a card would not, and the cases that the seeded weights miss."""

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from hf_moe_shard.formats import FP8, GGUF, Int4, Joined, Shape, Weight
from hf_moe_shard.kernels.gpu import TritonBackend
from hf_moe_shard.kernels.gpu.decoders import aligned, has_decoder, unwrapped, weight_arguments
from hf_moe_shard.kernels.gpu.routes import ONLY
from hf_moe_shard.kernels.reference import note_slow_path
from tests.weights import WEIGHT_KINDS, ggml_blocks, make_weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_decodes(weight):
    weight = weight._replace(data=weight.data.to(DEVICE))
    decoded = TritonBackend().decode(weight, torch.float32)
    torch.testing.assert_close(decoded, weight.decode(), rtol=0, atol=0, equal_nan=True)


def joined(first, second, rows):
    data = torch.cat([ggml_blocks(type, 2, rows, 32).flatten(1) for type in (first, second)], dim=1)
    return Weight(Joined(GGUF(first), GGUF(second)), data, Shape(2, 2 * rows, 32))


@pytest.mark.skipif(DEVICE == "cuda", reason="watches the interpreter's loads")
@pytest.mark.parametrize("kind", [kind for kind in WEIGHT_KINDS if "no-decoder" not in kind])
def test_loads_are_aligned_and_in_bounds(kind, monkeypatch):
    weight = unwrapped(WEIGHT_KINDS[kind](2))
    in_place, ((tables, *_), *_) = weight_arguments(weight)
    data = weight.data if in_place else aligned(weight.data)
    assert data.data_ptr() == weight.data.data_ptr()
    spans = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in (data, tables) if x is not None]
    load, sizes = interpreter.InterpreterBuilder.create_masked_load, []

    def watched(self, pointers, mask, *rest, **options):
        size, addresses = pointers.get_element_ty().primitive_bitwidth // 8, pointers.data[mask.data.astype(bool)]
        assert not (addresses % size).any()
        assert np.any([(start <= addresses) & (addresses + size <= end) for start, end in spans], axis=0).all()
        sizes.append(size)
        return load(self, pointers, mask, *rest, **options)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", watched)
    TritonBackend().decode(weight, torch.float32)
    assert sizes


def test_every_fp8_code():
    codes, format = torch.arange(256, dtype=torch.uint8).view(1, 1, 256), FP8(96)
    assert_decodes(Weight(format, format.assemble(codes, torch.tensor([[[1e-3, 1.0, 7.0]]])), Shape(1, 1, 256)))


def test_the_smallest_mxfp4_scales():
    data = ggml_blocks("MXFP4", 1, 4, 32)
    data[0, :, 0] = torch.arange(4)
    assert_decodes(Weight(GGUF("MXFP4"), data.flatten(1), Shape(1, 4, 32)))


def test_an_order_for_each_row():
    format, codes, zeros = Int4(32, ordered_rows=1), torch.randint(16, (1, 64)).byte(), torch.tensor([[3, 16]]).byte()
    rows = [format.assemble(codes, torch.randn(1, 2).half(), zeros, torch.randperm(64) // 32) for _ in range(3)]
    assert_decodes(Weight(format, torch.cat(rows), Shape(1, 3, 64)))


@pytest.mark.parametrize("type", ["Q8_0", "F32"])
@pytest.mark.parametrize("start", [0, 1])
def test_halves_at_any_address(type, start):
    halves = ggml_blocks(type, 2, 2, 3, 32).flatten(2)
    # A gap between the halves that is odd when `start` is even.
    memory = halves.new_zeros(2, 2, halves.shape[2] + 1 + start, device=DEVICE)
    data = memory[..., start : start + halves.shape[2]].copy_(halves)
    assert_decodes(Weight(GGUF(type), data, Shape(2, 6, 32)))


def test_halves_that_would_be_misaligned_take_the_reference():
    for rows in (17, 18):
        weight = joined("MXFP4", "Q8_0", rows)
        assert has_decoder(weight) == (rows == 18)
        assert_decodes(weight)


@pytest.mark.parametrize("transpose", [False, True])
def test_a_row_at_a_time(transpose):
    gpu, (weight, values) = TritonBackend(), make_weight("halves-mixed", 1, DEVICE)
    gpu.thresholds, matrix = ONLY["few"], values[0] if transpose else values[0].T
    x = torch.randn(1, len(matrix), device=DEVICE)
    torch.testing.assert_close(gpu.matmul(x, weight, transpose=transpose), x @ matrix)


def test_a_format_without_a_decoder_says_so_once(caplog):
    note_slow_path.cache_clear()
    gpu, (weight, _) = TritonBackend(), make_weight("IQ2_XXS-no-decoder", 1, DEVICE)
    for _ in range(2):
        gpu.matmul(torch.randn(3, weight.shape.inputs, device=DEVICE), weight)
    assert caplog.text.count("has no triton decoder") == 1
