"""Attention over the fp16 cache."""

from .. import vectors as v
from ..attention import QUERY_BLOCK, mix, scores, softmax
from ..rows import read_run, round_up
from ..target import FLOAT16, FLOAT32, LANES, helper, inline
from ..tiles import WIDTH
from .layout import Cache, Decoder

QUERIES_PER_TASK = 4 * QUERY_BLOCK
_LARGEST = 65504.0


def scratch_floats(positions: int, head_width: int) -> int:
    positions, width = positions + 4 * WIDTH, head_width + WIDTH
    return 2 * positions * width + QUERY_BLOCK * (positions + 2 * width)


@inline
def _keys_and_values(d: Decoder, cache: Cache, layer: int, head: int) -> tuple[int, int]:
    size = 2 * cache.capacity * round_up(d.head_width, WIDTH)
    keys = cache.data + 2 * size * (layer * d.key_heads + head)
    return keys, keys + size


@helper
def remember(
    d: Decoder, cache: Cache, layer: int, head: int, position: int, key: int, value: int, scratch: int
) -> None:
    (keys, values), padded = _keys_and_values(d, cache, layer, head), round_up(d.head_width, WIDTH)
    for at in range(0, d.head_width, LANES):
        # An infinity would poison later sums even where its weight is zero.
        for source, target in ((key, scratch), (value, values + 2 * position * padded)):
            v.store_float16(
                target + 2 * at, v.smaller(v.splat(_LARGEST), v.larger(v.splat(-_LARGEST), v.load(source + 4 * at)))
            )
    column = keys + 2 * (position // WIDTH * WIDTH * padded + position % WIDTH)
    for at in range(d.head_width):
        v.copy_bytes(column + 2 * WIDTH * at, scratch + 2 * at, 2)


@helper
def attend_block(
    d: Decoder,
    cache: Cache,
    layer: int,
    head: int,
    position: int,
    rows: int,
    queries: int,
    out: int,
    line: int,
    scratch: int,
) -> None:
    """Many queries from `position` on: widen this head's cache once, then use the training tiles."""
    (keys, values), padded = _keys_and_values(d, cache, layer, head), round_up(d.head_width, WIDTH)
    seen, stride, group = round_up(position + rows, WIDTH), 4 * padded, d.heads // d.key_heads
    wide_keys, wide_values, block = scratch, scratch + seen * stride, scratch + 2 * seen * stride
    sums, weights = block + QUERY_BLOCK * stride, block + 2 * QUERY_BLOCK * stride
    read_run(keys, FLOAT16, seen * padded, wide_keys)
    read_run(values, FLOAT16, (position + rows) * padded, wide_values)
    v.zero_bytes(wide_values + (position + rows) * stride, (seen - position - rows) * stride)
    v.zero_bytes(block, QUERY_BLOCK * stride)
    for top in range(0, rows, QUERY_BLOCK):
        count = min(QUERY_BLOCK, rows - top)
        span = round_up(position + top + count, WIDTH)
        pitch = 4 * (span + WIDTH)
        for member in range(head * group, (head + 1) * group):
            at = top * line + 4 * member * d.head_width
            for row in range(count):
                read_run(queries + at + row * line, FLOAT32, d.head_width, block + row * stride)
            scores(block, count, stride, d.head_width, wide_keys, span, weights, pitch)
            for row in range(count):
                softmax(weights + row * pitch, 0, position + top + row + 1, span, d.attention_scale)
            mix(weights, count, pitch, span, wide_values, stride, sums)
            for row in range(count):
                v.copy_bytes(out + at + row * line, sums + row * stride, 4 * d.head_width)


@helper
def attend_one(
    d: Decoder, cache: Cache, layer: int, head: int, position: int, query: int, out: int, scratch: int
) -> None:
    """One position. Each piece of the cache is read from memory once, and serves this head's queries two at a time."""
    (keys, values), width, group = _keys_and_values(d, cache, layer, head), d.head_width, d.heads // d.key_heads
    padded, span = round_up(width, WIDTH), round_up(position + 1, 2 * WIDTH)
    pitch, query, pairs = 4 * (span + WIDTH), query + 4 * head * group * width, (group + 1) // 2
    weights, sums = scratch, scratch + 2 * pairs * pitch
    for key in range(0, span, 2 * WIDTH):
        for pair in range(pairs):
            first, second = query + 8 * pair * width, query + 4 * min(2 * pair + 1, group - 1) * width
            _two_panels(
                keys + 2 * key * padded,
                2 * WIDTH * padded,
                width,
                first,
                second,
                weights + 2 * pair * pitch + 4 * key,
                pitch,
            )
    for member in range(2 * pairs):
        softmax(weights + member * pitch, 0, position + 1, span, d.attention_scale)
    v.zero_bytes(sums, 8 * pairs * (padded + WIDTH))
    for key in range(0, position + 1, 32):
        for pair in range(pairs):
            for at in range(0, padded, 2 * WIDTH):
                rows, target = values + 2 * (key * padded + at), sums + 8 * pair * (padded + WIDTH) + 4 * at
                _weigh(rows, padded, min(32, position + 1 - key), weights + 2 * pair * pitch + 4 * key, pitch, target)
    for member in range(group):
        v.copy_bytes(out + 4 * (head * group + member) * width, sums + 4 * member * (padded + WIDTH), 4 * width)


@inline
def _eight_sums(
    at: int, step: int, far: int, ahead: int, count: int, first: int, second: int, out: int, pitch: int
) -> None:
    """Add, to two rows of `out`, `count` steps of two scalars times four fp16 vectors: two at `at`, two `far` on."""
    size, half = v.VECTOR_BYTES, 2 * LANES
    a, b, c, d = v.load(out), v.load(out + size), v.load(out + 2 * size), v.load(out + 3 * size)
    out2 = out + pitch
    e, f, g, h = v.load(out2), v.load(out2 + size), v.load(out2 + 2 * size), v.load(out2 + 3 * size)
    for index in range(count):
        v.prefetch(at + ahead)
        v.prefetch(at + far + ahead)
        x, y = v.splat(v.float_at(first + 4 * index)), v.splat(v.float_at(second + 4 * index))
        p, q = v.load_float16(at), v.load_float16(at + half)
        r, s = v.load_float16(at + far), v.load_float16(at + far + half)
        a, b, c, d = v.fma(p, x, a), v.fma(q, x, b), v.fma(r, x, c), v.fma(s, x, d)
        e, f, g, h = v.fma(p, y, e), v.fma(q, y, f), v.fma(r, y, g), v.fma(s, y, h)
        at += step
    for index, (top, bottom) in enumerate(((a, e), (b, f), (c, g), (d, h))):
        v.store(out + index * size, top)
        v.store(out2 + index * size, bottom)


@inline
def _two_panels(panels: int, panel_bytes: int, width: int, first: int, second: int, out: int, pitch: int) -> None:
    v.zero_bytes(out, 8 * WIDTH)
    v.zero_bytes(out + pitch, 8 * WIDTH)
    _eight_sums(panels, 2 * WIDTH, panel_bytes, 2 * panel_bytes, width, first, second, out, pitch)


@inline
def _weigh(rows: int, padded: int, count: int, weights: int, pitch: int, out: int) -> None:
    _eight_sums(rows, 2 * padded, 2 * WIDTH, 64 * padded, count, weights, weights + pitch, out, 4 * (padded + WIDTH))
