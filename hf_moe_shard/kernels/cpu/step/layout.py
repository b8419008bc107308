"""How a decoder and its buffers are described to the compiled step."""

from typing import NamedTuple

from .. import vectors as v
from ..decoders import Stored
from ..rows import Matrix
from ..target import FLOAT32, inline

QUERY, KEY, VALUE, OUTPUT, ROUTER, GATE_UP, DOWN = range(7)
PROJECTIONS = 7
ATTENTION_NORM, EXPERTS_NORM, QUERY_NORM, KEY_NORM = range(4)
NORMS = 4

PROJECTION_BYTES = 8 * 24
"""Three `Stored` for the weight, A and B; then outputs, inputs, rank, the fp32 scale, the fp32 bias or 0, and the first
column that the result takes."""
LAYER_BYTES = PROJECTIONS * PROJECTION_BYTES + 8 * NORMS
"""Its projections, then the addresses of its fp32 norm weights or 0."""


class Decoder(NamedTuple):
    layers: int
    layer_count: int
    embedding: Stored
    final_norm: int
    head: int
    """A projection."""
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    experts: int
    chosen: int
    expert_width: int
    rank: int
    """The largest of any adapter."""
    norms_per_head: bool
    """Query and key norms cover each head rather than all of them."""
    renormalizes: bool
    epsilon: float
    embedding_scale: float
    attention_scale: float
    residual_scale: float
    clip: float


class Cache(NamedTuple):
    """fp16, `[layers, key heads, 2, capacity · padded width]`: keys as panels, then values as rows."""

    data: int
    capacity: int
    rotations: int
    """fp32 `[capacity, head width]`: each position's cosines, then its sines."""


class Buffers(NamedTuple):
    """Shared by the threads. All but the first are addresses."""

    line: int
    """Bytes in a row of `residual`, `inputs` or `outputs` when they have a row per token."""
    finished: int
    residual: int
    inputs: int
    outputs: int
    integers: int
    reduced: int
    choices: int
    weights: int
    offsets: int
    slots: int
    tokens: int
    rows: int
    groups: int


class Projection(NamedTuple):
    weight: Stored
    a: Stored
    b: Stored
    outputs: int
    inputs: int
    rank: int
    scale: float
    bias: Matrix
    column: int


@inline
def _stored(at: int) -> Stored:

    return (
        v.int64_at(at),
        v.int64_at(at + 8),
        v.int64_at(at + 16),
        v.int64_at(at + 24),
        v.int64_at(at + 32),
        v.int64_at(at + 40),
    )


@inline
def projection(at: int) -> Projection:
    sizes = v.int64_at(at + 144), v.int64_at(at + 152), v.int64_at(at + 160)
    bias = v.int64_at(at + 176), 0, FLOAT32, 0
    return Projection(
        _stored(at), _stored(at + 48), _stored(at + 96), *sizes, v.float_at(at + 168), bias, v.int64_at(at + 184)
    )


@inline
def norm_weight(layer: int, which: int) -> int:
    return v.int64_at(layer + PROJECTIONS * PROJECTION_BYTES + 8 * which)
