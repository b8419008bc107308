"""Keeping an autograd function's tensors for its backward."""

from typing import Any

import torch
from torch import Tensor, nn

from ..upstream.torch import VERSION


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Like `save_for_backward`, but parameters, which stay anyway, skip checkpointing's slow hooks."""
    ctx.parameters = []
    # Weights made in inference mode have no version.
    if not (torch.compiler.is_compiling() or any(type(x) is nn.Parameter and x.is_inference() for x in tensors)):
        ctx.parameters = [(at, x, VERSION.of(x)) for at, x in enumerate(tensors) if type(x) is nn.Parameter]
        tensors = tuple([None if type(x) is nn.Parameter else x for x in tensors])
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    tensors = list(ctx.saved_tensors)
    for at, parameter, version in ctx.parameters:
        if VERSION.of(parameter) != version:
            raise RuntimeError("A parameter was modified by an inplace operation between forward and backward")
        tensors[at] = parameter
    return tensors
