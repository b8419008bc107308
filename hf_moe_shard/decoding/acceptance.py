"""What the compiled step accepts. Any other model takes the ordinary forward."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..adapters import layers
from ..experts import Experts, Linear, Stored
from ..experts.embedding import Embedding
from ..kernels import backend_for
from ..kernels.cpu.decoders import readable, stored
from ..kernels.cpu.panels import MAX_COLUMNS
from ..kernels.cpu.target import KINDS, LANES
from ..models.layers import RMSNorm
from ..upstream.transformers import ATTENTION_NAME
from .changes import author, foreign_code
from .description import Adapted, moe_of, norms_of, projections_of, router_of
from .graph import FIXED_ROPES

FAMILIES = ("qwen3_moe", "granitemoe", "mixtral", "olmoe")

Needs = Iterator[tuple[Any, str]]
"""Whether each need is met, and what it is. A need may assume that those before it are met."""


def unmet_need(model: Any, context_length: int) -> str | None:
    """The first thing that the step needs and `model` lacks."""
    return next((need for met, need in _needs(model, context_length) if not met), None)


def _needs(model: Any, context_length: int) -> Needs:
    config = model.config
    yield config.model_type in FAMILIES, f"one of {', '.join(FAMILIES)}, and not {config.model_type}"
    yield not model.sharding and all(parameter.is_cpu for parameter in model.parameters()), "all weights on one CPU"
    yield not config.offload_experts, "experts that are not offloaded"
    yield backend_for(model.device).name == "numba" and model.dtype in KINDS, "the numba backend, in 16 or 32 bits"
    yield not foreign_code(model), "a model without hooks or a replaced forward"
    yield (getattr(config, "sliding_window", None) or context_length) >= context_length, "no sliding window"
    yield config.rope_parameters["rope_type"] in FIXED_ROPES, "a rotary embedding that does not change with the length"
    yield ATTENTION_NAME.of(config).endswith(("sdpa", "eager")), "sdpa or eager attention"

    backbone = model.model
    yield _are_stock(model, backbone, backbone.rotary_emb, *backbone.layers), "the family's own layers"
    yield 0 < len(backbone.layers) == config.num_hidden_layers, "as many layers as the config has"
    embedding, hidden = backbone.embed_tokens, config.hidden_size
    plain = isinstance(embedding, Embedding) or type(embedding) is nn.Embedding
    yield plain and embedding.max_norm is None, "a plain embedding"
    yield from _matrix_needs(Adapted.of(embedding), 1, config.vocab_size, hidden)
    yield isinstance(Adapted.of(model.lm_head).module, Linear), "a plain head"
    yield from _matrix_needs(Adapted.of(model.lm_head), 1, config.vocab_size, hidden)
    yield from _norm_needs(backbone.norm, hidden, config)
    for layer in backbone.layers:
        yield from _layer_needs(model, layer, backbone.layers[0])


def _layer_needs(model: Any, layer: Any, first: Any) -> Needs:
    config, attention = model.config, layer.self_attn
    yield _are_stock(model, attention, moe_of(layer)) and hasattr(moe_of(layer), "experts"), "experts in every layer"
    *dense, router, gate_up, _ = matrices = projections_of(layer)
    yield _are_stock(model, router.module) and all(isinstance(m.module, Linear) for m in dense), "plain projections"
    experts = gate_up.module
    yield isinstance(experts, Experts) and experts.is_swiglu and not experts.exchange, "SwiGLU experts, held here"
    yield not (experts.has_bias or experts.has_post_expert_norm or experts.is_transposed), "plain experts"
    causal = attention.is_causal and getattr(config, "is_causal", True)
    yield causal and _settings(layer) == _settings(first), "layers that are all causal and alike"

    # Every size from here on becomes an address.
    count, hidden, width = projections_of(first)[-1].weight.shape
    heads, key_heads, head = config.num_attention_heads, config.num_key_value_heads, attention.head_dim
    yield 1 <= router.module.top_k <= count, f"between 1 and {count} experts per token, and not {router.module.top_k}"
    yield 1 <= key_heads <= heads and heads % key_heads == 0, "key heads that divide the attention heads"
    yield hidden == config.hidden_size and hidden % 32 == width % 32 == 0, "widths that are multiples of 32"
    yield head % (2 * LANES) == 0, f"heads whose width is a multiple of {2 * LANES}"
    yield 2 * len(model.model.rotary_emb.inv_freq) == head, "a rotary embedding over the whole head"
    queries, keys = heads * head, key_heads * head
    shapes = [(1, queries, hidden), (1, keys, hidden), (1, keys, hidden), (1, hidden, queries), (1, count, hidden)]
    for matrix, shape in zip(matrices, [*shapes, (count, 2 * width, hidden), (count, hidden, width)], strict=True):
        yield from _matrix_needs(matrix, *shape)
    widths = hidden, hidden, *((head, head) if config.model_type == "qwen3_moe" else (queries, keys))
    for norm, norm_width in zip(norms_of(layer), widths, strict=False):
        yield from _norm_needs(norm, norm_width, config)


def _matrix_needs(matrix: Adapted, experts: int, outputs: int, inputs: int) -> Needs:
    yield all(map(layers.is_plain, matrix.wrappers)), "plain LoRA"
    yield len(matrix.adapters) <= 1, "one adapter at a time"
    yield isinstance(matrix.module, Stored) or matrix.module.weight.dtype in KINDS, "float routers and embeddings"
    weight, bias = matrix.weight, getattr(matrix.module, "bias", None)
    fits = weight.shape == (experts, outputs, inputs) and (bias is None or bias.shape == (outputs,))
    yield fits, f"the config's shape {(experts, outputs, inputs)}, and not {tuple(weight.shape)}"
    yield stored(readable(weight)), f"a tile decoder for {weight.format}"
    for a, b, *_ in matrix.adapters:
        rank = a.shape[-2]
        yield rank <= MAX_COLUMNS and {a.dtype, b.dtype} <= set(KINDS), f"a float adapter of rank up to {MAX_COLUMNS}"
        shapes = [(1, *factor.shape)[-3:] for factor in (a, b)]
        yield shapes == [(experts, rank, inputs), (experts, outputs, rank)], "an adapter that fits its weight"


def _norm_needs(norm: Any, width: int, config: Any) -> Needs:
    own = isinstance(norm, RMSNorm) and norm.variance_epsilon == config.rms_norm_eps
    yield own and norm.weight.shape == (width,), "the family's own norms"


def _are_stock(model: Any, *modules: Any) -> bool:
    """Whether their classes, under our mixins, are the family's own and unpatched."""
    classes = [vars(type(module)).get("stock_class", type(module)) for module in modules]
    family, libraries = model.stock_class.__module__, ("transformers.", "kernels.", "torch.")
    return all(kind.__module__ == family and author(kind.forward).startswith(libraries) for kind in classes)


def _settings(layer: Any) -> tuple:
    router, attention = Adapted.of(router_of(layer)).module, layer.self_attn
    routing = router.top_k, getattr(router, "norm_topk_prob", True)
    return routing, attention.scaling, attention.head_dim, getattr(layer, "residual_multiplier", 1)
