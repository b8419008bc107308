"""A family's attention layer in few launches, where the host would otherwise hold a GPU back."""

from typing import Any

from torch import Tensor, nn

from ..experts import Linear
from ..experts.derived import Mixin
from ..experts.grouped_linear import compute_dtype, multiply_together, product_of, without_autocast
from ..experts.rowwise import Rotate
from ..kernels import backend_for
from ..upstream.torch import BACKWARD_HOOKS, FORWARD_HOOKS
from .attention import attend, runs_attend

CLASSES = ("Qwen3MoeAttention", "GraniteMoeAttention", "MixtralAttention", "Qwen2MoeAttention")
"""Their forward is the one below."""


class RotaryAttention(Mixin, nn.Module):
    """Projects q, k and v as one autograd node, then norms and rotates q and k in one kernel."""

    head_dim: int
    scaling: float
    attention_dropout: float

    def forward(self: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        x = kwargs.get("hidden_states")
        if args or "past_key_values" in kwargs or x is None or not (parts := self._parts(x)):
            return super().forward(*args, **kwargs)
        (projections, gains, epsilon), shape = parts, (*x.shape[:-1], -1, self.head_dim)
        rows, cache = kwargs.pop("hidden_states").flatten(0, -2), kwargs.pop("cache", None)
        with without_autocast(x.device):
            products = [product_of(rows, layer.stored(), layer.bias, adapters) for layer, adapters in projections]
            query, key, value = multiply_together(products)
            angles = [part.flatten(0, -2) for part in kwargs.pop("position_embeddings")]
            query, key = Rotate.apply(query, key, angles, gains, epsilon)
        query, key, value = (heads.view(shape).transpose(1, 2) for heads in (query, key, value))
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)
        mask, dropout = kwargs.pop("attention_mask", None), self.attention_dropout if self.training else 0.0
        out, _ = attend(self, query, key, value, mask, dropout=dropout, scaling=self.scaling, **kwargs)
        return self.o_proj(out.flatten(2)), None

    def _parts(self: Any, x: Tensor) -> tuple | None:
        """The projections with their adapters, the norms' weights and their epsilon; None if a module must be run."""
        if backend_for(x.device).name != "triton" or x.dtype != compute_dtype(x) or not runs_attend(self):
            return None
        children, projections = dict(self.named_children()), []
        norms = [children[name] for name in ("q_norm", "k_norm") if name in children]
        for name in ("q_proj", "k_proj", "v_proj"):
            module = children[name]
            layer, adapters = module.plain_parts() if hasattr(type(module), "plain_parts") else (None, ())
            if not (isinstance(layer, Linear) and len(adapters) < 2 and _unhooked(module) and _unhooked(layer)):
                return None
            projections.append((layer, adapters))
        gains = [
            norm.frozen_gain() if hasattr(type(norm), "frozen_gain") and _unhooked(norm) else None for norm in norms
        ]
        if any(gain is None for gain in gains):
            return None
        return projections, tuple(gains) or (None, None), norms[0].variance_epsilon if norms else 0.0


def _unhooked(module: nn.Module) -> bool:
    own = vars(module)
    return "forward" not in own and not any([own[hooks.name] for hooks in FORWARD_HOOKS + BACKWARD_HOOKS])
