"""Checkpoints whose tensors Transformers joins, splits or transposes as it loads them."""

from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from hf_moe_shard.models import loading
from hf_moe_shard.models.checkpoints.entries import OpenFile
from hf_moe_shard.models.structure import stored_matrices
from tests import sweep
from tests.families import load, load_stock
from tests.models.test_quantized_checkpoints import assert_holds_packed
from tests.packers import modelopt_fp8, quantize_layers
from tests.small_configs import PER_FAMILY, small_config

QWEN3_VL = "Qwen/Qwen3-VL-30B-A3B-Instruct"
RULES = {
    "stack and join": "Qwen/Qwen3-30B-A3B",
    "stack": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "transpose": QWEN3_VL,
    "transpose if need be": QWEN3_VL,
    "join stacks": "step3p7",
    "join dense rows": "nvidia/MiniMax-M3-NVFP4",
    "interleave and chunk": "inkling_mm_model",
    "deal experts to two stacks": "ernie4_5_vl_moe",
    "split": "lara_mini",
}
NF4 = {"expert_format": "nf4", "dense_format": "nf4", "nf4_block_size": 32}


@pytest.fixture(scope="module", params=RULES)
def saved(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("converted"), RULES[request.param]
    with patch.dict(PER_FAMILY, inkling_vision={"patch_size": 2, "n_layers": 3}):
        sweep.write_stock(name, folder)
    if request.param == "transpose":
        tensors = load_file(folder / "model.safetensors")
        turned = {key: (value.mT if key.endswith("_proj") else value).contiguous() for key, value in tensors.items()}
        save_file({key: value.clone() for key, value in turned.items()}, folder / "model.safetensors")
    whole = type(small_config(name)) in AutoModelForImageTextToText._model_mapping
    return folder, {"auto": AutoModelForImageTextToText} if whole else {}


@pytest.fixture
def reads(monkeypatch):
    """How many bytes are read from each file, in a load that takes one expert at a time."""
    counts, read = Counter(), OpenFile.read
    monkeypatch.setattr(OpenFile, "read", lambda f, at, size: counts.update({f.path: size}) or read(f, at, size))
    monkeypatch.setattr(loading, "PIECE_VALUES", 1)
    return counts


def assert_read_once(reads):
    assert reads
    for path, size in reads.items():
        assert size <= 1.02 * Path(path).stat().st_size


def test_packing_reads_each_byte_once_and_gives_stocks_values(saved, reads):
    ours = load(saved[0], **saved[1], **NF4)
    assert_read_once(reads)
    stock = load_stock(saved[0], like=ours, **saved[1])
    assert_holds_packed(ours, stock)
    for name, value in ours.state_dict().items():
        assert value.dtype == torch.uint8 or torch.equal(value, stock.state_dict()[name]), name


def test_packed_weights_stay_packed(saved, reads, tmp_path):
    def layer(weight):
        tensors, values = modelopt_fp8(torch.squeeze)(weight)
        return {end: tensors[end] for end in (".weight", ".weight_scale")}, values

    def parameter(weight):
        tensors, values = layer(weight)
        return {end.removeprefix(".weight"): tensor for end, tensor in tensors.items()}, values

    packers = {r"\.experts\.\w+_(proj|weight)$": parameter, r"^(?!.*vis).*layers\..*(_proj|w\d|_dn)\.weight$": layer}
    packed, decoded = quantize_layers(saved[0], tmp_path, packers, {"quant_method": "fp8"})
    ours = load(packed, **saved[1])
    assert_read_once(reads)
    assert_holds_packed(ours, load_stock(decoded, **saved[1]))
    for name, module, attribute in stored_matrices(ours):
        if ".layers." in name and "vis" not in name and ("in_proj_" in name or "gate_up_proj" in name):
            assert module.is_packed(attribute), name
