"""Describing a loaded model to the compiled step. Weights are read where they lie; only norms and biases are copied."""

import struct
from typing import Any

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from ..adapters import layers
from ..experts import Stored
from ..formats import Weight, float_weight
from ..kernels import backend_for
from ..kernels.cpu.decoders import NOTHING, readable, stored
from ..kernels.cpu.panels import MAX_COLUMNS
from ..kernels.cpu.step.layout import Decoder
from ..kernels.cpu.target import KINDS, LANES
from ..models.layers import RMSNorm
from ..parallel.tensors import under_adapters
from .changes import foreign_code

FAMILIES = ("qwen3_moe", "granitemoe", "mixtral", "olmoe")


class Unsupported(Exception):
    """Why the compiled step cannot run a model."""


class Description:
    def __init__(self, model: Any, context_length: int) -> None:
        config, backbone = model.config, model.model
        if config.model_type not in FAMILIES:
            raise Unsupported(f"it covers {', '.join(FAMILIES)}, and not {config.model_type}")
        if model.sharding or any(not parameter.is_cpu for parameter in model.parameters()):
            raise Unsupported("it runs on one CPU")
        if backend_for(model.device).name != "numba":
            raise Unsupported("another backend is forced")
        if (getattr(config, "sliding_window", None) or context_length) < context_length:
            raise Unsupported("it has no sliding window")
        if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
            raise Unsupported("this rotary embedding changes with the length")
        if model.dtype not in KINDS:
            raise Unsupported(f"it does not compute in {model.dtype}")
        if foreign_code(model):
            raise Unsupported("it would skip a hook or a replaced forward")
        self.kept: list[Any] = []
        self.epsilon, settings = float(config.rms_norm_eps), {_settings(layer) for layer in backbone.layers}
        chosen, renormalizes, scaling, causal = settings.pop()
        if settings or not (causal and getattr(config, "is_causal", True)):
            raise Unsupported("its layers must all be causal and alike")
        self.rank, first = 0, backbone.layers[0].self_attn
        table = [word for layer in backbone.layers for word in self._layer(layer)]
        head, experts = self._projection(model.lm_head), under_adapters(_moe(backbone.layers[0]).experts)
        count, hidden, width = experts.layouts["down_proj"][1]
        if hidden % 32 or width % 32 or first.head_dim % (2 * LANES):
            raise Unsupported(f"its widths must be multiples of 32, and its heads' of {2 * LANES}")
        self.decoder = Decoder(
            layers=self._address(np.array(table, np.int64)),
            layer_count=len(backbone.layers),
            embedding=self._stored(_weight(_unadapted(backbone.embed_tokens), "weight")),
            final_norm=self._norm(backbone.norm),
            head=self._address(np.array(head, np.int64)),
            hidden=hidden,
            heads=config.num_attention_heads,
            key_heads=config.num_key_value_heads,
            head_width=first.head_dim,
            experts=count,
            chosen=chosen,
            expert_width=width,
            rank=self.rank,
            norms_per_head=config.model_type == "qwen3_moe",
            renormalizes=bool(renormalizes),
            epsilon=self.epsilon,
            embedding_scale=float(getattr(backbone, "embedding_multiplier", 1)),
            attention_scale=float(scaling),
            residual_scale=float(getattr(backbone.layers[0], "residual_multiplier", 1)),
            clip=float(config.clip_qkv or 0) if config.model_type == "olmoe" else 0.0,
        )
        self.logit_scale = 1 / config.logits_scaling if config.model_type == "granitemoe" else 1

    def _layer(self, layer: Any) -> list[int]:
        attention, moe, words, column = layer.self_attn, _moe(layer), [], 0
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj):
            words += self._projection(linear, column=column)
            column += under_adapters(linear).out_features
        words += self._projection(attention.o_proj) + self._projection(_router(layer))
        words += self._projection(moe.experts, "gate_up_proj") + self._projection(moe.experts, "down_proj")
        norms = (
            layer.input_layernorm,
            layer.post_attention_layernorm,
            *(getattr(attention, f"{x}_norm", None) for x in "qk"),
        )
        return words + [0 if norm is None else self._norm(norm) for norm in norms]

    def _norm(self, module: Any) -> int:
        if not isinstance(_unadapted(module), RMSNorm) or module.variance_epsilon != self.epsilon:
            raise Unsupported("it has the family's own norms only")
        return self._vector(module.weight)

    def _projection(self, module: Any, name: str = "weight", column: int = 0) -> list[int]:
        adapters = []
        while isinstance(module, BaseTunerLayer):
            if not layers.is_plain(module):
                raise Unsupported("it applies plain LoRA only")
            adapters += layers.active_factors(module) if getattr(module, "parameter_name", "weight") == name else []
            module = module.base_layer
        if len(adapters) > 1 or any(adapter.a.shape[-2] > MAX_COLUMNS for adapter in adapters):
            raise Unsupported(f"it applies one adapter at a time, up to rank {MAX_COLUMNS}")
        weight = _weight(_unadapted(module), name)
        a, b, rank, scale = NOTHING, NOTHING, 0, 0.0
        for adapter in adapters:
            a, b = (self._stored(float_weight(factor.detach())) for factor in adapter[:2])
            rank, scale = adapter.a.shape[-2], adapter.scale
        self.rank = max(self.rank, rank)
        (scale_bits,) = struct.unpack("<I", struct.pack("<f", scale))
        bias = self._vector(getattr(module, "bias", None))
        return [*self._stored(weight), *a, *b, *weight.shape[1:], rank, scale_bits, bias, column]

    def _stored(self, weight: Weight) -> Any:
        weight = readable(weight)
        self.kept.append(weight.data.detach())
        if (described := stored(weight)) is None:
            raise Unsupported(f"{weight.format} has no tile decoder")
        return described

    def _vector(self, values: torch.Tensor | None) -> int:
        return 0 if values is None else self._address(values.detach().float().contiguous().numpy())

    def _address(self, array: np.ndarray) -> int:
        self.kept.append(array)
        return array.ctypes.data


def _moe(layer: nn.Module) -> Any:
    return layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp


def _router(layer: nn.Module) -> Any:
    moe = _moe(layer)
    if not hasattr(moe, "experts") or not under_adapters(moe.experts).is_swiglu:
        raise Unsupported("it needs SwiGLU experts in every layer")
    return moe.router if hasattr(moe, "router") else moe.gate


def _settings(layer: Any) -> tuple:
    router = _unadapted(under_adapters(_router(layer)))
    return router.top_k, getattr(router, "norm_topk_prob", True), layer.self_attn.scaling, layer.self_attn.is_causal


def _unadapted(module: Any) -> Any:
    if isinstance(module, BaseTunerLayer) or hasattr(module, "original_module"):
        raise Unsupported("it does not apply modules_to_save or an adapted embedding")
    return module


def _weight(module: Any, name: str) -> Weight:
    return module.stored(name) if isinstance(module, Stored) else float_weight(module.weight)
