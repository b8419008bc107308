"""Cross-entropy through the head, a chunk of tokens at a time, so that all their logits never exist at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..experts import Linear, Lora
from ..experts.grouped_linear import compute_dtype
from ..experts.linear import linear
from ..kernels import LogitTransform, backend_for

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
"""Logits held at once, by device type: enough rows to hide the cost of reading the head again."""
MIN_CHUNK_TOKENS = 128

_PROBE = (1e-6, 1e30, -9.0, -1.0, 0.5, 4.0, 20.0)


class Objective(NamedTuple):
    targets: Tensor
    """For each position, the token to predict; negative where there is none."""
    transform: LogitTransform
    smoothing: float


@dataclass
class Tap:
    """Takes the head's input in place of running it."""

    hidden: Tensor | None = None


class Head(Linear):
    """The loss runs inside the head's own forward, where engines gather its weight and PEFT supplies its adapters.

    A family may scale or cap its logits after the head. While tapped, the head answers with known values, and
    `fit_transform` reads that step off what the family's forward returns.
    """

    can_chunk = True
    task: Tap | Objective | None = None

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(self.task, Tap):
            return super().__call__(x, *args, **kwargs)
        self.task.hidden = x
        return torch.tensor([[_PROBE]], dtype=torch.float32, device="cpu")

    def forward(self, x: Tensor, adapters: Sequence[Lora] = ()) -> Tensor:
        if not isinstance(self.task, Objective):
            return super().forward(x, adapters)
        hidden, targets = x.reshape(-1, x.shape[-1]), self.task.targets.reshape(-1).to(x.device)
        if x.is_cpu:
            # Elsewhere, finding the labelled rows would wait on the device.
            kept = (targets >= 0).nonzero()[:, 0]
            hidden, targets = hidden.index_select(0, kept), targets[kept]
        factors = [factor for adapter in adapters for factor in adapter[:2]]
        objective = self.task._replace(targets=targets)
        inputs = hidden.to(compute_dtype(x)), self.weight, self.bias, *factors
        return _ChunkedLoss.apply(self, adapters, objective, torch.is_grad_enabled(), *inputs)


def fit_transform(probed: Tensor) -> LogitTransform | None:
    """The scale and soft cap that turn the probe into `probed`, if any do."""
    if probed.shape != (1, 1, len(_PROBE)):
        return None
    near_zero, huge = probed[0, 0, :2].tolist()
    transform = LogitTransform(float(f"{near_zero / _PROBE[0]:.6g}"), huge if huge < 1e15 else 0.0)
    expected = transform(torch.tensor(_PROBE, dtype=torch.float32, device="cpu"))
    return transform if torch.allclose(expected, probed[0, 0].float().cpu(), rtol=1e-4, atol=0) else None


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, adapters: Sequence[Lora], objective: Objective, training: bool, *inputs: Any
    ) -> Tensor:
        needed = [training and wanted for wanted in ctx.needs_input_grad[4:]]
        leaves: list[Any] = [
            x if x is None else x.detach().requires_grad_(wanted) for x, wanted in zip(inputs, needed, strict=True)
        ]
        hidden, data, bias, *factors = leaves
        weight = head.stored()._replace(data=data)
        adapters = [Lora(factors[2 * i], factors[2 * i + 1], *adapter[2:]) for i, adapter in enumerate(adapters)]
        grads: list[Any] = [
            torch.zeros_like(leaf, dtype=torch.float32 if index else None) if needed[index] else None
            for index, leaf in enumerate(leaves)
        ]
        wanted = [index for index, grad in enumerate(grads) if grad is not None]

        limit = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cpu"]) // weight.shape.outputs)
        size = -(-len(hidden) // -(-len(hidden) // limit)) if len(hidden) else 1
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            span = slice(start, start + size)
            leaves[0] = hidden.detach()[span].requires_grad_(needed[0])
            with torch.set_grad_enabled(bool(wanted)):
                logits = linear(leaves[0], weight, bias, adapters)
            slopes = logits.data
            total += backend_for(hidden.device).cross_entropy_(slopes, objective.targets[span], *objective[1:]).sum()
            found = torch.autograd.grad(logits, [leaves[index] for index in wanted], slopes) if wanted else ()
            for index, grad in zip(wanted, found, strict=True):
                (grads[index] if index else grads[0][span]).add_(grad)
            del logits, slopes
        ctx.grads, ctx.dtypes = grads, [None if x is None else x.dtype for x in inputs]
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.grads, ctx.dtypes, strict=True)
        return None, None, None, None, *(None if g is None else (g.float() * scale).to(dtype) for g, dtype in pairs)
