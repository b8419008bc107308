"""How a model and its buffers are described to the compiled step."""

import struct
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .. import vectors as v
from ..decoders import NOTHING, Stored


class Network(NamedTuple):
    """A decoder-only MoE model."""

    layers: int
    """The address of a table of `Layer`."""
    layer_count: int
    embedding: Stored
    final_norm: int
    head: int
    """The address of a `Projection`."""
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    experts: int
    top_k: int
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


class Layer(NamedTuple):
    """Addresses: five of tables of `Projection`, and four of fp32 norm weights."""

    query_key_value: int = 0
    output: int = 0
    router: int = 0
    gate_up: int = 0
    down: int = 0
    attention_norm: int = 0
    experts_norm: int = 0
    query_norm: int = 0
    key_norm: int = 0


class Projection(NamedTuple):
    """A weight and its LoRA."""

    weight: Stored = NOTHING
    outputs: int = 0
    inputs: int = 0
    bias: int = 0
    """The address of fp32 values, or 0."""
    column: int = 0
    """Where in the output's rows its result starts."""
    a: Stored = NOTHING
    b: Stored = NOTHING
    rank: int = 0
    scale: float = 0.0


class Cache(NamedTuple):
    """`[layers, key heads, 2, capacity · padded width]`, in the model's dtype: keys as panels, then values as rows."""

    data: int
    kind: int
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
    """`inputs` as int16, or 0 if products must be exact."""
    reduced: int
    choices: int
    weights: int
    offsets: int
    slots: int
    tokens: int
    rows: int
    groups: int


def packed(record: Any) -> bytes:
    """Nested tuples of ints and floats, as compiled code lays them out."""
    if isinstance(record, tuple):
        return b"".join(map(packed, record))
    return struct.pack("d" if isinstance(record, float) else "q", record)


def _table_reader(example: tuple) -> Any:
    """`read(table, index)`, for a `packed` table of records like `example`."""
    kind, size = numba.typeof(example), v.I64(len(packed(example)))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        table, index = values
        return v.read(builder, builder.add(table, builder.mul(index, size)), context.get_value_type(kind))

    return intrinsic(lambda context, table, index: (kind(v.address, types.int64), generate))


layer_at, projection_at = _table_reader(Layer()), _table_reader(Projection())
