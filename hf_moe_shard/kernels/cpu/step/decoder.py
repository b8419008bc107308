"""A plain MoE decoder's whole forward, for one token or a batch of them, in one launch."""

import math
from collections.abc import Iterator

import numpy as np

from .. import vectors as v
from ..decoders import decode_tile
from ..launch import Team, kernel
from ..matmul import FEW_ROWS, SPAN_BYTES, TASK_ROWS, split_groups
from ..rows import Matrix, add_scaled, dot, float_rows
from ..rowwise import sigmoid_of, sort_choices
from ..target import FLOAT32, helper, inline
from .cached_attention import QUERIES_PER_TASK, attend_block, attend_one, cached_head, write_cache
from .layout import Buffers, Cache, Layer, Network, layer_at
from .phases import Schedule, begin, phase
from .projections import Inputs, prepare, project

_ROWS_PER_TASK = 4


@kernel
def advance(
    team: Team, d: Network, cache: Cache, b: Buffers, ids: int, count: int, position: int, wanted: int, logits: Matrix
) -> None:
    """Put `count` int64 tokens into the cache from `position` on, and write the last `wanted` ones' logits."""
    team, schedule = begin(team, b.finished)
    for row in phase(schedule, count):
        decode_tile(d.embedding, 0, v.int64_at(ids + 8 * row), 1, 0, d.hidden, team.scratch, 0)
        v.zero_bytes(b.residual + row * b.line, b.line)
        add_scaled(b.residual + row * b.line, team.scratch, d.embedding_scale, d.hidden)
    residual = b.residual
    for index in range(d.layer_count):
        layer = layer_at(d.layers, index)
        x = _normalized(team, schedule, d, b, residual, count, layer.attention_norm)
        project(team, schedule, b, layer.query_key_value, 3, d.rank, x, float_rows(b.outputs, b.line), 0.0)
        _cache_keys(team, schedule, d, cache, b, index, count, position)
        # Past the last layer's keys, only the tokens whose logits are wanted matter.
        skipped = count - wanted if index == d.layer_count - 1 else 0
        residual, count, position = residual + skipped * b.line, count - skipped, position + skipped
        if count == 0:
            return
        x = _attend(team, schedule, d, cache, b, index, range(skipped, skipped + count), position)
        project(team, schedule, b, layer.output, 1, d.rank, x, float_rows(residual, b.line), d.residual_scale)
        _run_experts(team, schedule, d, b, layer, residual, count)
    x = _normalized(team, schedule, d, b, residual, count, d.final_norm)
    project(team, schedule, b, d.head, 1, d.rank, x, logits, 0.0)


@helper
def _row_phase(schedule: Schedule, count: int) -> Iterator[int]:
    for task in phase(schedule, (count + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK):
        for row in range(min(_ROWS_PER_TASK, count - task * _ROWS_PER_TASK)):
            yield task * _ROWS_PER_TASK + row


@helper
def _normalize(source: int, weight: int, width: int, epsilon: float, target: int) -> None:
    inverse = 1 / math.sqrt(dot(source, source, width) / width + epsilon)
    for at in range(0, 4 * width, v.VECTOR_BYTES):
        v.store(target + at, v.load(source + at) * inverse * v.load(weight + at))


@helper
def _normalized(
    team: Team, schedule: Schedule, d: Network, b: Buffers, residual: int, count: int, weight: int
) -> Inputs:
    x = Inputs(float_rows(b.inputs, b.line), count, count <= FEW_ROWS, count, 0, 0)
    for row in _row_phase(schedule, count):
        _normalize(residual + row * b.line, weight, d.hidden, d.epsilon, b.inputs + row * b.line)
        prepare(b, x, row, d.hidden, team.scratch)
    return x


@helper
def _cache_keys(
    team: Team, schedule: Schedule, d: Network, cache: Cache, b: Buffers, index: int, count: int, position: int
) -> None:
    layer, size = layer_at(d.layers, index), 4 * d.head_width
    for row in _row_phase(schedule, count):
        queries, rotation = b.outputs + row * b.line, cache.rotations + (position + row) * size
        keys, values = queries + d.heads * size, queries + (d.heads + d.key_heads) * size
        for first, heads, norm in ((queries, d.heads, layer.query_norm), (keys, d.key_heads, layer.key_norm)):
            width = d.head_width if d.norms_per_head else heads * d.head_width
            for at in range(first, first + heads * size if norm else first, 4 * width):
                _normalize(at, norm, width, d.epsilon, at)
        for at in range(queries, values + d.key_heads * size if d.clip else queries, v.VECTOR_BYTES):
            v.store(at, v.smaller(v.splat(d.clip), v.larger(v.splat(-d.clip), v.load(at))))
        for head in range(queries, values, size):
            _rotate(head, rotation, size // 2)
        for head in range(d.key_heads):
            cached = cached_head(d, cache, index, head)
            write_cache(d, cached, position + row, keys + head * size, values + head * size, team.scratch)


@inline
def _rotate(head: int, rotation: int, half: int) -> None:
    for at in range(0, half, v.VECTOR_BYTES):
        low, high = v.load(head + at), v.load(head + half + at)
        cos, sin = v.load(rotation + at), v.load(rotation + half + at)
        v.store(head + at, low * cos - high * sin)
        v.store(head + half + at, high * cos + low * sin)


@helper
def _attend(
    team: Team, schedule: Schedule, d: Network, cache: Cache, b: Buffers, index: int, wanted: range, position: int
) -> Inputs:
    """Attend from the `wanted` rows of `b.outputs`, the first of which is at `position`."""
    queries, count = b.outputs + wanted.start * b.line, len(wanted)
    x = Inputs(float_rows(b.inputs, b.line), count, count <= FEW_ROWS, count, 0, 0)
    each = 1 if x.few else QUERIES_PER_TASK
    blocks = (count + each - 1) // each
    for task in phase(schedule, blocks * d.key_heads):
        # The last queries see the most keys, so they go first.
        top, head = (blocks - 1 - task // d.key_heads) * each, task % d.key_heads
        at, cached = top * b.line + 4 * head * d.heads // d.key_heads * d.head_width, cached_head(d, cache, index, head)
        if x.few:
            attend_one(d, cached, position + top, queries + at, b.inputs + at, team.scratch)
        else:
            source = float_rows(queries + at, b.line)
            attend_block(d, cached, position + top, min(each, count - top), source, b.inputs + at, team.scratch)
    for row in _row_phase(schedule, count):
        prepare(b, x, row, d.heads * d.head_width, team.scratch)
    return x


@helper
def _run_experts(
    team: Team, schedule: Schedule, d: Network, b: Buffers, layer: Layer, residual: int, count: int
) -> None:
    x = _normalized(team, schedule, d, b, residual, count, layer.experts_norm)
    project(team, schedule, b, layer.router, 1, d.rank, x, float_rows(b.outputs, b.line), 0.0)
    total, size = count * d.top_k, 4 * d.expert_width
    spans = min(d.experts, total) + total // TASK_ROWS
    for _ in phase(schedule, 1):
        for row in range(count):
            _choose(d, b.outputs + row * b.line, b.choices + 8 * row * d.top_k, b.weights + 4 * row * d.top_k)
        sort_choices(b.choices, total, d.top_k, d.experts, b.offsets, b.slots, b.tokens, b.rows)
        groups = split_groups(b.offsets, d.experts, total, TASK_ROWS)
        v.zero_bytes(b.groups, SPAN_BYTES * spans)
        v.copy_bytes(b.groups, np.int64(groups.ctypes.data), SPAN_BYTES * len(groups))

    x = Inputs(Matrix(b.inputs, b.line, FLOAT32, b.tokens), count, x.few, total, b.groups, spans)
    project(team, schedule, b, layer.gate_up, 1, d.rank, x, float_rows(b.outputs, 2 * size), 0.0)
    x = Inputs(float_rows(b.inputs, size), total, x.few, total, b.groups, spans)
    for row in _row_phase(schedule, total):
        gates, out = b.outputs + 2 * row * size, b.inputs + row * size
        weight = v.float_at(b.weights + 4 * v.int32_at(b.slots + 4 * row))
        for at in range(0, size, v.VECTOR_BYTES):
            gate = v.load(gates + at)
            v.store(out + at, gate * sigmoid_of(gate) * v.load(gates + size + at) * weight)
        prepare(b, x, row, d.expert_width, team.scratch)

    project(team, schedule, b, layer.down, 1, d.rank, x, float_rows(b.outputs, 4 * d.hidden), 0.0)
    for row in _row_phase(schedule, count):
        for slot in range(row * d.top_k, (row + 1) * d.top_k):
            source = b.outputs + 4 * d.hidden * v.int32_at(b.rows + 4 * slot)
            add_scaled(residual + row * b.line, source, d.residual_scale, d.hidden)


@helper
def _choose(d: Network, logits: int, choices: int, weights: int) -> None:
    """The top experts and their softmax weights. Even NaN logits give distinct experts."""
    kept = 0
    for expert in range(d.experts):
        value, place = v.float_at(logits + 4 * expert), kept
        while place > 0 and value > v.float_at(weights + 4 * (place - 1)):
            if place < d.top_k:
                v.set_float(weights + 4 * place, v.float_at(weights + 4 * (place - 1)))
                v.set_int64(choices + 8 * place, v.int64_at(choices + 8 * (place - 1)))
            place -= 1
        if place < d.top_k:
            v.set_float(weights + 4 * place, value)
            v.set_int64(choices + 8 * place, expert)
            kept = min(kept + 1, d.top_k)
    peak, mass = v.float_at(weights), 0.0
    source, count = (weights, d.top_k) if d.renormalizes else (logits, d.experts)
    for at in range(source, source + 4 * count, 4):
        mass += math.exp(v.float_at(at) - peak)
    for at in range(weights, weights + 4 * d.top_k, 4):
        v.set_float(at, math.exp(v.float_at(at) - peak) / mass)
