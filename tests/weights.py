"""A seeded weight in each format, with the values that it holds. Add a format here and every backend is tested on it."""

import torch

from hf_moe_shard.formats import NF4, Float, Shape, Weight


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


WEIGHT_KINDS = {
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
