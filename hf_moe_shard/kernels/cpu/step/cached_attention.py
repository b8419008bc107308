"""Attention over the step's cache of keys and values."""

from typing import NamedTuple

import numpy as np

from .. import vectors as v
from ..attention import QUERY_BLOCK, mix, scores, softmax
from ..rows import Matrix, item_bytes, load_as_floats, read_run, round_up, store_floats_as
from ..target import FLOAT32, LANES, helper, inline
from ..tiles import WIDTH
from .layout import Cache, Network

QUERIES_PER_TASK = 4 * QUERY_BLOCK


class CachedHead(NamedTuple):
    keys: int
    values: int
    kind: int
    padded_width: int


class Walk(NamedTuple):
    """A path through the cache that reads two vectors, and two more `far` on, at each step. Distances are in values."""

    start: int
    kind: int
    step: int
    far: int
    ahead: int
    """How far to prefetch."""


def scratch_floats(positions: int, head_width: int) -> int:
    positions, width = positions + 4 * WIDTH, head_width + WIDTH
    return 2 * positions * width + QUERY_BLOCK * (positions + 2 * width)


@inline
def cached_head(d: Network, cache: Cache, layer: int, head: int) -> CachedHead:
    padded = round_up(d.head_width, WIDTH)
    size = item_bytes(cache.kind) * cache.capacity * padded
    keys = cache.data + 2 * size * (layer * d.key_heads + head)
    return CachedHead(keys, keys + size, cache.kind, padded)


@helper
def write_cache(d: Network, head: CachedHead, position: int, key: int, value: int, scratch: int) -> None:
    keys, values, kind, padded = head
    item = item_bytes(kind)
    for at in range(0, d.head_width, LANES):
        store_floats_as(scratch + item * at, kind, v.load(key + 4 * at))
        store_floats_as(values + item * (position * padded + at), kind, v.load(value + 4 * at))
    column = keys + item * (position // WIDTH * WIDTH * padded + position % WIDTH)
    for at in range(d.head_width):
        for half in range(0, item, 2):
            v.copy_bytes(column + item * WIDTH * at + half, scratch + item * at + half, 2)


@helper
def attend_block(
    d: Network, head: CachedHead, position: int, rows: int, queries: Matrix, out: int, scratch: int
) -> None:
    """Many queries from `position` on: widen this head's cache once, then use the training tiles."""
    (keys, values, kind, padded), line = head, queries.stride
    seen, stride, group = round_up(position + rows, WIDTH), 4 * padded, d.heads // d.key_heads
    wide_keys, wide_values, block = scratch, scratch + seen * stride, scratch + 2 * seen * stride
    sums, weights = block + QUERY_BLOCK * stride, block + 2 * QUERY_BLOCK * stride
    read_run(keys, kind, seen * padded, wide_keys)
    read_run(values, kind, (position + rows) * padded, wide_values)
    v.zero_bytes(wide_values + (position + rows) * stride, (seen - position - rows) * stride)
    v.zero_bytes(block, QUERY_BLOCK * stride)
    for top in range(0, rows, QUERY_BLOCK):
        count = min(QUERY_BLOCK, rows - top)
        span = round_up(position + top + count, WIDTH)
        pitch = 4 * (span + WIDTH)
        for member in range(group):
            at = top * line + 4 * member * d.head_width
            for row in range(count):
                read_run(queries.address + at + row * line, FLOAT32, d.head_width, block + row * stride)
            scores(block, count, stride, d.head_width, wide_keys, span, weights, pitch)
            for row in range(count):
                softmax(weights + row * pitch, 0, position + top + row + 1, span, d.attention_scale, -np.inf)
            mix(weights, count, pitch, span, wide_values, stride, sums)
            for row in range(count):
                v.copy_bytes(out + at + row * line, sums + row * stride, 4 * d.head_width)


@helper
def attend_one(d: Network, head: CachedHead, position: int, query: int, out: int, scratch: int) -> None:
    """One position. Each piece of the cache is read from memory once, and serves this head's queries two at a time."""
    (keys, values, kind, padded), width, group = head, d.head_width, d.heads // d.key_heads
    span = round_up(position + 1, 2 * WIDTH)
    pitch, pairs = 4 * (span + WIDTH), (group + 1) // 2
    weights, sums = scratch, scratch + 2 * pairs * pitch
    item = item_bytes(kind)
    v.zero_bytes(weights, 2 * pairs * pitch)
    for key in range(0, span, 2 * WIDTH):
        panels = Walk(keys + item * key * padded, kind, WIDTH, WIDTH * padded, 2 * WIDTH * padded)
        for pair in range(pairs):
            first, second = query + 8 * pair * width, query + 4 * min(2 * pair + 1, group - 1) * width
            _eight_sums(panels, width, first, second, weights + 2 * pair * pitch + 4 * key, pitch)
    for member in range(2 * pairs):
        softmax(weights + member * pitch, 0, position + 1, span, d.attention_scale, -np.inf)
    v.zero_bytes(sums, 8 * pairs * (padded + WIDTH))
    for key in range(0, position + 1, 32):
        for pair in range(pairs):
            for at in range(0, padded, 2 * WIDTH):
                rows = Walk(values + item * (key * padded + at), kind, padded, WIDTH, 32 * padded)
                first, target = weights + 2 * pair * pitch + 4 * key, sums + 8 * pair * (padded + WIDTH) + 4 * at
                _eight_sums(rows, min(32, position + 1 - key), first, first + pitch, target, 4 * (padded + WIDTH))
    for member in range(group):
        v.copy_bytes(out + 4 * member * width, sums + 4 * member * (padded + WIDTH), 4 * width)


@inline
def _eight_sums(walk: Walk, count: int, first: int, second: int, out: int, pitch: int) -> None:
    """Add, to two rows of `out`, `count` steps of a scalar from `first` and one from `second` times four vectors."""
    at, kind, item = walk.start, walk.kind, item_bytes(walk.kind)
    size, half, far, ahead = v.VECTOR_BYTES, item * LANES, item * walk.far, item * walk.ahead
    a, b, c, d = v.load(out), v.load(out + size), v.load(out + 2 * size), v.load(out + 3 * size)
    out2 = out + pitch
    e, f, g, h = v.load(out2), v.load(out2 + size), v.load(out2 + 2 * size), v.load(out2 + 3 * size)
    for index in range(count):
        v.prefetch(at + ahead)
        v.prefetch(at + far + ahead)
        x, y = v.splat(v.float_at(first + 4 * index)), v.splat(v.float_at(second + 4 * index))
        p, q = load_as_floats(at, kind), load_as_floats(at + half, kind)
        r, s = load_as_floats(at + far, kind), load_as_floats(at + far + half, kind)
        a, b, c, d = v.fma(p, x, a), v.fma(q, x, b), v.fma(r, x, c), v.fma(s, x, d)
        e, f, g, h = v.fma(p, y, e), v.fma(q, y, f), v.fma(r, y, g), v.fma(s, y, h)
        at += item * walk.step
    for index, (top, bottom) in enumerate(((a, e), (b, f), (c, g), (d, h))):
        v.store(out + index * size, top)
        v.store(out2 + index * size, bottom)
