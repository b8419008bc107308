"""The usual block of experts as one node of the autograd graph: gate and up, SwiGLU, then down and combine."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .grouped_linear import GroupedProduct, Operands, without_autocast
from .saving import save, saved


@dataclass
class GatedExperts:
    """One call of the block. Neither product may have dropout."""

    up: GroupedProduct
    down: GroupedProduct
    finish: Any = None

    def __call__(self, weights: Tensor, up: Operands, down: Operands) -> Tensor:
        """`weights` are the router's, `[T, C]`. The down product's input is left out."""
        # A checkpoint stops recomputing once it has all that backward saved. So the down product, which backward does
        # not use, runs only after the node has saved its tensors, and its result then fills the node's output.
        with without_autocast(weights.device):
            out = _Block.apply(self, weights, *up, *down[2:])
            with torch.no_grad():
                out.data = self.finish()
        return out


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: GatedExperts, weights: Tensor, *tensors: Any) -> Tensor:
        up, ctx.routing = Operands(*tensors[:6]), block.up.grouping.routing
        row_weights = weights.reshape(-1).index_select(0, ctx.routing.slots)
        hidden = block.up.multiply(up, up_reduced := block.up.reduce(up))
        down = Operands(block.up.backend.swiglu(hidden, row_weights), None, *tensors[6:])
        down_reduced = block.down.reduce(down)
        save(ctx, *up.for_backward(), up_reduced, row_weights, hidden, *down.for_backward(), down_reduced)
        ctx.block = block.up, block.down
        block.finish = partial(block.down.multiply, down, down_reduced)
        return up.x.new_empty(up.x.shape[0], block.down.shape.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (up, down), kept, wanted = ctx.block, saved(ctx), ctx.needs_input_grad
        grad, _, *down_grads = down.backward(kept[9:15], kept[15], grad, (True, False, *wanted[8:]))
        grad, grad_weights = up.backend.swiglu_backward(grad, kept[8], kept[7])
        del kept[7:]
        up_grads = up.backward(kept[:6], kept[6], grad, wanted[2:8])
        if (rows := ctx.routing.rows).numel() > grad_weights.shape[0]:  # some choices are another rank's
            grad_weights, rows = F.pad(grad_weights, (0, 1)), rows.clamp(max=len(grad_weights))
        return None, grad_weights.index_select(0, rows.view(-1)).view_as(rows), *up_grads, *down_grads
