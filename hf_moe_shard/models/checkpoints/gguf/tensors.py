"""A GGUF file's tensors, under Transformers' names."""

import re
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....formats import GGUF, Joined
from ....formats.gguf import FLOAT_TYPES
from ..entries import CheckpointError, Entry, map_file
from .config import family_of
from .file import Descriptor, Header

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_PERMUTED = ("granitemoe", "mixtral")


def layer_names(family: str) -> dict[str, str]:
    """From llama.cpp's names to ours. The experts' matrices are parameters, and the others are modules."""
    moe, router = ("block_sparse_moe", "router") if family == "granitemoe" else ("mlp", "gate")
    return {
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "attn_output": "self_attn.o_proj",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        "ffn_gate_inp": f"{moe}.{router}",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
        **{f"ffn_{part}_exps": f"{moe}.experts.{part}_proj" for part in ("gate_up", "down")},
    }


def rotary_order(name: str, family: str, rows: int, config: Any) -> Tensor | None:
    """Where llama.cpp keeps each of our rows: it interleaves the halves of each query and key head in some families."""
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}.get(name)
    if heads is None or family not in _PERMUTED or rows % (2 * heads):
        return None
    return torch.arange(rows, device="cpu").view(heads, -1, 2).transpose(1, 2).flatten()


def read_entries(header: Header, config: Any) -> dict[str, Entry]:
    family, mapped, entries = family_of(header), cache(map_file), {}
    names, tensors = layer_names(family), dict(header.tensors)

    def data(descriptor: Descriptor) -> np.ndarray:
        return mapped(descriptor.path)[descriptor.start : descriptor.start + descriptor.size]

    for gate in [name for name in tensors if name.endswith(".ffn_gate_exps.weight")]:
        up = gate.replace("_gate_", "_up_")
        if up not in tensors or tensors[up].shape != tensors[gate].shape or len(tensors[up].shape) != 3:
            raise CheckpointError(f"load: {up} is missing, or is not a stack of the same shape as {gate}")
        halves = tensors.pop(gate), tensors.pop(up)
        entries[f"model.layers.{gate.split('.')[1]}.{names['ffn_gate_up_exps']}"] = _halves(halves, *map(data, halves))
    for name, descriptor in tensors.items():
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        layer, part, kind = match.groups() if match else (None, "", "")
        module = _OUTER.get(part) if layer is None else part in names and f"model.layers.{layer}.{names[part]}"
        target = name if not module else module if part.endswith("_exps") and kind == "weight" else f"{module}.{kind}"
        if target in entries:
            raise CheckpointError(f"load: {name} and another tensor both give {target}")
        if part == "ffn_gate_inp_shexp":
            descriptor = descriptor._replace(shape=(1, descriptor.shape[-1]))
        entries[target] = _entry(descriptor, data(descriptor), rotary_order(part, family, descriptor.shape[0], config))
    return entries


def exact_in_bfloat16(header: Header) -> bool:
    """Whether the fp32 norms and routers lose nothing in bf16, as in any model that was released in it."""
    mapped, wide = cache(map_file), [tensor for tensor in header.tensors.values() if tensor.type == "F32"]
    return not any(mapped(t.path)[t.start : t.start + t.size].view(np.uint16)[::2].any() for t in wide)


def _format(descriptor: Descriptor) -> GGUF:
    import gguf

    format = GGUF(descriptor.type)
    try:
        gguf.dequantize(np.zeros((1, format.block[1]), np.uint8), gguf.GGMLQuantizationType[format.type])
    except NotImplementedError:
        raise CheckpointError(
            f"load: {descriptor.path} holds {format.type}, which the gguf package cannot decode"
        ) from None
    return format


def _entry(descriptor: Descriptor, data: np.ndarray, order: Tensor | None) -> Entry:
    shape, rows = descriptor.shape, data.reshape(descriptor.shape[0], -1)
    plain = FLOAT_TYPES.get(descriptor.type)
    as_floats = plain and (plain == torch.float32 or len(shape) == 1)

    def read(part: slice) -> Tensor:
        picked = torch.from_numpy(rows[part] if order is None else rows[order[part].numpy()])
        return picked.view(plain).view(-1, *shape[1:]) if plain and as_floats else picked.flatten(len(shape) - 2)

    return (
        Entry(shape, read, None, plain)
        if plain and as_floats
        else Entry(shape, read, _format(descriptor), mapped=partial(read, slice(None)))
    )


def _halves(descriptors: tuple[Descriptor, Descriptor], gate: np.ndarray, up: np.ndarray) -> Entry:
    first, second = descriptors
    experts, outputs, inputs = first.shape
    gate, up, distance = gate.reshape(experts, -1), up.reshape(experts, -1), second.start - first.start
    same = first.type == second.type

    def read(part: slice) -> Tensor:
        if same and first.path == second.path and distance > 0:
            # Both halves stay where they are in the file, as `[E, 2, bytes]`.
            rows = gate[part]
            view = np.lib.stride_tricks.as_strided(rows, (len(rows), 2, rows.shape[1]), (rows.shape[1], distance, 1))
            return torch.from_numpy(view)
        return torch.from_numpy(np.concatenate([gate[part], up[part]], axis=1))

    format = _format(first) if same else Joined(*map(_format, descriptors))
    return Entry((experts, 2 * outputs, inputs), read, format, mapped=partial(read, slice(None)))
