"""Gated DeltaNet and short-convolution layers: on our kernels where a CPU runs them, and restarting at each document.

A layer keeps its family's forward, with ours in place of the two functions that carry state from token to token.
`document_lengths`, the documents of all rows in order, reaches them among the call's keyword arguments.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.utils.import_utils import is_flash_linear_attention_available

from ..experts.derived import Mixin
from ..kernels import backend_for

CONVOLUTION, DELTA_RULE = "causal_conv1d_forward", "torch_chunk_gated_delta_rule"
_FEW_TOKENS = 8
_DELTA_NETS = {"Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet", "LaraMiniGatedDeltaNet"}
_DELTA_NETS |= {"Qwen4MoeTextGatedDeltaNet", "Qwen4ExpTextGatedDeltaNet"}


class Recurrent(Mixin, nn.Module):
    @staticmethod
    def fits(module: nn.Module) -> bool:
        return type(module).__name__ in {*_DELTA_NETS, "Lfm2MoeShortConv"}

    @classmethod
    def derived_attributes(cls, stock: Any) -> dict[str, Any]:
        rule = {DELTA_RULE: _delta_rule} if stock.__name__ in _DELTA_NETS else {}
        return {"forward": _rebound(stock.forward, {CONVOLUTION: _convolve} | rule)}


def restarts(module: nn.Module) -> bool:
    """Whether this is such a layer, and no Hub kernel or patch has replaced its forward."""
    scope = getattr(inspect.unwrap(module.forward), "__globals__", {})
    return getattr(scope.get(CONVOLUTION), "func", None) is _convolve


def _rebound(function: Any, replacements: dict[str, Callable]) -> Callable:
    """A copy of a decorated function that calls `ours(stock, ...)` in place of some of its module's functions."""
    scope, cells, attributes = function.__globals__, list(function.__closure__ or ()), {}
    if inner := getattr(function, "__wrapped__", None):
        attributes["__wrapped__"] = _rebound(inner, replacements)
        cells[cells.index(CellType(inner))] = CellType(attributes["__wrapped__"])
    elif unused := replacements.keys() - set(function.__code__.co_names):
        raise ImportError(f"hf_moe_shard needs {function.__qualname__} to call {min(unused)}, which it no longer does")
    else:
        scope = scope | {name: partial(ours, scope[name]) for name, ours in replacements.items()}
        # Given a module's name, torch.compile would look the functions up there.
        del scope["__name__"]
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, attributes
    return copy


def _convolve(stock: Callable, conv: Any, x: Tensor, cache: Any, layer_idx: int, **options: Any) -> Tensor:
    """x is `[batch, channels, length]`."""
    (batch, _, length), size, activation = x.shape, conv.kernel_size[0], options.get("activation")
    lengths = _pop_documents(options)
    trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in conv.parameters())
    if _suits_kernel(x.mT, options) and activation in (None, "silu") and not trains:
        if cache is not None:
            x = cache.update_conv_state(x, layer_idx, conv_kernel_size=size)
        owners = _owners(lengths or [x.shape[2]] * batch, x.device)
        bias = conv.weight.new_zeros(len(conv.weight)) if conv.bias is None else conv.bias
        taps = torch.cat([bias[None], conv.weight[:, 0].T.flip(0)])
        out = _Convolution.apply(x.mT.flatten(0, 1), taps, owners, activation == "silu")
        return out.view(batch, x.shape[2], -1)[:, x.shape[2] - length :].mT
    if lengths is None:
        return stock(conv, x, cache, layer_idx, **options)
    # Zeros between the documents restart any implementation.
    places = torch.arange(batch * length, device=x.device) + (size - 1) * _owners(lengths, x.device)
    spaced = x.new_zeros(batch * length + (size - 1) * len(lengths), x.shape[1])
    out = stock(conv, spaced.index_copy(0, places, x.mT.flatten(0, 1)).T[None], None, layer_idx, activation=activation)
    return out[0].T[places].view(batch, length, -1).mT


def _delta_rule(stock: Callable, *heads: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, Any]:
    """`heads` are query, key and value, `[batch, length, heads, width]`. Also gives the final state, if asked."""
    (batch, length, _), lengths, state = g.shape, _pop_documents(options), options["initial_state"]
    tokens, normalizes = [x.flatten(0, 1) for x in (*heads, g, beta)], options["use_qk_l2norm_in_kernel"]
    bounds = torch.tensor([0, *accumulate(lengths or [length] * batch)], dtype=torch.int32, device="cpu")
    if _suits_kernel(g, options) and normalizes and (state is None or not torch.is_grad_enabled()):
        out, state = _DeltaRule.apply(bounds, state, options["output_final_state"], *tokens)
        return out.view(heads[2].shape), state
    if lengths is None:
        return stock(*heads, g=g, beta=beta, **options)

    def run(*parts: Tensor, **more: Any) -> Tensor:
        query, key, value, g, beta = (x[None] for x in parts)
        return stock(query, key, value, g=g, beta=beta, use_qk_l2norm_in_kernel=normalizes, **more)[0][0]

    if not g.is_cpu and is_flash_linear_attention_available():
        out = run(*tokens, cu_seqlens=bounds.to(g.device, torch.long))
    else:
        out = torch.cat([run(*document) for document in zip(*(x.split(lengths) for x in tokens), strict=True)])
    return out.view(heads[2].shape), None


def _pop_documents(options: dict[str, Any]) -> list[int] | None:
    """A collator's own boundaries are left to stock, which may refuse them, only if they alone tell of a pack."""
    lengths, bounds, owners = options.pop("document_lengths", None), options.get("cu_seqlens"), options.get("seq_idx")
    if lengths or ((bounds is None or len(bounds) == 2) and (owners is None or not owners.any())):
        options.pop("cu_seqlens", None)
        options.pop("seq_idx", None)
    return lengths


def _suits_kernel(x: Tensor, options: dict[str, Any]) -> bool:
    plain = "cu_seqlens" not in options and "seq_idx" not in options
    return plain and x.shape[1] > _FEW_TOKENS and backend_for(x.device).name == "numba"


def _owners(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Each token's document."""
    return torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int32, device=device), output_size=sum(lengths))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, owners: Tensor, silu: bool) -> Tensor:
        ctx.save_for_backward(x if silu else None, taps, owners)
        ctx.backend = backend_for(x.device)
        return ctx.backend.convolve(x, taps, owners, silu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, owners = ctx.saved_tensors
        grad = grad if x is None else ctx.backend.convolve(x, taps, owners, True, grad)
        unbiased = torch.cat([torch.zeros_like(taps[:1]), taps[1:]])
        return ctx.backend.convolve(grad, unbiased, owners, False, step=-1), None, None, None


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bounds: Tensor, state: Tensor | None, keeps_state: bool, *tokens: Tensor) -> tuple:
        ctx.save_for_backward(*tokens)
        ctx.bounds, ctx.backend = bounds, backend_for(tokens[0].device)
        return ctx.backend.delta_rule(tokens, bounds, state, keeps_state)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_state: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.backend.delta_rule_backward(grad, grad_state, ctx.saved_tensors, ctx.bounds)
