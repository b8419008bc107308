"""An adapter in the forms that vLLM and llama.cpp load."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor

from ..models.checkpoints.gguf.config import ARCHITECTURES
from ..models.checkpoints.gguf.parts import placements
from ..models.structure import routers_of
from . import layers
from .folder import CONFIG_FILE, WEIGHTS_FILE
from .per_expert import PREFIX
from .saving import beyond_plain_lora, embeddings_changed

_FAMILIES = ("qwen3_moe", "qwen2_moe", "granitemoe", "mixtral", "olmoe")
_NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}


class _Matrix(NamedTuple):
    module: str
    role: str | None
    """`gate`, `up` or `down` for a stack of experts."""
    a: Tensor
    b: Tensor
    scale: float


def _matrices(model: PeftModel, target: str) -> Iterator[_Matrix]:
    """Gate and up apart, each with the A that they share."""
    feature = beyond_plain_lora(model.get_base_model(), "default")
    if feature or embeddings_changed(model, "default"):
        raise ValueError(f"{target} cannot load {feature or 'changed embeddings'} from an adapter: merge it instead")
    for name, layer in layers.adapted_layers(model, "default"):
        (module, _, matrix), (a, b, scale, _) = name.rpartition("."), layers.factors(layer, "default")
        a, b = a.detach(), b.detach()
        if matrix != "gate_up_proj":
            yield _Matrix(module, None if matrix == "weight" else matrix.removesuffix("_proj"), a, b, scale)
            continue
        halves = b.chunk(2, dim=1) if layer.get_base_layer().is_concatenated else (b[:, 0::2], b[:, 1::2])
        yield from (_Matrix(module, role, a, half, scale) for role, half in zip(("gate", "up"), halves, strict=True))


def _rescaled(matrix: _Matrix, scale: float) -> Tensor:
    """B, for a server that applies `scale`."""
    return matrix.b if math.isclose(scale, matrix.scale, rel_tol=1e-12) else matrix.b.float() * (matrix.scale / scale)


def write_vllm(model: PeftModel, folder: Path) -> None:
    """vLLM has one rank and one scale for an adapter, so smaller ranks are padded and other scales go into B."""
    base, matrices = model.get_base_model(), list(_matrices(model, "vLLM"))
    family = base.config.model_type
    if family not in _FAMILIES:
        raise ValueError(f"vLLM's names are known for {', '.join(_FAMILIES)}, and not for {family}")
    if len({matrix.role for matrix in matrices} - {None}) not in (0, 3):
        raise ValueError("vLLM needs all of an expert's projections adapted, or none: merge the adapter instead")
    rank, scale = max(matrix.a.shape[-2] for matrix in matrices), matrices[-1].scale or 1.0
    routers, tensors, targets = routers_of(base), {}, set()
    for matrix in matrices:
        padding, module = rank - matrix.a.shape[-2], matrix.module
        a, b = F.pad(matrix.a, (0, 0, 0, padding)), F.pad(_rescaled(matrix, scale), (0, padding))
        module = f"{module.rpartition('.')[0]}.gate" if module in routers else module
        numbered = family == "mixtral"
        module = module.replace(".mlp.", ".block_sparse_moe.") if numbered else module
        if matrix.role is None:
            pairs = {module: (a, b)}
        else:
            leaf = _NUMBERED[matrix.role] if numbered else f"{matrix.role}_proj"
            pairs = {f"{module}.{expert}.{leaf}": pair for expert, pair in enumerate(zip(a, b, strict=True))}
        for name, pair in pairs.items():
            targets.add(name.rpartition(".")[2])
            for side, factor in zip("AB", pair, strict=True):
                tensors[f"{PREFIX}{name}.lora_{side}.weight"] = factor.clone(memory_format=torch.contiguous_format)
    save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
    alpha = scale * rank
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base.base_id, "bias": "none"}
    config |= {"r": rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha, "target_modules": sorted(targets)}
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")


def write_gguf(model: PeftModel, path: Path) -> None:
    """llama.cpp scales each matrix by the adapter's one alpha over that matrix's rank."""
    import gguf

    config: Any = model.get_base_model().config
    architectures = {family: name for name, (family, _) in ARCHITECTURES.items() if family in _FAMILIES}
    if config.model_type not in architectures:
        raise ValueError(f"GGUF names are known for {', '.join(architectures)}, and not for {config.model_type}")
    matrices, placed = list(_matrices(model, "llama.cpp")), placements(architectures[config.model_type], config)
    alpha = float(torch.tensor((matrices[-1].scale or 1.0) * matrices[-1].a.shape[-2]))
    writer = gguf.GGUFWriter(path, architectures[config.model_type])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for matrix in matrices:
        key = f"{matrix.module}.{'down_proj' if matrix.role == 'down' else 'gate_up_proj' if matrix.role else 'weight'}"
        if key not in placed or (matrix.module == "lm_head" and config.tie_word_embeddings):
            raise ValueError(f"llama.cpp has no tensor for {matrix.module}: merge the adapter instead")
        b, (name, rows, _) = _rescaled(matrix, alpha / matrix.a.shape[-2]), placed[key].parts[matrix.role == "up"]
        for side, factor in (("a", matrix.a), ("b", b if matrix.role else b[rows])):
            writer.add_tensor(f"{name}.lora_{side}", factor.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
