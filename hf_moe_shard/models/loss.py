"""Cross-entropy through the head, a chunk of tokens at a time, so that all their logits never exist at once."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..experts import Linear, Lora
from ..experts.derived import Overlay
from ..experts.grouped_linear import GroupedProduct, Operands, compute_dtype, product_of
from ..experts.linear import linear
from ..formats import Shape
from ..kernels import LogitTransform, backend_for
from ..kernels.ops import parse_format, spell_format

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
"""Logits held at once, by device type: enough rows to hide the cost of reading the head again."""
MIN_CHUNK_TOKENS = 128

_PROBE = (1e-6, 1e30, -9.0, -1.0, 0.5, 4.0, 20.0)


class Objective:
    """What one call asks of the head in place of logits: their cross-entropy, summed."""

    def __init__(self, targets: Tensor, probed: Tensor, smoothing: float, keeps_logits: bool) -> None:
        """`targets` are negative where there is none. `probed` is what the family made of a `Tap`'s answer."""
        self.targets, self.probed, self.smoothing, self.keeps_logits = targets, probed, smoothing, keeps_logits
        self.make_logits: Callable[[], Tensor] | None = None


class Tap(Overlay):
    """Stands in for the head in one call of a family's forward, and takes its input.

    A family may scale, cap or cut its logits after the head. So the tap answers with known values, and `fit_transform`
    reads those steps off what the forward returns.
    """

    hidden: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return _probe(self.target.out_features)


def _probe(width: int) -> Tensor:
    values = torch.tensor(_PROBE, dtype=torch.float32, device="cpu")
    return values.repeat(-(-width // len(values)))[None, None, :width]


class Head(Linear):
    """The loss runs inside the head's own forward, where engines gather its weight and PEFT supplies its adapters."""

    can_chunk, stage = True, "head"

    def forward(self, x: Tensor, adapters: Sequence[Lora] = (), objective: Objective | None = None) -> Tensor:
        if objective is None:
            return super().forward(x, adapters)
        if objective.keeps_logits:
            objective.make_logits = self._logits_as_of_now(x, adapters, objective.probed)
        hidden, targets = x.reshape(-1, x.shape[-1]), objective.targets.reshape(-1).to(x.device)
        if x.is_cpu and not torch.compiler.is_compiling():
            # Elsewhere, finding the labelled rows would wait on the device.
            kept = (targets >= 0).nonzero()[:, 0]
            hidden, targets = hidden.index_select(0, kept), targets[kept]
        hidden, weight = hidden.to(compute_dtype(x)), self.stored()
        if not x.is_cpu and weight.data.is_floating_point():
            # As autocast would: cuBLAS takes one dtype.
            weight = weight._replace(data=weight.data.to(hidden.dtype))
        product, operands = product_of(hidden, weight, self.bias, _joined(adapters))
        wanted = [torch.is_grad_enabled() and operand is not None and operand.requires_grad for operand in operands]
        with torch.autocast(x.device.type, enabled=False):
            return _ChunkedLoss.apply(product, (targets, objective.probed, objective.smoothing), wanted, *operands)

    def _logits_as_of_now(self, x: Tensor, adapters: Sequence[Lora], probed: Tensor) -> Callable[[], Tensor]:
        """What trains is copied, since the optimizer may step before the logits are read."""

        def kept(tensor: Any) -> Any:
            return tensor.clone() if tensor is not None and tensor.requires_grad else tensor

        weight, bias = self.stored()._replace(data=kept(self.weight)), kept(self.bias)
        with_grad = torch.is_grad_enabled()
        x, adapters = x.to(compute_dtype(x)), [Lora(kept(a), kept(b), scale, rate) for a, b, scale, rate in adapters]

        def logits() -> Tensor:
            with torch.set_grad_enabled(with_grad):
                return fit_transform(probed)(linear(x, weight, bias, adapters)[..., : probed.shape[-1]])

        return logits


def _joined(adapters: Sequence[Lora]) -> Sequence[Lora]:
    """At most one adapter, which adds what these do."""
    if len(adapters) < 2:
        return adapters
    if len({adapter.dropout for adapter in adapters}) > 1:
        raise ValueError("head: its active adapters must have one dropout rate, or pass skip_logits=False")
    a, b = [adapter.a.float() for adapter in adapters], [adapter.b.float() * adapter.scale for adapter in adapters]
    return [Lora(torch.cat(a), torch.cat(b, dim=1), 1.0, adapters[0].dropout)]


def fit_transform(probed: Tensor) -> LogitTransform:
    """The scale and soft cap that turn the probe into `probed`."""
    if probed.shape[:-1] == (1, 1):
        near_zero, huge = probed[0, 0, :2].tolist()
        transform = LogitTransform(float(f"{near_zero / _PROBE[0]:.6g}"), huge if huge < 1e15 else 0.0)
        if torch.allclose(transform(_probe(probed.shape[-1])), probed.float().cpu(), rtol=1e-4, atol=0):
            return transform
    raise NotImplementedError("head: this family does more than scale, cap and cut its logits; pass skip_logits=False")


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so backward only scales them."""

    @staticmethod
    def forward(ctx: Any, product: GroupedProduct, objective: tuple, wanted: list[bool], *operands: Any) -> Tensor:
        if torch.compiler.is_compiling():
            described = spell_format(product.format), list(product.shape), product.scale
            total, *ctx.grads = _operator(list(operands), wanted, *described, *objective)
        else:
            total, *ctx.grads = _loss_and_gradients(Operands(*operands), wanted, product, *objective)
        ctx.dtypes = [operand.dtype if wants else None for operand, wants in zip(operands, wanted, strict=True)]
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = iter(ctx.grads)
        return None, None, None, *(dtype and (next(grads).float() * scale).to(dtype) for dtype in ctx.dtypes)


def _zeros(operands: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor]:
    """For the loss and each wanted gradient. Those of parameters sum over chunks, and so are fp32."""
    dtypes = [operands[0].dtype] * 2 + [torch.float32] * 4
    grads = [
        x.new_zeros(x.shape, dtype=dtype) for x, dtype, wants in zip(operands, dtypes, wanted, strict=True) if wants
    ]
    return [operands[0].new_zeros((), dtype=torch.float32), *grads]


def _loss_and_gradients(
    operands: Operands,
    wanted: Sequence[bool],
    product: GroupedProduct,
    targets: Tensor,
    probed: Tensor,
    smoothing: float,
) -> list[Tensor]:
    total, *grads = _zeros(operands, wanted)
    hidden, dropped = operands.x, operands.dropped
    backend, transform = product.backend, fit_transform(probed)
    sums = dict(zip(compress(range(len(wanted)), wanted), grads, strict=True))
    limit = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cpu"]) // product.shape.outputs)
    size = -(-len(hidden) // -(-len(hidden) // limit)) if len(hidden) else 1
    for start in range(0, len(hidden), size):
        span = slice(start, start + size)
        chunk = operands._replace(x=hidden[span], dropped=None if dropped is None else dropped[span])
        logits = product.multiply(chunk, reduced := product.reduce(chunk))
        total += backend.cross_entropy_(logits[:, : probed.shape[-1]], targets[span], transform, smoothing).sum()
        logits[:, probed.shape[-1] :] = 0
        found: Any = product.backward(chunk, reduced, logits, wanted) if grads else ()
        for index, grad in sums.items():
            (grad[span] if index < 2 else grad).add_(found[index])
        del logits, found
    return [total, *grads]


@torch.library.custom_op("hf_moe_shard::chunked_loss", mutates_args=())
def _operator(
    operands: list[Tensor | None],
    wanted: list[bool],
    format: str,
    shape: list[int],
    scale: float,
    targets: Tensor,
    probed: Tensor,
    smoothing: float,
) -> list[Tensor]:
    """Keeps the loop, whose length depends on the batch, out of a compiled graph."""
    product = GroupedProduct(parse_format(format), Shape(*shape), scale, backend_for(targets.device))
    return _loss_and_gradients(Operands(*operands), wanted, product, targets, probed, smoothing)  # type: ignore[arg-type]


_operator.register_fake(lambda operands, wanted, *_: _zeros(operands, wanted))
