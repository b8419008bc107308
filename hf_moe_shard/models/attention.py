"""Transformers' SDPA attention, on our kernel where a CPU runs it."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from ..experts.grouped_linear import compute_dtype
from ..experts.rowwise import drop
from ..kernels import backend_for

NAME, EAGER_NAME = "moe_shard_sdpa", "moe_shard_eager"
_FEW_QUERIES = 8


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    lengths = getattr(attention_mask, "document_lengths", None)
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    special = kwargs.get("dropout") or any(kwargs.get(name) is not None for name in ("softcap", "position_bias"))
    plain = not special and scale > 0 and value.shape[-1] == query.shape[-1]
    if plain and backend_for(query.device).name == "numba" and query.shape[2] > _FEW_QUERIES:
        causal = kwargs.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        visible = _visible_keys(attention_mask, query.shape[2], key.shape[2], causal)
        if visible is not None:
            heads = (x.transpose(1, 2).to(compute_dtype(value)).contiguous() for x in (query, key, value))
            return _Attention.apply(*heads, visible.expand(len(query), -1, -1).contiguous(), scale), None
    if lengths is None:
        return _widened(sdpa_attention_forward, module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("position_bias") is not None:
        raise NotImplementedError("layer: attention with a position bias cannot take a packed batch")
    rows = []
    for index, row in enumerate(lengths):
        documents = zip(*(x[index, None].split(row, dim=2) for x in (query, key, value)), strict=True)
        rows.append(
            torch.cat([sdpa_attention_forward(module, *heads, None, **kwargs)[0] for heads in documents], dim=1)
        )
    return torch.cat(rows), None


def attend_eagerly(module: nn.Module, *inputs: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    return _widened(sys.modules[type(module).__module__].eager_attention_forward, module, *inputs, **kwargs)


def _widened(function: Callable, module: nn.Module, *inputs: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """On a CPU without bf16 instructions, torch's 16-bit batched products are tens of times slower than fp32."""
    query = inputs[0]
    if not query.is_cpu or query.shape[2] <= _FEW_QUERIES:
        return function(module, *inputs, **kwargs)
    wide = (x.float() if x is not None and x.is_floating_point() else x for x in inputs)
    with _OurDropout() if kwargs.get("dropout") else nullcontext():
        out, weights = function(module, *wide, **kwargs)
    return out.to(query.dtype), weights


class _OurDropout(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is F.dropout and kwargs["training"] and not kwargs["inplace"]:
            return drop(args[0], kwargs["p"])
        return function(*args, **(kwargs or {}))


def documents_mask(lengths: list[list[int]], device: torch.device) -> Tensor:
    """Stands in for a packed batch's mask, which would cost the square of the pack. Only `attend` can read it."""
    total = sum(lengths[0])
    # NaN, so that a layer that used it as a mask could not go unnoticed.
    mask: Any = torch.full((), torch.nan, device=device).expand(len(lengths), 1, total, total)
    sizes = [torch.tensor(row, device="cpu") for row in lengths]
    first = torch.stack([(row.cumsum(0) - row).repeat_interleave(row) for row in sizes])
    mask.document_lengths = lengths
    mask.document_keys = torch.stack([first, torch.arange(1, total + 1, device="cpu").expand_as(first)], dim=-1).int()
    return mask


def _visible_keys(mask: Any, queries: int, keys: int, causal: bool) -> Tensor | None:
    """Each query's first key and the one past its last, `[batch, queries, 2]`; None if some query's have gaps."""
    if mask is None:
        ends = torch.arange(1, queries + 1).clamp(max=keys) if causal else torch.full((queries,), keys)
        return torch.stack([torch.zeros_like(ends), ends], dim=-1)[None].int()
    if hasattr(mask, "document_keys"):
        return mask.document_keys
    if mask.dtype != torch.bool or mask.shape[1:] != (1, queries, keys):
        return None
    # Every layer is given the same mask.
    if getattr(mask, "visible_keys", (None,))[0] != (version := 0 if mask.is_inference() else mask._version):
        seen = mask[:, 0]
        starts = seen.to(torch.uint8).argmax(-1)
        runs = (seen[..., 1:] > seen[..., :-1]).sum(-1) + seen[..., 0]
        mask.visible_keys = version, None if runs.max() > 1 else torch.stack([starts, starts + seen.sum(-1)], -1).int()
    return mask.visible_keys[1]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value, visible)
        ctx.scale = scale
        return backend_for(query.device).attention(query, key, value, visible, scale)  # type: ignore[attr-defined]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *backend_for(grad.device).attention_backward(grad, *ctx.saved_tensors, ctx.scale), None, None  # type: ignore[attr-defined]


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
AttentionInterface.register(EAGER_NAME, attend_eagerly)
AttentionMaskInterface.register(EAGER_NAME, eager_mask)
