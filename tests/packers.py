"""Quantized checkpoints written by each format's own library, and the values that the library decodes from them."""

import ast
import json
import math
import sys
import tarfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file


@cache
def from_source(project, path, *names):
    """Definitions from a library that cannot be installed here, run from the archive that `make test` downloads."""
    archive = next(Path(sys.prefix, "packers").glob(f"{project}-*.tar.gz"), None)
    if archive is None:
        pytest.skip(f"`make test` downloads {project}")
    with tarfile.open(archive) as tar:
        tree = ast.parse(tar.extractfile(f"{archive.name.removesuffix('.tar.gz')}/{path}").read())
    scope = {"torch": torch, "t": torch, "nn": torch.nn, "np": np, "math": math, "transformers": transformers}
    scope |= dict.fromkeys(["log", "THREADPOOLCTL", "QuantizeConfig"], MagicMock()) | {
        "BaseQuantLinear": torch.nn.Module
    }
    scope |= {"get_best_device": lambda: "cpu", "_ConvNd": torch.nn.Conv1d}
    scope |= {"_torch_left_shift": torch.bitwise_left_shift, "_torch_right_shift": torch.bitwise_right_shift}
    for node in ast.walk(tree):
        if getattr(node, "name", None) in names or ast.unparse(getattr(node, "targets", [tree.body[0]])[0]) in names:
            exec(compile(ast.Module([node], []), path, "exec"), scope)
    return SimpleNamespace(**scope)


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def _ranges(weight, size):
    groups = weight.unflatten(1, (-1, size))
    low, high = groups.amin(-1), groups.amax(-1)
    scales = ((high - low) / 14).half().float()
    return scales, (-low / scales).ceil().clamp(1, 15)


def awq(weight):
    layer = from_source("autoawq", "awq/modules/linear/gemm.py", "WQLinear_GEMM").WQLinear_GEMM
    names = "AWQ_REVERSE_ORDER", "unpack_awq", "reverse_awq_order", "dequantize_gemm"
    decode = from_source("autoawq", "awq/utils/packing_utils.py", *names).dequantize_gemm
    scales, zeros = _ranges(weight, 32)
    weight = weight.clamp(max=((15 - zeros) * scales).repeat_interleave(32, 1))
    packed = layer.from_linear(_linear(weight), 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    tensors = {f".{name}": getattr(packed, name) for name in ("qweight", "qzeros", "scales")}
    return tensors, decode(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T


def gptq(version, ordered):
    def pack(weight):
        names = "pack_original", "dequantize_weight", "_dequantize_from_codes"
        library = from_source("gptqmodel", "gptqmodel/nn_modules/qlinear/__init__.py", *names)
        layer = type("Layer", (torch.nn.Module,), {name: getattr(library, name) for name in names})()
        shifts = torch.arange(0, 32, 4, dtype=torch.int32)
        vars(layer).update(bits=4, maxq=15, pack_factor=8, pack_dtype_bits=32, planar=False, pack_dtype=torch.int32)
        vars(layer).update(in_features=weight.shape[1], out_features=len(weight))
        vars(layer).update(pack_np_dtype=np.int32, pack_np_math_dtype=np.uint32, dequant_dtype=torch.int8)
        vars(layer).update(wf_unsqueeze_zero=shifts[None, None], wf_unsqueeze_neg_one=shifts[None, :, None])
        layer._init_wf_unsqueeze_buffers = lambda: None
        order = torch.randperm(weight.shape[1]) if ordered else torch.arange(weight.shape[1])
        layer.pack_original(_linear(weight), *_ranges(weight[:, order], 32), (order.argsort() // 32).int())
        scales, layer.scales = layer.scales, layer.scales.float()
        values = layer.dequantize_weight().T
        if version == 1:
            name = "convert_gptq_v2_to_v1_format_module"
            layer.qzero_format = lambda **_: None
            getattr(from_source("gptqmodel", "gptqmodel/utils/model.py", name), name)(layer, layer)
        return {f".{name}": getattr(layer, name) for name in ("qweight", "qzeros", "g_idx")} | {
            ".scales": scales
        }, values

    return pack


def compressed(**weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    format = "pack-quantized" if weights["num_bits"] == 4 else "float-quantized"
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)

    def pack(weight):
        groups = weight.unflatten(1, (-1, weights.get("group_size") or weight.shape[1]))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        compressor = BaseCompressor.get_value_from_registry(format)
        tensors = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return {f".{name}": value for name, value in tensors.items()}, compressor.decompress(tensors, scheme)["weight"]

    return pack, {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
    }


def bitsandbytes(nested):
    def pack(weight):
        codes, state = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=nested)
        tensors = {f".weight.{name}": value.clone() for name, value in state.as_dict(packed=True).items()}
        return tensors | {".weight": codes}, bnb.dequantize_4bit(codes, state)

    return pack, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def block_fp8(weight):
    blocks = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 16))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {".weight": values.reshape(weight.shape), ".weight_scale_inv": scales[:, 0, :, 0]}
    return tensors, (values.float() * scales).reshape(weight.shape)


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
PACKERS = {
    "awq": lambda: (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}),
    "gptq-v1": lambda: (gptq(1, False), _GPTQ),
    "gptq-v2-ordered": lambda: (gptq(2, True), _GPTQ | {"checkpoint_format": "gptq_v2", "desc_act": True}),
    "compressed-symmetric": lambda: compressed(num_bits=4, strategy="group", group_size=32),
    "compressed-zero-point": lambda: compressed(num_bits=4, strategy="group", group_size=64, symmetric=False),
    "compressed-fp8": lambda: compressed(num_bits=8, type="float", strategy="channel"),
    "bitsandbytes": lambda: bitsandbytes(False),
    "bitsandbytes-nested": lambda: bitsandbytes(True),
    "block-fp8": lambda: (block_fp8, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}),
}


def quantize_checkpoint(source, folder, method):
    """Writes `packed` and `decoded` in `folder`."""
    pack, settings = PACKERS[method]()
    packed, decoded = {}, load_file(Path(source, "model.safetensors"))
    for name, weight in decoded.items():
        if name.endswith(("_proj.weight", "_linear.weight", "w1.weight", "w2.weight", "w3.weight")):
            tensors, decoded[name] = pack(weight)
            packed |= {name.removesuffix(".weight") + suffix: value for suffix, value in tensors.items()}
        else:
            packed[name] = weight
    return write_pair(source, folder, packed, decoded, settings)


def write_pair(source, folder, packed, decoded, settings):
    config = json.loads(Path(source, "config.json").read_text())
    for name, tensors, extra in (("packed", packed, {"quantization_config": settings}), ("decoded", decoded, {})):
        (folder / name).mkdir(parents=True)
        save_file({key: value.contiguous() for key, value in tensors.items()}, folder / name / "model.safetensors")
        (folder / name / "config.json").write_text(json.dumps(config | extra))
    return folder / "packed", folder / "decoded"
