"""Transformers' SDPA attention, on our kernel where a CPU runs it, and by document for a packed batch.

Masks, indexers and `generate` branch on the attention's name, so the model keeps the stock one. Only the attention
modules, which look their function up by that name, are shown ours.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..experts.derived import Overlay
from ..experts.grouped_linear import compute_dtype
from ..experts.rowwise import draw_seed
from ..kernels import backend_for
from ..upstream.torch import FLASH_ATTENTION
from ..upstream.transformers import ATTENTION_NAME
from .structure import layers_of

_SDPA, _EAGER = "moe_shard_sdpa", "moe_shard_eager"
_FEW_QUERIES = 8
_function_source = cache(inspect.getsource)


class _AttentionConfig(Overlay):
    """An attention module's view of the model's config."""

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name != ATTENTION_NAME.expected:
            return value
        only_eager = value == "eager" and self.target.model_type in ("switch_transformers", "gpt_oss")
        return _EAGER if only_eager else _SDPA if value == "sdpa" else value


def adopt_attention(model: nn.Module) -> None:
    for module in _attention_modules(model):
        if _source(type(module)).count(ATTENTION_NAME.name) == 1:
            module.config = _AttentionConfig(module.config)


def runs_attend(module: Any) -> bool:
    return ATTENTION_NAME.of(module.config) == _SDPA


def reads_documents(model: nn.Module) -> bool:
    """Whether every attention module runs `attend`, which alone understands a `DocumentsMask`."""
    return {runs_attend(x) and getattr(x, "is_causal", True) for x in _attention_modules(model)} == {True}


def _attention_modules(model: nn.Module) -> list[Any]:
    modules = (module for layer in layers_of(model).values() for module in layer.modules() if hasattr(module, "config"))
    return [module for module in modules if "ALL_ATTENTION_FUNCTIONS" in _source(type(module))]


def _source(kind: type) -> str:
    members = vars(vars(kind).get("stock_class", kind)).values()
    return "".join(_function_source(member) for member in members if inspect.isfunction(member))


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if query.is_cpu and _suits_kernel(module, query, key, value, kwargs):
        causal = kwargs.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        if (visible := _visible_keys(attention_mask, query.shape[2], key.shape[2], causal)) is not None:
            return _on_kernel(query, key, value, visible, kwargs), None
    lengths = getattr(attention_mask, "document_lengths", None)
    if lengths is None:
        return _widened(sdpa_attention_forward, module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("position_bias") is not None:
        raise NotImplementedError("layer: attention with a position bias cannot take a packed batch")
    if not query.is_cpu and (out := _flash_documents(query, key, value, attention_mask, kwargs)) is not None:
        return out, None
    rows = []
    for index, row in enumerate(lengths):
        documents = zip(*(x[index, None].split(row, dim=2) for x in (query, key, value)), strict=True)
        rows.append(
            torch.cat([sdpa_attention_forward(module, *heads, None, **kwargs)[0] for heads in documents], dim=1)
        )
    return torch.cat(rows), None


def _flash_documents(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor | None:
    """Every document in one call of torch's variable-length flash attention, if that takes these heads."""
    width, dtype, rate = value.shape[-1], compute_dtype(value), options.get("dropout") or 0.0
    # Latent attention has narrower values than keys.
    value = F.pad(value, (0, query.shape[-1] - width)) if width < query.shape[-1] else value
    heads = [x.to(dtype) for x in (query, key, value)]
    call: list[Any] = [*heads, None, rate, True, True]  # no mask, causal, grouped queries
    unusual = options.get("softcap") is not None or query.shape[-1] % 8
    if unusual or not torch.backends.cuda.can_use_flash_attention(SDPAParams(*call)):
        return None
    flat = [x.transpose(1, 2).flatten(0, 1).contiguous() for x in heads]
    bounds, longest = mask.document_bounds.to(query.device), max(map(max, mask.document_lengths))
    flash = FLASH_ATTENTION.of(torch.ops.aten)
    out = flash(*flat, bounds, bounds, longest, longest, rate, True, False, scale=options.get("scaling"))[0]
    out = out.unflatten(0, (len(query), -1))
    return out if width == out.shape[-1] else out[..., :width].contiguous()


def attend_eagerly(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Any]:
    """For Switch and gpt-oss, which have no SDPA, and whose masks are all that makes them causal."""
    if _suits_kernel(module, query, key, value, kwargs) and not kwargs.get(
        "output_attentions", module.config.output_attentions
    ):
        visible = _visible_keys(attention_mask, query.shape[2], key.shape[2], causal=False)
        # Without sinks, stock gives a query that sees nothing the mean value, and padding takes up capacity.
        if visible is not None and ("s_aux" in kwargs or (visible[..., 0] < visible[..., 1]).all()):
            return _on_kernel(query, key, value, visible, kwargs), None
    stock = sys.modules[type(module).__module__].eager_attention_forward
    return _widened(stock, module, query, key, value, attention_mask, **kwargs)


def _suits_kernel(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    bias = options.get("position_bias")
    added = [x for x in (bias, options.get("s_aux")) if x is not None]
    if torch.is_grad_enabled() and any(x.requires_grad for x in added):
        return False
    if added and options.get("dropout") and getattr(module, "gradient_checkpointing", True):
        # Whether a bias or sink needs a gradient can differ between a checkpoint's two runs, which must drop alike.
        return False
    shared_bias = bias is None or bias.shape == (1, *query.shape[1:3], key.shape[2])
    plain = options.get("softcap") is None and (options.get("scaling") or 1) > 0 and (options.get("dropout") or 0) < 1
    fitting = value.shape[-1] == query.shape[-1] and query.shape[2] > _FEW_QUERIES
    return shared_bias and plain and fitting and backend_for(query.device).name == "numba"


def _on_kernel(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: dict[str, Any]) -> Tensor:
    heads = (x.transpose(1, 2).to(compute_dtype(value)).contiguous() for x in (query, key, value))
    rate = options.get("dropout") or 0
    # A copy, since ZeRO-3 frees the parameter before backward.
    sinks = None if options.get("s_aux") is None else options["s_aux"].detach().clone()
    scoring = sinks, options.get("scaling") or query.shape[-1] ** -0.5, rate, draw_seed() if rate else 0
    return _Attention.apply(
        scoring, visible.expand(len(query), query.shape[2], -1).contiguous(), options.get("position_bias"), *heads
    )


def _widened(function: Callable, module: nn.Module, *inputs: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """On a CPU without bf16 instructions, torch's 16-bit batched products are tens of times slower than fp32."""
    query = inputs[0]
    if not query.is_cpu or query.shape[2] <= _FEW_QUERIES:
        return function(module, *inputs, **kwargs)
    wide = (x.float() if x is not None and x.is_floating_point() else x for x in inputs)
    out, weights = function(module, *wide, **kwargs)
    return out.to(query.dtype), weights


def _visible_keys(mask: Any, queries: int, keys: int, causal: bool) -> Tensor | None:
    """Each query's first key and the one past its last, `[batch, queries, 2]`; None if the mask says more."""
    if mask is None:
        ends = torch.arange(1, queries + 1).clamp(max=keys) if causal else torch.full((queries,), keys)
        return torch.stack([torch.zeros_like(ends), ends], dim=-1)[None].int()
    if hasattr(mask, "document_keys"):
        return mask.document_keys
    if mask.shape[1:] not in ((1, queries, keys), (1, 1, keys)):
        return None
    if mask.dtype != torch.bool and (mask.requires_grad or ((mask > -6e4) & (mask != 0)).any()):
        return None
    # In NumPy, since torch widens a whole mask to int64 to sum it.
    seen = (mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0).numpy()
    starts = seen.argmax(-1)
    ends = starts + seen.sum(-1, np.int32)
    runs = np.count_nonzero(seen[..., 1:] > seen[..., :-1]) + np.count_nonzero(seen[..., 0])
    return torch.from_numpy(np.stack([starts, ends], -1)).int() if runs == np.count_nonzero(starts < ends) else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scoring: tuple, visible: Tensor, bias: Tensor | None, *heads: Tensor) -> Tensor:
        ctx.save_for_backward(visible, bias, *heads)
        ctx.scoring = scoring
        return backend_for(visible.device).attention(heads, visible, bias, *scoring)  # type: ignore[attr-defined]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (visible, bias, *heads), backend = ctx.saved_tensors, backend_for(grad.device)
        return None, None, None, *backend.attention_backward(grad, heads, visible, bias, *ctx.scoring)  # type: ignore[attr-defined]


AttentionInterface.register(_SDPA, attend)
AttentionInterface.register(_EAGER, attend_eagerly)
