import bitsandbytes.functional as bnb
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_moe_shard.formats import NF4, Shape
from hf_moe_shard.formats.nf4 import SCALE_LEVELS
from hf_moe_shard.kernels import backend_for


@pytest.mark.parametrize("block_size", [32, 64, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_are_bitsandbytes(block_size, dtype):
    values, format = torch.randn(3, 40, 512).to(dtype), NF4(block_size)
    expected = bnb.dequantize_4bit(*bnb.quantize_4bit(values.float(), blocksize=block_size, quant_type="nf4"))
    assert torch.equal(format.decode(format.pack(values), Shape(*values.shape)), expected)


def test_double_quantization_is_bitsandbytes_on_each_expert():
    values, format = torch.randn(2, 70, 512), NF4(double_quant=True)
    decoded = format.decode(format.pack(values), Shape(*values.shape))
    assert torch.equal(SCALE_LEVELS, bnb.create_dynamic_map())
    for ours, matrix in zip(decoded, values, strict=True):
        theirs = bnb.dequantize_4bit(*bnb.quantize_4bit(matrix, quant_type="nf4", compress_statistics=True))
        # Its CPU kernel finds a scale's level through a coarse table, and sometimes takes the neighbour.
        assert torch.isclose(ours, theirs, rtol=1e-5).float().mean() > 0.97
        assert (ours - matrix).norm() <= 1.0005 * (theirs - matrix).norm()


@given(outputs=st.integers(1, 40), blocks=st.integers(1, 9), double=st.booleans(), exponent=st.integers(-30, 30))
def test_the_cpu_packer_gives_the_reference_bytes(outputs, blocks, double, exponent):
    values, format = torch.randn(2, outputs, 32 * blocks) * 10.0**exponent, NF4(32, double)
    values[0, 0] = 0
    packed = backend_for(values.device).pack(format, values)
    assert packed.shape == (2, format.expert_bytes(Shape(*values.shape)))
    assert torch.equal(packed, format.pack(values))
    assert torch.equal(packed[1], format.pack(values[1:])[0])
