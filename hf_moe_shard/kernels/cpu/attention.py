"""Attention in which each query sees one run of keys. That covers causal, padded, windowed and packed batches.

A task is one key head of one sequence. Queries go in blocks, each of which touches only the keys that it sees, and
backward computes the softmax again, so nothing but the inputs is kept.
"""

from typing import NamedTuple

import numpy as np

from . import vectors as v
from .dropout import drop_run, write_column_keys
from .launch import Team, kernel, tasks
from .rows import Matrix, add_scaled, dot, read_block, read_row, round_up, write_block
from .target import LANES, helper, inline
from .tiles import HEIGHT, PANEL_STEP, WIDTH, add_float_tile, evenly_spaced

QUERY_BLOCK = 8 * HEIGHT
_KEY_RUN = 128


class Heads(NamedTuple):
    """Query, key and value, or their gradients: `[batch · length, heads · width]`."""

    query: Matrix
    key: Matrix
    value: Matrix


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    key_heads: int
    group: int
    """Query heads for each key head."""
    width: int


class Scoring(NamedTuple):
    scale: float
    bias: Matrix
    """`[heads · queries, keys]`, or absent."""
    sinks: int
    """The address of an fp32 logit for each head, which takes a share of the softmax and has no value; or 0."""
    dropout: float
    seed: int


def scratch_floats(sizes: Sizes) -> int:
    keys, width = sizes.keys + 2 * WIDTH, sizes.width + 2 * WIDTH
    return keys + WIDTH + 6 * keys * width + QUERY_BLOCK * (2 * keys + 3 * width)


@kernel
def attention(team: Team, x: Heads, out: Matrix, grads: Heads, visible: int, n: Sizes, s: Scoring) -> None:
    """Write `out` or, given `grads`, read it as the result's gradient. `visible` is int32 `[batch, queries, 2]`."""
    backward = grads.query.address != 0
    stride = 4 * round_up(n.width, WIDTH)
    size = (round_up(n.keys, WIDTH) + WIDTH) * stride
    column_keys, keys = team.scratch, team.scratch + 4 * (round_up(n.keys, WIDTH) + WIDTH)
    values = keys + size
    if s.dropout:
        write_column_keys(column_keys, round_up(n.keys, WIDTH), s.seed)
    key_panels, value_panels, key_grads = keys + 2 * size, keys + 3 * size, keys + 4 * size
    value_grads, queries, block = keys + 5 * size, keys + 6 * size, QUERY_BLOCK * stride
    incoming, sums, weights = queries + block, queries + 2 * block, queries + 3 * block
    for task in tasks(team, n.batch * n.key_heads):
        batch, key_column = task // n.key_heads, task % n.key_heads * n.width
        read_block(x.key, batch * n.keys, n.keys, key_column, n.width, keys, size // stride, stride)
        read_block(x.value, batch * n.keys, n.keys, key_column, n.width, values, size // stride, stride)
        _to_panels(keys, n.keys, stride, key_panels)
        if backward:
            _to_panels(values, n.keys, stride, value_panels)
            v.zero_bytes(key_grads, 2 * size)
        for top in range(0, n.queries, QUERY_BLOCK):
            first, rows = batch * n.queries + top, min(QUERY_BLOCK, n.queries - top)
            start, span = _keys_seen(visible + 8 * first, rows)
            line, skip = 4 * (span + WIDTH), start * stride
            slopes = weights + QUERY_BLOCK * line
            for head in range(n.group):
                column = key_column * n.group + head * n.width
                read_block(x.query, first, rows, column, n.width, queries, QUERY_BLOCK, stride)
                scores(queries, rows, stride, n.width, key_panels + skip, span, weights, line)
                bias_row = column // n.width * n.queries + top
                draws = column_keys + 4 * start, batch * n.key_heads * n.group * n.queries + bias_row
                sink = v.float_at(s.sinks + 4 * (column // n.width)) / s.scale if s.sinks else -np.inf
                for row in range(rows):
                    at = visible + 8 * (first + row)
                    if s.bias.address:
                        read_row(s.bias, bias_row + row, start, min(span, n.keys - start), slopes)
                        add_scaled(weights + row * line, slopes, 1 / s.scale, min(span, n.keys - start))
                    low, high = v.int32_at(at) - start, v.int32_at(at + 4) - start
                    softmax(weights + row * line, low, high, span, s.scale, sink)
                if not backward:
                    _drop(weights, rows, line, span, draws, s)
                    mix(weights, rows, line, span, values + skip, stride, sums)
                    write_block(out, first, rows, column, n.width, sums, stride)
                    continue
                read_block(out, first, rows, column, n.width, incoming, QUERY_BLOCK, stride)
                scores(incoming, rows, stride, n.width, value_panels + skip, span, slopes, line)
                _drop(slopes, rows, line, span, draws, s)
                for row in range(rows):
                    _through_softmax(slopes + row * line, weights + row * line, span, s.scale)
                _drop(weights, rows, line, span, draws, s)
                mix(slopes, rows, line, span, keys + skip, stride, sums)
                write_block(grads.query, first, rows, column, n.width, sums, stride)
                _add_per_key(slopes, rows, line, span, queries, stride, key_grads + skip)
                _add_per_key(weights, rows, line, span, incoming, stride, value_grads + skip)
        if backward:
            write_block(grads.key, batch * n.keys, n.keys, key_column, n.width, key_grads, stride)
            write_block(grads.value, batch * n.keys, n.keys, key_column, n.width, value_grads, stride)


@helper
def _drop(block: int, rows: int, line: int, span: int, draws: tuple[int, int], s: Scoring) -> None:
    column_keys, first_row = draws
    for row in range(rows if s.dropout else 0):
        drop_run(block + row * line, column_keys, span, first_row + row, s.dropout, s.seed)


@helper
def _to_panels(rows: int, count: int, stride: int, panels: int) -> None:
    for first in range(0, round_up(count, WIDTH), LANES):
        target = panels + first // WIDTH * WIDTH * stride + 4 * (first % WIDTH)
        for step in range(0, stride // 4, LANES):
            v.transpose_square(rows + first * stride + 4 * step, stride, target + step * PANEL_STEP, PANEL_STEP)


@inline
def _keys_seen(visible: int, rows: int) -> tuple[int, int]:
    """The start and length of the whole panels that hold every key that these queries see."""
    low, high = 1 << 40, 0
    for at in range(visible, visible + 8 * rows, 8):
        if v.int32_at(at) < v.int32_at(at + 4):
            low, high = min(low, v.int32_at(at)), max(high, v.int32_at(at + 4))
    low = min(low, high) // WIDTH * WIDTH
    return low, round_up(high, WIDTH) - low


@helper
def scores(block: int, rows: int, stride: int, width: int, panels: int, span: int, out: int, line: int) -> None:
    v.zero_bytes(out, round_up(rows, HEIGHT) * line)
    for key in range(0, span, WIDTH):
        for top in range(0, rows, HEIGHT):
            tile = evenly_spaced(block + top * stride, stride)
            add_float_tile(tile, 4, panels + key * stride, PANEL_STEP, width, out + top * line + 4 * key, line)


@helper
def softmax(row: int, low: int, high: int, span: int, scale: float, sink: float) -> None:
    if low >= high:
        v.zero_bytes(row, 4 * span)
        return
    start, end = row + 4 * (low // LANES * LANES), row + 4 * round_up(high, LANES)
    for at in range(start, row + 4 * low, 4):
        v.set_float(at, -np.inf)
    for at in range(row + 4 * high, end, 4):
        v.set_float(at, -np.inf)
    peaks, mass = v.splat(sink), v.splat(0)
    for at in range(start, end, v.VECTOR_BYTES):
        peaks = v.larger(v.load(at), peaks)
    peak = v.largest(peaks)
    for at in range(start, end, v.VECTOR_BYTES):
        # The floor keeps weights from becoming subnormal, which is slow.
        v.store(at, v.exp(v.larger(v.splat(-40), (v.load(at) - peak) * scale)))
        mass = mass + v.load(at)
    inverse = 1 / (v.total(mass) + np.exp((sink - peak) * scale))
    for at in range(start, end, v.VECTOR_BYTES):
        v.store(at, v.load(at) * inverse)
    v.zero_bytes(row, 4 * low)
    v.zero_bytes(row + 4 * high, 4 * (span - high))


@helper
def _through_softmax(slopes: int, weights: int, span: int, scale: float) -> None:
    mean = dot(slopes, weights, span)
    for at in range(0, 4 * span, v.VECTOR_BYTES):
        v.store(slopes + at, (v.load(slopes + at) - mean) * v.load(weights + at) * scale)


@helper
def mix(weights: int, rows: int, line: int, span: int, values: int, stride: int, out: int) -> None:
    v.zero_bytes(out, QUERY_BLOCK * stride)
    for key in range(0, span, _KEY_RUN):
        for top in range(0, rows, HEIGHT):
            tile, depth = evenly_spaced(weights + top * line + 4 * key, line), min(_KEY_RUN, span - key)
            for at in range(0, stride, PANEL_STEP):
                add_float_tile(tile, 4, values + key * stride + at, stride, depth, out + top * stride + at, stride)


@helper
def _add_per_key(weights: int, rows: int, line: int, span: int, block: int, stride: int, out: int) -> None:
    """The last tile reads the zeros that end each line."""
    for key in range(0, span, HEIGHT):
        for at in range(0, stride, PANEL_STEP):
            tile = evenly_spaced(weights + 4 * key, 4)
            add_float_tile(tile, line, block + at, stride, rows, out + key * stride + at, stride)
