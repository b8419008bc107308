"""The routed experts of one layer: sort, compute, combine."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..formats import Float, Shape
from ..kernels import Routing, backend_for
from ..upstream.transformers import APPLY_EXPERT_NORM, APPLY_GATE, DEFAULT_GATE
from .derived import adopt
from .gated import GatedExperts
from .grouped_linear import Grouping, Lora, compute_dtype, grouped_linear, product_of
from .rowwise import Combine, SwiGLU
from .storage import Stored

Adapters = Mapping[str, Sequence[Lora]]
"""The active adapters of each matrix, by parameter name."""

_NO_ADAPTERS: Adapters = {}
PART_ROWS = 512
"""Rows per expert that hide the cost of decoding it."""


class Share(NamedTuple):
    """The experts that this rank holds."""

    owned: range
    slots: int
    """Rows in their parameters. Where the split is uneven some ranks carry one unused row, because ZeRO-3 schedules
    its collectives by parameter size, and ranks that disagreed would hang."""

    def take(self, stack: Tensor) -> Tensor:
        """This rank's rows, from a tensor that has one for every expert."""
        own = stack[self.owned.start : self.owned.stop]
        return torch.cat([own, own.new_zeros(self.slots - len(own), *own.shape[1:])]).contiguous()


class Experts(Stored):
    """Stands in front of any class that uses Transformers' experts interface, whose attributes these are."""

    has_gate: bool
    has_bias: bool
    has_post_expert_norm: bool
    is_transposed: bool
    is_concatenated: bool
    act_fn: Callable[[Tensor], Tensor]

    is_swiglu: bool
    total_experts: int
    share: Share
    per_expert: list[str]
    """The parameters whose first dimension is the expert."""
    exchange: Callable[..., Tensor] | None = None
    """Takes tokens to the ranks that own their experts: `exchange(compute, tokens, choices, weights)`."""
    observer: Callable[[Tensor], None] | None = None
    """Is shown each batch's choices."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return hasattr(module, "has_gate") and (not module.has_gate or hasattr(module, APPLY_GATE.name))

    @classmethod
    def adopt(cls, module: nn.Module) -> "Experts":
        experts = adopt(module, cls)
        experts.layouts = {}
        for name in (experts.first_matrix, "down_proj"):
            count, *sides = getattr(module, name).shape
            shape = Shape(count, *(reversed(sides) if experts.is_transposed else sides))
            experts.layouts[name] = Float(experts.is_transposed), shape
        experts.total_experts, experts.share = count, Share(range(count), count)
        stacked = (name for name, value in module.named_parameters() if value.dim() > 1 and len(value) == count)
        experts.per_expert = list(stacked)
        default_gate = experts.has_gate and APPLY_GATE.of(experts).__name__ == DEFAULT_GATE.name
        silu = type(getattr(experts, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
        experts.is_swiglu = default_gate and experts.is_concatenated and silu
        return experts

    def keep(self, share: Share) -> None:
        self.share = share
        self.layouts = {name: (f, shape._replace(experts=share.slots)) for name, (f, shape) in self.layouts.items()}
        for parameter in map(self.get_parameter, self.per_expert):
            parameter.data = share.take(parameter.data)

    @property
    def first_matrix(self) -> str:
        return "gate_up_proj" if self.has_gate else "up_proj"

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Adapters = _NO_ADAPTERS
    ) -> Tensor:
        if self.observer is not None:
            self.observer(top_k_index)
        tokens = hidden_states.to(compute_dtype(hidden_states))
        if self.exchange is None:
            out = self.compute(tokens, top_k_index, top_k_weights, adapters=adapters)
        else:
            out = self.exchange(partial(self.compute, adapters=adapters), tokens, top_k_index, top_k_weights)
        return out.to(hidden_states.dtype)

    def compute(
        self, tokens: Tensor, choices: Tensor, weights: Tensor, rows: int | None = None, *, adapters: Adapters
    ) -> Tensor:
        """`choices` count from this rank's first expert. `rows`, if known, is how many of them are this rank's."""
        parts = (
            len(tokens) // self.part_tokens(choices.shape[1])
            if tokens.is_cpu and not torch.compiler.is_compiling()
            else 1
        )
        if parts < 2:
            return self._compute_part(tokens, choices, weights, rows, adapters)
        pieces = zip(*(x.chunk(parts) for x in (tokens, choices, weights)), strict=True)
        return torch.cat([self._compute_part(x, ids, w, None, adapters) for x, ids, w in pieces])

    def part_tokens(self, chosen: int) -> int:
        """On a CPU, a long batch runs in parts that reuse one another's temporaries, as fresh memory is slow."""
        return -(-PART_ROWS * self.total_experts // chosen)

    def _compute_part(
        self, tokens: Tensor, choices: Tensor, weights: Tensor, rows: int | None, adapters: Adapters
    ) -> Tensor:
        routing = backend_for(tokens.device).route(choices, self.share.slots)
        if rows is not None:
            routing = routing.first(rows)
        single = all(len(active) < 2 and not (active and active[0].dropout) for active in adapters.values())
        bare = not (self.has_bias or self.has_post_expert_norm)
        if self.is_swiglu and bare and single and not torch.compiler.is_compiling():
            sides = ("gate_up_proj", Grouping(routing, gather=True)), ("down_proj", Grouping(routing, combine=True))
            up, down = (product_of(tokens, self.stored(name), None, adapters.get(name, ()), at) for name, at in sides)
            return GatedExperts(up[0], down[0])(weights, up[1], down[1])
        row_weights = weights.float().reshape(-1).index_select(0, routing.slots)

        def project(name: str, x: Tensor, **grouping: bool) -> Tensor:
            bias = getattr(self, f"{name}_bias") if self.has_bias else None
            return grouped_linear(x, self.stored(name), Grouping(routing, **grouping), bias, adapters.get(name, ()))

        hidden = project(self.first_matrix, tokens, gather=True)
        shape = self.layouts["down_proj"][1]
        if bare and (self.is_swiglu or shape.inputs <= shape.outputs):
            # Weighting before a linear map is the same, and spares keeping its wide output for the router's gradient.
            return project("down_proj", self._activate(hidden, row_weights), combine=True)
        out = project("down_proj", self._activate(hidden))
        # In the router's own dtype, which loses nothing and spares an fp32 copy of every row.
        return self._weigh_and_combine(out, choices, row_weights.to(weights.dtype), routing)

    def _activate(self, hidden: Tensor, row_weights: Tensor | None = None) -> Tensor:
        if self.is_swiglu:
            return SwiGLU.apply(
                hidden, hidden.new_ones(len(hidden), dtype=torch.float32) if row_weights is None else row_weights
            )
        activated = APPLY_GATE.of(self)(hidden) if self.has_gate else self.act_fn(hidden)
        return (activated if row_weights is None else activated * row_weights[:, None]).to(hidden.dtype)

    def _weigh_and_combine(self, out: Tensor, choices: Tensor, row_weights: Tensor, routing: Routing) -> Tensor:
        if self.has_post_expert_norm:
            experts = choices.reshape(-1)[routing.slots].clamp(0, self.share.slots - 1)
            out = APPLY_EXPERT_NORM.of(self)(out, experts)
        return Combine.apply((out * row_weights[:, None]).to(out.dtype), routing)
