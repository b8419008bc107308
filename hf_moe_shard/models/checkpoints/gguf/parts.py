"""Where llama.cpp's converter puts each of a model's tensors, described so that it can be done or undone.

Shape letters are those of `formats.base`. A stack of experts' matrices is `[E, N, K]`, even in a family that
stores it transposed.
"""

import copy
import re
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from ..entries import CheckpointError
from .file import MAX_ITEMS

ALL = slice(None)

_UNLISTED = {
    r"\.experts\.(gate_up|down)_proj$": r"ffn_\1_exps.weight",
    r"\.experts\.(gate_up|down)_proj_bias$": r"ffn_\1_exps.bias",
    r"\.router\.weight$": "ffn_gate_inp.weight",
    r"\.router\.scale$": "ffn_gate_inp.scale",
    r"\.router\.per_expert_scale$": "ffn_down_exps.scale",
    r"\.e_score_correction_bias$": "exp_probs_b.bias",
    r"\.dt_bias$": "ssm_dt.bias",
    r"\.sinks$": "attn_sinks.weight",
    r"\.layer_scalar$": "layer_output_scale.weight",
}
"""What the converter names in its own code, not by the gguf package's map."""


class Coding(NamedTuple):
    """How the file's values follow from the model's, and the way back."""

    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


_PLUS_ONE = Coding(lambda x: x + 1, lambda x: x - 1)
_NEGATED_EXP = Coding(lambda x: -x.exp(), lambda x: (-x).log())
_TRANSPOSED = Coding(lambda x: x.mT, lambda x: x.mT)


class Part(NamedTuple):
    """A tensor of the file. It holds `tensor[region]` of one of the model's, encoded, less any dimension of size 1."""

    name: str
    region: tuple[Any, ...] = ()
    coding: Coding | None = None

    def extract(self, tensor: Tensor) -> Tensor:
        """The file's values, from the model's tensor."""
        return (self.coding.encode(tensor[self.region]) if self.coding else tensor[self.region]).squeeze()

    def insert(self, values: Tensor, tensor: Tensor) -> None:
        """Write the file's values into the model's tensor."""
        tensor[self.region] = (self.coding.decode(values) if self.coding else values).reshape(tensor[self.region].shape)


class Placement(NamedTuple):
    shape: tuple[int, ...]
    parts: list[Part]


def placements(architecture: str, config: Any, present: Container[str] = ()) -> dict[str, Placement]:
    """Each tensor of the causal language model, by name.

    Converters of different ages split a tensor or leave it whole. It is taken as whole if that name is `present`.
    """
    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names, found = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    with torch.device("meta"):
        model = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[config.model_type]](copy.deepcopy(config))
    for key, tensor in model.state_dict().items():
        matches = (match.expand(name) for pattern, name in _UNLISTED.items() if (match := re.search(pattern, key)))
        unlisted, shape = next(matches, None), tuple(tensor.shape)
        name = f"blk.{key.split('.')[2]}.{unlisted}" if unlisted else names.get_name(key, (".weight", ".bias")) or key
        if max(shape) > MAX_ITEMS:
            raise CheckpointError(f"load: {key} would be {shape}, and the limit for a side is {MAX_ITEMS:,}")
        if architecture == "gpt-oss" and len(shape) == 3:
            shape = (shape[0], shape[2], shape[1])
        with torch.device("cpu"):
            pieces = [] if name in present and architecture != "gpt-oss" else _split(architecture, name, shape, config)
            found[key] = Placement(shape, pieces or [_whole(architecture, name, shape, config)])
    return found


def _kind(name: str) -> str:
    """`attn_q`, for `blk.3.attn_q.weight`."""
    return name.split(".")[2 if name.startswith("blk.") else 0]


def _split(architecture: str, name: str, shape: tuple[int, ...], config: Any) -> list[Part]:
    def part(kind: str, *region: Any, coding: Coding | None = None) -> Part:
        return Part(name.replace(_kind(name), kind), region, coding)

    if _kind(name) == "ffn_gate_up_exps":
        alternate, half = architecture == "gpt-oss", shape[1] // 2
        gate, up = (slice(0, None, 2), slice(1, None, 2)) if alternate else (slice(half), slice(half, None))
        return [part("ffn_gate_exps", ALL, gate), part("ffn_up_exps", ALL, up)]
    if _kind(name) == "attn_kv_b":
        heads = torch.arange(shape[0]).view(config.num_attention_heads, -1)
        keys, values = heads.tensor_split([config.qk_nope_head_dim], dim=1)
        return [part("attn_k_b", keys, coding=_TRANSPOSED), part("attn_v_b", values)]
    if _kind(name) == "ssm_in":
        # Qwen3-Next keeps the query, key, values and gates of each key head together.
        heads, width = torch.arange(shape[0]).view(config.linear_num_key_heads, -1), config.linear_key_head_dim
        *qkv, gate = (rows.flatten() for rows in heads.split([width] * 2 + [heads.shape[1] // 2 - width] * 2, dim=1))
        return [part("attn_qkv", torch.cat(qkv)), part("attn_gate", gate)]
    return []


def _whole(architecture: str, name: str, shape: tuple[int, ...], config: Any) -> Part:
    kind = _kind(name)
    if architecture in ("llama", "granitemoe") and kind in ("attn_q", "attn_k"):
        # llama.cpp rotates neighbouring channels, so it interleaves the halves of each head.
        heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
        return Part(name, (torch.arange(shape[0]).view(heads, 2, -1).mT.flatten(),))
    region = _tiled_value_heads(kind, shape, config) if architecture == "qwen35moe" else ()
    if architecture in ("qwen35moe", "qwen3next") and kind.endswith("norm") and kind != "ssm_norm":
        return Part(name, region, _PLUS_ONE)
    return Part(name, region, _NEGATED_EXP if kind == "ssm_a" else None)


def _tiled_value_heads(kind: str, shape: tuple[int, ...], config: Any) -> tuple[Any, ...]:
    """Qwen3.5 groups value heads by their key head. The file has each key head's first, then each one's second..."""
    if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        width = 1
    elif kind in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"):
        width = config.linear_value_head_dim
    else:
        return ()
    order = torch.arange(shape[1] if kind == "ssm_out" else shape[0])
    # Queries and keys come first, and stay in place.
    before, values = order.tensor_split([-config.linear_num_value_heads * width])
    order = torch.cat([before, values.view(config.linear_num_key_heads, -1, width).transpose(0, 1).flatten()])
    return (ALL, order) if kind == "ssm_out" else (order,)
