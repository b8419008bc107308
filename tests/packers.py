"""Quantized checkpoints written by each format's own library, and the values that the library decodes from them."""

import ast
import json
import math
import re
import sys
import tarfile
import zipfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
import torch.distributed.tensor
import transformers
from safetensors.torch import load_file, save_file


@cache
def from_source(project, path, *names):
    """Definitions from a library that cannot be installed here, run from the archive that `make test` downloads."""
    archive = next(Path(sys.prefix, "packers").glob(f"{project}-*"), None)
    if archive is None:
        pytest.skip(f"`make test` downloads {project}")
    if archive.suffix == ".whl":
        tree = ast.parse("\n".join(zipfile.Path(archive, each).read_text() for each in path.split()))
    else:
        with tarfile.open(archive) as tar:
            tree = ast.parse(tar.extractfile(f"{archive.name.removesuffix('.tar.gz')}/{path}").read())
    scope = {"torch": torch, "t": torch, "nn": torch.nn, "np": np, "math": math, "transformers": transformers}
    scope |= dict.fromkeys(["log", "THREADPOOLCTL", "QuantizeConfig"], MagicMock()) | {
        "BaseQuantLinear": torch.nn.Module
    }
    scope |= {"get_best_device": lambda: "cpu", "_ConvNd": torch.nn.Conv1d}
    scope |= {"_torch_left_shift": torch.bitwise_left_shift, "_torch_right_shift": torch.bitwise_right_shift}
    scope |= {"F": torch.nn.functional, "DTensor": torch.distributed.tensor.DTensor, "Any": object}
    scope |= {"_refuse_dtensor": MagicMock(), "get_packing_device": lambda device: "cpu"}
    for node in ast.walk(tree):
        name = (
            ast.unparse(node.targets[0])
            if isinstance(node, ast.Assign) and not node.col_offset
            else getattr(node, "name", None)
        )
        if isinstance(node, ast.stmt) and name in names:
            exec(compile(ast.Module([node], []), path, "exec"), scope)
    return SimpleNamespace(**scope)


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def _ranges(weight, size, top=15):
    groups = weight.unflatten(1, (-1, size))
    low, high = groups.amin(-1), groups.amax(-1)
    scales = ((high - low) / (top - 1)).half().float()
    return scales, (-low / scales).ceil().clamp(1, top)


def awq(weight):
    layer = from_source("autoawq", "awq/modules/linear/gemm.py", "WQLinear_GEMM").WQLinear_GEMM
    names = "AWQ_REVERSE_ORDER", "unpack_awq", "reverse_awq_order", "dequantize_gemm"
    decode = from_source("autoawq", "awq/utils/packing_utils.py", *names).dequantize_gemm
    scales, zeros = _ranges(weight, 32)
    weight = weight.clamp(max=((15 - zeros) * scales).repeat_interleave(32, 1))
    packed = layer.from_linear(_linear(weight), 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    tensors = {f".{name}": getattr(packed, name) for name in ("qweight", "qzeros", "scales")}
    return tensors, decode(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T


def gptq(version, ordered, bits=4):
    top = 2**bits - 1

    def pack(weight):
        names = "pack_original", "dequantize_weight", "_dequantize_from_codes"
        library = from_source("gptqmodel", "gptqmodel/nn_modules/qlinear/__init__.py", *names)
        layer = type("Layer", (torch.nn.Module,), {name: getattr(library, name) for name in names})()
        shifts = torch.arange(0, 32, bits, dtype=torch.int32)
        vars(layer).update(bits=bits, maxq=top, pack_factor=32 // bits, pack_dtype_bits=32, planar=False)
        vars(layer).update(pack_dtype=torch.int32)
        vars(layer).update(in_features=weight.shape[1], out_features=len(weight))
        vars(layer).update(pack_np_dtype=np.int32, pack_np_math_dtype=np.uint32, dequant_dtype=torch.int16)
        vars(layer).update(wf_unsqueeze_zero=shifts[None, None], wf_unsqueeze_neg_one=shifts[None, :, None])
        layer._init_wf_unsqueeze_buffers = lambda: None
        order = torch.randperm(weight.shape[1]) if ordered else torch.arange(weight.shape[1])
        layer.pack_original(_linear(weight), *_ranges(weight[:, order], 32, top), (order.argsort() // 32).int())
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


def auto_round(module, bits=4, size=32):
    """`module` is the one that AutoRound picks for a `packing_format`."""

    def pack(weight):
        files = "auto_round/utils/bit_packing.py auto_round_extension/torch/qlinear_torch.py"
        files += f" auto_round_extension/torch/{module}.py"
        names = "SUPPORTED_BITS", "requires_generic_bit_packing", "GenericBitPackingMixin"
        layer = from_source("auto_round", files, *names, "QuantLinear").QuantLinear(bits, size, *weight.T.shape, False)
        layer.device = "cpu"
        layer.pack(_linear(weight), *_ranges(weight, size, 2**bits - 1))
        tensors = {f".{name}": getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
        layer.scales = layer.scales.float()
        return tensors, layer(torch.eye(weight.shape[1])).T

    return pack


def modelopt(kind):
    files = "utils/core_utils", "utils/numeric_utils", "qtensor/base_qtensor", f"qtensor/{kind.lower()}_tensor"
    names = "reduce_amax", "reduce_block_amax", "reduce_block_padding", "BaseQuantizedTensor", "E2M1_MAX", "E4M3_MAX"
    names += "e2m1_bounds", "e2m1_values", "_cast_per_block_scale_to_fp8", "convert_quantization_axis_to_reduce_axis"
    names += ("_FP8_DTYPES",)
    paths = " ".join(f"modelopt/torch/quantization/{file}.py" for file in files)
    return getattr(from_source("nvidia_modelopt", paths, *names, f"{kind}QTensor"), f"{kind}QTensor")


def modelopt_nvfp4(weight):
    codes, scales, overall = modelopt("NVFP4").quantize(weight.clone(), 16)
    tensors = {".weight": codes._quantized_data, ".weight_scale": scales, ".weight_scale_2": overall}
    values = codes.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
    return tensors | {".input_scale": torch.tensor(0.1)}, values


def modelopt_mxfp4(weight):
    codes, scales = modelopt("MXFP4").quantize(weight, 32)
    tensors = {".weight": codes._quantized_data, ".weight_scale": scales.view(*weight.shape[:-1], -1)}
    return tensors, codes.dequantize(scale=scales, block_sizes={-1: 32})


def modelopt_fp8(saved_as, **how):
    """`saved_as` gives the scales the shape that ModelOpt's export does."""

    def pack(weight):
        codes, scales = modelopt("FP8").quantize(weight, **how)
        tensors = {".weight": codes._quantized_data, ".weight_scale": saved_as(scales), ".input_scale": torch.ones(())}
        return tensors, codes.dequantize(scale=scales, block_sizes=how.get("block_sizes"))

    return pack


def compressed(format=None, **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    format = format or ("pack-quantized" if weights["num_bits"] == 4 else "float-quantized")
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)

    def pack(weight):
        height, width = weights.get("block_structure") or (1, weights.get("group_size") or weight.shape[1])
        blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        overall = generate_gparam(weight.min(), weight.max()) if "nvfp4" in format else None
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, overall)
        compressor = BaseCompressor.get_value_from_registry(format)
        tensors = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        tensors = compressor.compress(tensors | ({"weight_global_scale": overall} if overall else {}), scheme)
        values = compressor.decompress(tensors, scheme)["weight"].float()
        if overall:
            # The library rounds to bf16, so repeat its last step in fp32.
            codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
            values, rounded = codes * (tensors["weight_scale"].float() / overall).repeat_interleave(16, 1), values
            torch.testing.assert_close(values, rounded, rtol=2**-8, atol=0)
        return {f".{name}": value for name, value in tensors.items()}, values

    groups = {"group_0": scheme.model_dump(mode="json")}
    return pack, {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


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

_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "data_type": "int"}
_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def _by_modelopt(pack, algorithm, **settings):
    return lambda: (pack, {"quant_method": "modelopt", "quant_algo": algorithm} | settings)


PACKERS |= {
    "modelopt-nvfp4": _by_modelopt(modelopt_nvfp4, "NVFP4"),
    "gptq-8bit": lambda: (gptq(1, False, 8), _GPTQ | {"bits": 8}),
}
OTHER_SPELLINGS = {
    "gptq-8bit-ordered": lambda: (gptq(2, True, 8), _GPTQ | {"bits": 8, "format": "gptq_v2", "desc_act": True}),
    "auto-round": lambda: (auto_round("qlinear_torch"), _ROUND | {"packing_format": "auto_round"}),
    "auto-round-gptq": lambda: (auto_round("qlinear_torch_zp"), _ROUND | {"packing_format": "auto_round:auto_gptq"}),
    "auto-round-awq": lambda: (awq, _ROUND | {"packing_format": "auto_round:auto_awq"}),
    "modelopt-mxfp4": _by_modelopt(modelopt_mxfp4, "MXFP4"),
    "modelopt-fp8": _by_modelopt(modelopt_fp8(torch.squeeze), "FP8"),
    "modelopt-fp8-channel": _by_modelopt(modelopt_fp8(torch.squeeze, axis=0), "FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt-fp8-block": _by_modelopt(
        modelopt_fp8(lambda s: s[:, None, :, None], block_sizes={-1: 32, -2: 32}), "FP8_PB_WO", group_size=32
    ),
    "compressed-nvfp4": lambda: compressed("nvfp4-pack-quantized", **_NVFP4, scale_dtype=torch.float8_e4m3fn),
    "compressed-mxfp4": lambda: compressed("mxfp4-pack-quantized", num_bits=4, **_MX),
    "compressed-mxfp8": lambda: compressed("mxfp8-quantized", num_bits=8, **_MX),
    "compressed-fp8-block": lambda: compressed(num_bits=8, type="float", strategy="block", block_structure=[16, 32]),
    "compressed-8bit": lambda: compressed("pack-quantized", num_bits=8, group_size=32, symmetric=False),
    "compressed-int8": lambda: compressed("int-quantized", num_bits=8, strategy="channel"),
    "compressed-int8-zero-point": lambda: compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
}
"""These are held in formats that `PACKERS` has too."""


def quantize_checkpoint(source, folder, method):
    """Writes `packed` and `decoded` in `folder`."""
    pack, settings = (PACKERS | OTHER_SPELLINGS)[method]()
    return quantize_layers(source, folder, {r"(_proj|_linear|w[123])\.weight$": pack}, settings)


def quantize_layers(source, folder, packers, settings):
    """Each matrix goes to the first packer whose pattern it has. A packer's names replace the matrix's ".weight"."""
    packed, decoded = {}, load_file(Path(source, "model.safetensors"))
    for name, weight in decoded.items():
        pack = next((pack for pattern, pack in packers.items() if re.search(pattern, name)), None)
        tensors, decoded[name] = pack(weight) if pack else ({}, weight)
        packed |= {name.removesuffix(".weight") + end: value for end, value in tensors.items()} or {name: weight}
    return write_pair(source, folder, packed, decoded, settings)


def write_pair(source, folder, packed, decoded, settings):
    config = json.loads(Path(source, "config.json").read_text())
    for name, tensors, extra in (("packed", packed, {"quantization_config": settings}), ("decoded", decoded, {})):
        (folder / name).mkdir(parents=True)
        save_file(
            {key: value.contiguous().clone() for key, value in tensors.items()}, folder / name / "model.safetensors"
        )
        (folder / name / "config.json").write_text(json.dumps(config | extra))
    return folder / "packed", folder / "decoded"
