"""A plain MoE decoder's whole forward, for one token or a batch of them, in one launch."""

import math

import numpy as np

from .. import vectors as v
from ..decoders import decode_tile
from ..launch import Team, kernel
from ..matmul import FEW_ROWS, TASK_ROWS, split_groups
from ..rows import Matrix, add_scaled, dot
from ..rowwise import sigmoid_of, sort_choices
from ..target import FLOAT32, helper, inline
from . import layout
from .cached_attention import QUERIES_PER_TASK, attend_block, attend_one, remember
from .layout import LAYER_BYTES, PROJECTION_BYTES, Buffers, Cache, Decoder, norm_weight
from .phases import Schedule, begin, claim
from .projections import Operand, prepare, project

_ROWS_PER_TASK = 4


@kernel
def advance(
    team: Team, d: Decoder, cache: Cache, b: Buffers, ids: int, count: int, position: int, wanted: int, logits: Matrix
) -> None:
    """Put `count` int64 tokens into the cache from `position` on, and write the last `wanted` ones' logits."""
    schedule, team = (team[2], b.finished, team[3]), (team[0], team[1], team[2], team[3] + 64)
    begin(schedule)
    while True:
        row = claim(schedule, count)
        if row < 0:
            break
        decode_tile(d.embedding, 0, v.int64_at(ids + 8 * row), 1, 0, d.hidden, team[3], 0)
        v.zero_bytes(b.residual + row * b.line, b.line)
        add_scaled(b.residual + row * b.line, team[3], d.embedding_scale, d.hidden)
    residual = b.residual
    for index in range(d.layer_count):
        layer = d.layers + index * LAYER_BYTES
        x = _normalized(team, schedule, d, b, residual, count, norm_weight(layer, layout.ATTENTION_NORM))
        project(team, schedule, b, layer, 3, d.rank, x, _rows(b.outputs, b.line), 0.0)
        _remember_keys(team, schedule, d, cache, b, index, count, position)
        # Past the last layer's keys, only the tokens whose logits are wanted matter.
        skipped = count - wanted if index == d.layer_count - 1 else 0
        residual, count, position = residual + skipped * b.line, count - skipped, position + skipped
        if count == 0:
            return
        x = _attend(team, schedule, d, cache, b, index, b.outputs + skipped * b.line, count, position)
        output = layer + layout.OUTPUT * PROJECTION_BYTES
        project(team, schedule, b, output, 1, d.rank, x, _rows(residual, b.line), d.residual_scale)
        _run_experts(team, schedule, d, b, layer, residual, count)
    x = _normalized(team, schedule, d, b, residual, count, d.final_norm)
    project(team, schedule, b, d.head, 1, d.rank, x, logits, 0.0)


@inline
def _rows(at: int, line: int) -> Matrix:
    return at, line, FLOAT32, 0


@inline
def _claim_rows(schedule: Schedule, count: int) -> range:
    """An empty range ends the phase."""
    first = claim(schedule, (count + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK) * _ROWS_PER_TASK
    return range(max(first, 0), min(first + _ROWS_PER_TASK, count))


@helper
def _normalize(source: int, weight: int, width: int, epsilon: float, target: int) -> None:
    inverse = 1 / math.sqrt(dot(source, source, width) / width + epsilon)
    for at in range(0, 4 * width, v.VECTOR_BYTES):
        v.store(target + at, v.load(source + at) * inverse * v.load(weight + at))


@helper
def _normalized(
    team: Team, schedule: Schedule, d: Decoder, b: Buffers, residual: int, count: int, weight: int
) -> Operand:
    while True:
        rows = _claim_rows(schedule, count)
        if len(rows) == 0:
            return Operand(_rows(b.inputs, b.line), count, count <= FEW_ROWS, count, 0, 0)
        for row in rows:
            _normalize(residual + row * b.line, weight, d.hidden, d.epsilon, b.inputs + row * b.line)
            prepare(b, b.inputs + row * b.line, d.hidden, row, count, count <= FEW_ROWS, team[3])


@helper
def _remember_keys(
    team: Team, schedule: Schedule, d: Decoder, cache: Cache, b: Buffers, index: int, count: int, position: int
) -> None:
    layer, size = d.layers + index * LAYER_BYTES, 4 * d.head_width
    while True:
        rows = _claim_rows(schedule, count)
        if len(rows) == 0:
            return
        for row in rows:
            queries, rotation = b.outputs + row * b.line, cache.rotations + (position + row) * size
            keys, values = queries + d.heads * size, queries + (d.heads + d.key_heads) * size
            for first, heads, which in ((queries, d.heads, layout.QUERY_NORM), (keys, d.key_heads, layout.KEY_NORM)):
                width = d.head_width if d.norms_per_head else heads * d.head_width
                for at in range(first, first + heads * size if norm_weight(layer, which) else first, 4 * width):
                    _normalize(at, norm_weight(layer, which), width, d.epsilon, at)
            for at in range(queries, values + d.key_heads * size if d.clip else queries, v.VECTOR_BYTES):
                v.store(at, v.smaller(v.splat(d.clip), v.larger(v.splat(-d.clip), v.load(at))))
            for head in range(queries, values, size):
                _rotate(head, rotation, size // 2)
            for head in range(d.key_heads):
                remember(d, cache, index, head, position + row, keys + head * size, values + head * size, team[3])


@inline
def _rotate(head: int, rotation: int, half: int) -> None:
    for at in range(0, half, v.VECTOR_BYTES):
        low, high, cos, sin = (
            v.load(head + at),
            v.load(head + half + at),
            v.load(rotation + at),
            v.load(rotation + half + at),
        )
        v.store(head + at, low * cos - high * sin)
        v.store(head + half + at, high * cos + low * sin)


@helper
def _attend(
    team: Team,
    schedule: Schedule,
    d: Decoder,
    cache: Cache,
    b: Buffers,
    index: int,
    queries: int,
    count: int,
    position: int,
) -> Operand:
    few = count <= FEW_ROWS
    each = 1 if few else QUERIES_PER_TASK
    blocks = (count + each - 1) // each
    while True:
        task = claim(schedule, blocks * d.key_heads)
        if task < 0:
            break
        # The last queries see the most keys, so they go first.
        top, head = (blocks - 1 - task // d.key_heads) * each, task % d.key_heads
        source, out = queries + top * b.line, b.inputs + top * b.line
        if few:
            attend_one(d, cache, index, head, position + top, source, out, team[3])
        else:
            attend_block(d, cache, index, head, position + top, min(each, count - top), source, out, b.line, team[3])
    while True:
        rows = _claim_rows(schedule, count)
        if len(rows) == 0:
            return Operand(_rows(b.inputs, b.line), count, few, count, 0, 0)
        for row in rows:
            prepare(b, b.inputs + row * b.line, d.heads * d.head_width, row, count, few, team[3])


@helper
def _run_experts(team: Team, schedule: Schedule, d: Decoder, b: Buffers, layer: int, residual: int, count: int) -> None:
    x = _normalized(team, schedule, d, b, residual, count, norm_weight(layer, layout.EXPERTS_NORM))
    project(team, schedule, b, layer + layout.ROUTER * PROJECTION_BYTES, 1, d.rank, x, _rows(b.outputs, b.line), 0.0)
    total, size = count * d.chosen, 4 * d.expert_width
    spans = min(d.experts, total) + total // TASK_ROWS
    while claim(schedule, 1) >= 0:
        for row in range(count):
            _choose(d, b.outputs + row * b.line, b.choices + 8 * row * d.chosen, b.weights + 4 * row * d.chosen)
        sort_choices(b.choices, total, d.chosen, d.experts, b.offsets, b.slots, b.tokens, b.rows)
        groups = split_groups(b.offsets, d.experts, total, TASK_ROWS)
        v.zero_bytes(b.groups, 24 * spans)
        v.copy_bytes(b.groups, np.int64(groups.ctypes.data), 24 * len(groups))

    x = Operand((b.inputs, b.line, FLOAT32, b.tokens), count, x.few, total, b.groups, spans)
    project(team, schedule, b, layer + layout.GATE_UP * PROJECTION_BYTES, 1, d.rank, x, _rows(b.outputs, 2 * size), 0.0)
    while True:
        rows = _claim_rows(schedule, total)
        if len(rows) == 0:
            break
        for row in rows:
            gates, out = b.outputs + 2 * row * size, b.inputs + row * size
            weight = v.float_at(b.weights + 4 * v.int32_at(b.slots + 4 * row))
            for at in range(0, size, v.VECTOR_BYTES):
                gate = v.load(gates + at)
                v.store(out + at, gate * sigmoid_of(gate) * v.load(gates + size + at) * weight)
            prepare(b, out, d.expert_width, row, total, x.few, team[3])

    x = Operand(_rows(b.inputs, size), total, x.few, total, b.groups, spans)
    project(
        team, schedule, b, layer + layout.DOWN * PROJECTION_BYTES, 1, d.rank, x, _rows(b.outputs, 4 * d.hidden), 0.0
    )
    while True:
        rows = _claim_rows(schedule, count)
        if len(rows) == 0:
            return
        for slot in range(rows.start * d.chosen, rows.stop * d.chosen):
            source = b.outputs + 4 * d.hidden * v.int32_at(b.rows + 4 * slot)
            add_scaled(residual + slot // d.chosen * b.line, source, d.residual_scale, d.hidden)


@helper
def _choose(d: Decoder, logits: int, choices: int, weights: int) -> None:
    """The top experts and their softmax weights. Even NaN logits give distinct experts."""
    kept = 0
    for expert in range(d.experts):
        value, place = v.float_at(logits + 4 * expert), kept
        while place > 0 and value > v.float_at(weights + 4 * (place - 1)):
            if place < d.chosen:
                v.set_float(weights + 4 * place, v.float_at(weights + 4 * (place - 1)))
                v.set_int64(choices + 8 * place, v.int64_at(choices + 8 * (place - 1)))
            place -= 1
        if place < d.chosen:
            v.set_float(weights + 4 * place, value)
            v.set_int64(choices + 8 * place, expert)
            kept = min(kept + 1, d.chosen)
    peak, mass = v.float_at(weights), 0.0
    source, count = (weights, d.chosen) if d.renormalizes else (logits, d.experts)
    for at in range(source, source + 4 * count, 4):
        mass += math.exp(v.float_at(at) - peak)
    for at in range(weights, weights + 4 * d.chosen, 4):
        v.set_float(at, math.exp(v.float_at(at) - peak) / mass)
