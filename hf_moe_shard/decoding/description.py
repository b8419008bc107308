"""Describing an accepted model to the compiled step. Weights are read where they lie; norms and biases are copied."""

from typing import Any, NamedTuple

import numpy as np
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from ..adapters import layers
from ..experts import Lora, Stored
from ..formats import Weight, float_weight
from ..kernels.cpu.decoders import readable, stored
from ..kernels.cpu.step.layout import Layer, Network, Projection, packed


class Adapted(NamedTuple):
    """One weight of a module, with the PEFT layers around that module."""

    module: Any
    name: str
    wrappers: list[Any]

    @classmethod
    def of(cls, module: Any, name: str = "weight") -> "Adapted":
        wrappers = []
        while isinstance(module, BaseTunerLayer):
            wrappers.append(module)
            module = module.base_layer
        return cls(module, name, wrappers)

    @property
    def weight(self) -> Weight:
        return self.module.stored(self.name) if isinstance(self.module, Stored) else float_weight(self.module.weight)

    @property
    def adapters(self) -> list[Lora]:
        own = (layer for layer in self.wrappers if getattr(layer, "parameter_name", "weight") == self.name)
        return [adapter for layer in own for adapter in layers.active_factors(layer)]


def moe_of(layer: Any) -> Any:
    return layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp


def router_of(layer: Any) -> Any:
    moe = moe_of(layer)
    return moe.router if hasattr(moe, "router") else moe.gate


def projections_of(layer: Any) -> list[Adapted]:
    """Query, key, value, output, router, gate-up and down."""
    dense = [*(getattr(layer.self_attn, f"{part}_proj") for part in "qkvo"), router_of(layer)]
    return [
        *map(Adapted.of, dense),
        *(Adapted.of(moe_of(layer).experts, name) for name in ("gate_up_proj", "down_proj")),
    ]


def norms_of(layer: Any) -> list[Any]:
    """Before attention, before the experts and, where the family has them, on queries and on keys."""
    attention = layer.self_attn
    on_heads = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    return [layer.input_layernorm, layer.post_attention_layernorm, *on_heads]


class Description:
    """The tables that the step reads, and whatever they point to."""

    def __init__(self, model: Any) -> None:
        config, backbone, first = model.config, model.model, model.model.layers[0]
        self.kept: list[Any] = []
        self.rank = 0
        table, head = self._table(*map(self._layer, backbone.layers)), self._projection(Adapted.of(model.lm_head))
        *_, router, _, down = projections_of(first)
        self.network = Network(
            layers=table,
            layer_count=len(backbone.layers),
            embedding=self._stored(Adapted.of(backbone.embed_tokens).weight),
            final_norm=self._vector(backbone.norm.weight),
            head=self._table(head),
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            key_heads=config.num_key_value_heads,
            head_width=first.self_attn.head_dim,
            experts=down.weight.shape.experts,
            top_k=router.module.top_k,
            expert_width=down.weight.shape.inputs,
            rank=self.rank,
            norms_per_head=config.model_type == "qwen3_moe",
            renormalizes=bool(getattr(router.module, "norm_topk_prob", True)),
            epsilon=float(config.rms_norm_eps),
            embedding_scale=float(getattr(backbone, "embedding_multiplier", 1)),
            attention_scale=float(first.self_attn.scaling),
            residual_scale=float(getattr(first, "residual_multiplier", 1)),
            clip=float(config.clip_qkv or 0) if config.model_type == "olmoe" else 0.0,
        )
        self.logit_scale = 1 / config.logits_scaling if config.model_type == "granitemoe" else 1

    def _layer(self, layer: Any) -> Layer:
        query, key, value, *others = map(self._projection, projections_of(layer))
        joined = query, key._replace(column=query.outputs), value._replace(column=query.outputs + key.outputs)
        norms = (self._vector(norm.weight) for norm in norms_of(layer))
        return Layer(self._table(*joined), *map(self._table, others), *norms)

    def _projection(self, matrix: Adapted) -> Projection:
        weight, bias = matrix.weight, self._vector(getattr(matrix.module, "bias", None))
        projection = Projection(self._stored(weight), weight.shape.outputs, weight.shape.inputs, bias)
        for adapter in matrix.adapters:
            a, b = (self._stored(float_weight(factor.detach())) for factor in (adapter.a, adapter.b))
            projection = projection._replace(a=a, b=b, rank=adapter.a.shape[-2], scale=float(adapter.scale))
        self.rank = max(self.rank, projection.rank)
        return projection

    def _table(self, *records: tuple) -> int:
        return self._address(np.frombuffer(packed(records), np.int64))

    def _stored(self, weight: Weight) -> Any:
        weight = readable(weight)
        self.kept.append(weight.data.detach())
        return stored(weight)

    def _vector(self, values: Tensor | None) -> int:
        return 0 if values is None else self._address(values.detach().float().contiguous().numpy())

    def _address(self, array: np.ndarray) -> int:
        self.kept.append(array)
        return array.ctypes.data
