"""A seeded weight in each format, with its values. Add a format here and every backend is tested on it."""

import math

import gguf
import numpy as np
import torch

from hf_moe_shard.formats import FP8, GGUF, NF4, NVFP4, Float, Int4, Int8, Joined, Shape, Weight


def _float(dtype, transposed=False):
    def make(experts):
        values = (torch.randn(experts, 37, 70) / 8).to(dtype)
        return Weight(Float(transposed), values.mT.contiguous() if transposed else values, Shape(*values.shape))

    return make


def _packed(format, outputs, inputs):
    def make(experts):
        values = torch.randn(experts, outputs, inputs) / 8
        return Weight(format, format.pack(values), Shape(*values.shape))

    return make


def ggml_blocks(type, *sizes):
    """Random bytes reach every bit of a block. Those that make its scales wild are drawn again."""
    format, kind = GGUF(type), gguf.GGMLQuantizationType[type]
    count, generator = math.prod(sizes) // format.block[0], np.random.default_rng(int(torch.randint(99, ())))
    if format.block[0] == 1:
        return torch.from_numpy(gguf.quantize(generator.normal(0, 0.1, sizes).astype("f4"), kind).view("u1"))
    kept = np.empty((0, format.block[1]), np.uint8)
    while len(kept) < min(count, 64):
        blocks = generator.integers(0, 256, (4096, format.block[1]), np.uint8)
        with np.errstate(all="ignore"):
            peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
        kept = np.concatenate([kept, blocks[(peaks > 0.02) & (peaks < 0.15)]])
    return torch.from_numpy(kept[generator.integers(0, len(kept), count)]).view(*sizes[:-1], -1)


def _gguf(type, inputs=768):
    return lambda experts: Weight(
        GGUF(type), ggml_blocks(type, experts, 21, inputs).flatten(1), Shape(experts, 21, inputs)
    )


def _int4(format, outputs, inputs):
    def matrix(rows):
        codes, zeros = (torch.randint(1 << format.bits, (rows, n)).byte() for n in (inputs, format.groups(inputs)))
        order = torch.randperm(inputs) // format.group_size if format.ordered_rows else None
        return format.assemble(
            codes, (torch.randn(zeros.shape) / (3 << format.bits)).to(format.scale_type), zeros, order
        )

    def make(experts):
        rows = format.ordered_rows or outputs
        data = [torch.cat([matrix(rows) for _ in range(outputs // rows)]) for _ in range(experts)]
        return Weight(format, torch.stack(data), Shape(experts, outputs, inputs))

    return make


def _fp8(experts):
    values = (torch.randn(experts, 21, 608) * torch.logspace(-3, 2, 608)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return Weight(FP8(), FP8().assemble(values, torch.rand(experts, 21, 5) / 200), Shape(*values.shape))


def _nvfp4(experts):
    """Every scale that can be, subnormal ones too, and a row length that needs padding."""
    codes, scales = (torch.randint(top, (experts, 21, n)).byte() for top, n in ((16, 608), (127, 38)))
    return Weight(NVFP4(), NVFP4().assemble(codes, scales, torch.rand(experts, 21, 1) / 999), Shape(*codes.shape))


def _halves(first, second):
    def make(experts):
        halves = [ggml_blocks(type, experts, 13, 256).flatten(1) for type in (first, second)]
        if first == second:
            return Weight(GGUF(first), torch.stack(halves).transpose(0, 1), Shape(experts, 26, 256))
        return Weight(Joined(GGUF(first), GGUF(second)), torch.cat(halves, dim=1), Shape(experts, 26, 256))

    return make


WEIGHT_KINDS = {
    "int4-128": _int4(Int4(128), 21, 576),
    "int4-96-bf16": _int4(Int4(96, "bfloat16"), 21, 672),
    "int4-ordered": _int4(Int4(32, "float32", ordered_rows=11), 22, 288),
    "int8-96": _int4(Int8(96), 21, 672),
    "int8-ordered": _int4(Int8(32, "float32", ordered_rows=11), 22, 96),
    "fp8": _fp8,
    "nvfp4": _nvfp4,
    **{type: _gguf(type) for type in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")},
    **{type: _gguf(type, 544) for type in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "F16", "BF16")},
    "IQ2_XXS-no-decoder": _gguf("IQ2_XXS", 256),
    "halves-apart": _halves("Q4_K", "Q4_K"),
    "halves-alternate": lambda experts: Weight(
        GGUF("MXFP4"), ggml_blocks("MXFP4", 2, experts, 19, 96).movedim(0, 2), Shape(experts, 38, 96)
    ),
    "halves-mixed": _halves("Q4_K", "Q6_K"),
    "fp32": _float(torch.float32),
    "fp16": _float(torch.float16),
    "bf16-transposed": _float(torch.bfloat16, transposed=True),
    "nf4": _packed(NF4(), 37, 576),
    "nf4-32-double": _packed(NF4(32, double_quant=True), 131, 96),
    "nf4-512": _packed(NF4(512), 18, 512),
}


def make_weight(kind, experts, device):
    weight = WEIGHT_KINDS[kind](experts)
    return weight._replace(data=weight.data.to(device)), weight.decode().to(device)
