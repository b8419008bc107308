"""The gated delta rule (https://arxiv.org/abs/2412.06464), a token at a time, in fp32.

With unit queries and keys, a head's state S, its decay a and its write strength b:

    delta = b (v - a Sᵀ k),    S = a S + k deltaᵀ,    out = Sᵀ q

On a CPU this takes no more arithmetic than the chunked form. Every gradient is a read of S, of its gradient or of
their transposes, and each of those follows such a recurrence. So backward is more sweeps, and no state is ever kept.
"""

import math
from typing import NamedTuple

from . import vectors as v
from .launch import Team, kernel, tasks
from .rows import Matrix, add_scaled, dot, read_block, round_up, write_block
from .target import helper, inline
from .tiles import PANEL_STEP, WIDTH

_HALF = v.VECTOR_BYTES


class Tokens(NamedTuple):
    """The rule's inputs or their gradients, with a row for each token. The gates are fp32 `[tokens, value heads]`."""

    query: Matrix
    key: Matrix
    value: Matrix
    log_decay: int
    beta: int


class Sizes(NamedTuple):
    documents: int
    longest: int
    key_heads: int
    group: int
    """Value heads for each key head."""
    key_width: int
    value_width: int


class _Document(NamedTuple):
    """A document in scratch. Its buffers and gates have a blank token before the first and after the last."""

    length: int
    stride: int
    gates: int
    """For each token, a and -a b."""
    state: int


def scratch_floats(n: Sizes) -> int:
    width = round_up.py_func(max(n.key_width, n.value_width), WIDTH)
    return (11 * (n.longest + 2) + width) * (width + WIDTH)


@kernel
def delta_rule(team: Team, x: Tokens, out: Matrix, grads: Tokens, states: tuple, bounds: int, n: Sizes) -> None:
    """Write `out` or, given `grads`, read it as the result's gradient. `bounds` is int32 `[documents + 1]`.

    `states` are matrices with a row for each document, value head and key column. In forward: the initial state, or
    absent, and the final one, to be written if present. In backward: the final state's gradient and its transpose.
    """
    backward, heads, keys, values = grads.beta != 0, n.key_heads * n.group, n.key_width, n.value_width
    stride = 4 * round_up(max(keys, values), WIDTH)
    for task in tasks(team, n.documents * n.key_heads):
        document, key_head = divmod(task, n.key_heads)
        first = v.int32_at(bounds + 4 * document)
        length = v.int32_at(bounds + 4 * document + 4) - first
        size, q = (length + 2) * stride, team.scratch + stride
        k, dq, dk, delta, o, do = q + size, q + 2 * size, q + 3 * size, q + 4 * size, q + 5 * size, q + 6 * size
        ddelta, dk_read, dk_written = q + 7 * size, q + 8 * size, q + 9 * size
        d = _Document(length, stride, q + 10 * size, team.scratch + 11 * size)
        v.zero_bytes(team.scratch, (4 if backward else 2) * size)
        _normalize(x.query, first, key_head * keys, keys, keys**-0.5, d, q, 0)
        _normalize(x.key, first, key_head * keys, keys, 1.0, d, k, 0)
        for head in range(key_head * n.group, (key_head + 1) * n.group):
            gate, index = 4 * (first * heads + head), document * heads + head
            v.zero_bytes(delta - stride, (6 if backward else 2) * size)
            read_block(x.value, first, length, head * values, values, delta, 0, stride)
            for t in range(-1, length + 1):
                inside = 0 <= t < length
                decay = math.exp(v.float_at(x.log_decay + gate + 4 * t * heads)) if inside else 1.0
                beta = v.float_at(x.beta + gate + 4 * t * heads) if inside else 0.0
                v.set_float(d.gates + 8 * t, decay)
                v.set_float(d.gates + 8 * t + 4, -decay * beta)
                _scale(delta + t * stride, beta, values)
            _sweep(d, states[0], -1 if backward else index, keys, values, (k, delta), (q, o), (k, delta), False)
            if not backward:
                _add_own_reads(d, (k, delta), (q, o))
                write_block(out, first, length, head * values, values, o, stride)
                write_block(states[1], index * keys, keys if states[1].address else 0, 0, values, d.state, stride + 64)
                continue
            read_block(out, first, length, head * values, values, do, 0, stride)
            _add_own_reads(d, (q, do), (k, ddelta))
            _sweep(d, states[0], index, keys, values, (q, do), (k, ddelta), (k, ddelta), True)
            _sweep(d, states[1], index, values, keys, (do, q), (delta, dk_written), (ddelta, k), True)
            v.zero_bytes(dq_read := o, length * stride)
            _sweep(d, states[1], -1, values, keys, (delta, k), (do, dq_read), (ddelta, dk_read), False)
            _add_own_reads(d, (do, q), (delta, dk))
            _add_own_reads(d, (delta, k), (do, dq))
            # A decay scales all that is written before its token and read from there on: a running sum.
            running = 0.0
            for t in range(length):
                row, at = t * stride, gate + 4 * t * heads
                # Where nothing survives the decay, the sum holds only the rounding errors so far.
                running = running if v.float_at(d.gates + 8 * t) > 1e-9 else 0.0
                v.set_float(grads.log_decay + at, running)
                running -= dot(q + row, dq_read + row, keys) + dot(k + row, dk_read + row, keys)
                running += dot(k + row, dk_written + row, keys)
                v.set_float(grads.beta + at, dot(ddelta + row, delta + row, values) / v.float_at(x.beta + at))
                _scale(ddelta + row, v.float_at(x.beta + at), values)
            for total, part in ((dq, dq_read), (dk, dk_read), (dk, dk_written)):
                add_scaled(total, part, 1.0, length * stride // 4)
            write_block(grads.value, first, length, head * values, values, ddelta, stride)
        if backward:
            _normalize(x.query, first, key_head * keys, keys, keys**-0.5, d, q, dq)
            _normalize(x.key, first, key_head * keys, keys, 1.0, d, k, dk)
            write_block(grads.query, first, length, key_head * keys, keys, q, stride)
            write_block(grads.key, first, length, key_head * keys, keys, k, stride)


@helper
def _normalize(x: Matrix, first: int, column: int, width: int, norm: float, d: _Document, out: int, grad: int) -> None:
    """A head's rows of x scaled to `norm` or, given that result's gradient, the gradient of those rows."""
    read_block(x, first, d.length, column, width, out, 0, d.stride)
    for row in range(out, out + d.length * d.stride, d.stride):
        inverse = 1 / math.sqrt(dot(row, row, width) + 1e-6)
        along = dot(row, grad + row - out, width) * inverse * inverse if grad else 0.0
        for at in range(row, row + 4 * width, _HALF):
            v.store(at, (v.load(grad + at - out) - v.load(at) * along if grad else v.load(at)) * (inverse * norm))


@inline
def _scale(row: int, factor: float, width: int) -> None:
    for at in range(row, row + 4 * width, _HALF):
        v.store(at, v.load(at) * factor)


@helper
def _add_own_reads(d: _Document, write: tuple, read: tuple) -> None:
    """What each token reads of its own write. A sweep leaves that out, or it would swamp the decay's gradient."""
    for row in range(0, d.length * d.stride, d.stride):
        add_scaled(read[1] + row, write[1] + row, dot(write[0] + row, read[0] + row, d.stride // 4), d.stride // 4)


@helper
def _sweep(
    d: _Document,
    start: Matrix,
    index: int,
    rows: int,
    columns: int,
    write: tuple,
    read: tuple,
    ahead: tuple,
    back: bool,
) -> None:
    """Carry a `[rows, columns]` state over the tokens, from the one at `index` in `start`, or else from zero.

    The three pairs are buffers (x, y). At each token the state S decays, Sᵀ x is added to `read`'s y, and S gains
    `write`'s x yᵀ. `ahead` is the next token's, times -a b: a read that comes last or, going back, a first write.
    """
    given = start.address != 0 and index >= 0
    read_block(start, index * rows, rows if given else 0, 0, columns, d.state, rows, d.stride + 64)
    # Columns are independent, and a panel of them stays in the first-level cache.
    for panel in range(0, 4 * columns, PANEL_STEP):
        if back:
            for t in range(d.length - 1, -1, -1):
                _step(d, t, rows, panel, write, read, ahead, True)
        else:
            for t in range(-1, d.length):
                _step(d, t, rows, panel, write, read, ahead, False)


@inline
def _step(d: _Document, t: int, rows: int, panel: int, write: tuple, read: tuple, ahead: tuple, back: bool) -> None:
    now, later = t * d.stride, (t + 1) * d.stride
    decay, erase = v.splat(v.float_at(d.gates + 8 * (t + back))), v.float_at(d.gates + 8 * t + 12)
    written, out, other = write[1] + now + panel, read[1] + now + panel, ahead[1] + later + panel
    left_in, right_in = v.load(written), v.load(written + _HALF)
    left_out = right_out = left_ahead = right_ahead = v.splat(0)
    if back:
        left_ahead, right_ahead = v.load(other) * erase, v.load(other + _HALF) * erase
    for row in range(rows):
        at, next_x = d.state + row * (d.stride + 64) + panel, v.splat(v.float_at(ahead[0] + later + 4 * row))
        left, right = v.load(at) * decay, v.load(at + _HALF) * decay
        if back:
            left, right = v.fma(next_x, left_ahead, left), v.fma(next_x, right_ahead, right)
        x = v.splat(v.float_at(read[0] + now + 4 * row))
        left_out, right_out = v.fma(x, left, left_out), v.fma(x, right, right_out)
        x = v.splat(v.float_at(write[0] + now + 4 * row))
        left, right = v.fma(x, left_in, left), v.fma(x, right_in, right)
        if not back:
            left_ahead, right_ahead = v.fma(next_x, left, left_ahead), v.fma(next_x, right, right_ahead)
        v.store(at, left)
        v.store(at + _HALF, right)
    v.store(out, v.load(out) + left_out)
    v.store(out + _HALF, v.load(out + _HALF) + right_out)
    if not back:
        v.store(other, v.load(other) + left_ahead * erase)
        v.store(other + _HALF, v.load(other + _HALF) + right_ahead * erase)
