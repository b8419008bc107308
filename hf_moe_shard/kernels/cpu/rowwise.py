"""Kernels that work a row at a time: routing, decoding, activation, combine, loss and RMS norm."""

import math
from typing import Any

import numpy as np
from numba import njit

from . import vectors as v
from .decoders import Stored, decode_tile
from .launch import Team, kernel, share
from .rows import Matrix, add_scaled, dot, read_row, round_up, write_row
from .target import LANES, cached, helper, inline, specialized

STEP = v.VECTOR_BYTES


def _route(
    choices: int, count: int, per_token: int, experts: int, offsets: int, slots: int, tokens: int, rows: int
) -> int:
    """A counting sort. Returns how many rows belong to an expert."""
    next_row = np.zeros(experts + 1, np.int64)
    for slot in range(count):
        expert = v.int64_at(choices + 8 * slot)
        if 0 <= expert < experts:
            next_row[expert + 1] += 1
    v.set_int32(offsets, 0)
    for expert in range(1, experts + 1):
        next_row[expert] += next_row[expert - 1]
        v.set_int32(offsets + 4 * expert, next_row[expert])
    for slot in range(count):
        expert = v.int64_at(choices + 8 * slot)
        group = expert if 0 <= expert < experts else experts
        row = next_row[group]
        next_row[group] += 1
        v.set_int32(slots + 4 * row, slot)
        v.set_int32(tokens + 4 * row, slot // per_token)
        v.set_int32(rows + 4 * slot, row)
    return v.int32_at(offsets + 4 * experts)


route = cached(njit, specialized(_route, "alone", {}), nogil=True)
sort_choices = helper(_route)


@kernel
def decode(team: Team, weight: Stored, out: Matrix, experts: int, rows: int, width: int) -> None:
    for row in share(team, experts * rows):
        decode_tile(weight, row // rows, row % rows, 1, 0, width, team.scratch, 0)
        write_row(out, row, 0, width, team.scratch)


@inline
def sigmoid_of(x: Any) -> Any:
    return v.splat(1) / (v.exp(x * -1) + 1)


@kernel
def swiglu(team: Team, gate_up: Matrix, weights: int, out: Matrix, rows: int, width: int) -> None:
    size = 4 * round_up(width, LANES)
    gates = team.scratch
    for row in share(team, rows):
        read_row(gate_up, row, 0, width, gates)
        read_row(gate_up, row, width, width, gates + size)
        weight = v.float_at(weights + 4 * row)
        for at in range(gates, gates + size, STEP):
            v.store(at, v.load(at) * sigmoid_of(v.load(at)) * v.load(at + size) * weight)
        write_row(out, row, 0, width, gates)


@kernel
def swiglu_backward(
    team: Team, grad: Matrix, gate_up: Matrix, weights: int, out: Matrix, grad_weights: int, rows: int, width: int
) -> None:
    size = 4 * round_up(width, LANES)
    gates = team.scratch
    for row in share(team, rows):
        read_row(gate_up, row, 0, width, gates)
        read_row(gate_up, row, width, width, gates + size)
        read_row(grad, row, 0, width, gates + 2 * size)
        weight, grad_weight = v.float_at(weights + 4 * row), v.splat(0)
        for at in range(gates, gates + size, STEP):
            gate, up, incoming = v.load(at), v.load(at + size), v.load(at + 2 * size)
            sigmoid = sigmoid_of(gate)
            silu = gate * sigmoid
            grad_weight = v.fma(incoming * silu, up, grad_weight)
            v.store(at, incoming * weight * up * (sigmoid + silu - silu * sigmoid))
            v.store(at + size, incoming * weight * silu)
        v.set_float(grad_weights + 4 * row, v.total(grad_weight))
        write_row(out, row, 0, width, gates)
        write_row(out, row, width, width, gates + size)


@kernel
def combine(
    team: Team, values: Matrix, count: int, rows: int, out: Matrix, tokens: int, choices: int, width: int
) -> None:
    size = 4 * round_up(width, LANES)
    sums = team.scratch
    for token in share(team, tokens):
        v.zero_bytes(sums, size)
        for choice in range(choices):
            row = v.int32_at(rows + 4 * (token * choices + choice))
            if row < count:
                read_row(values, row, 0, width, sums + size)
                add_scaled(sums, sums + size, 1.0, width)
        write_row(out, token, 0, width, sums)


@kernel
def cross_entropy(
    team: Team,
    logits: Matrix,
    labels: int,
    losses: int,
    rows: int,
    width: int,
    scale: float,
    cap: float,
    smoothing: float,
) -> None:
    size = 4 * round_up(width, LANES)
    values = team.scratch
    for row in share(team, rows):
        loss, label = 0.0, v.int64_at(labels + 8 * row)
        if label < 0:
            v.zero_bytes(values, size)
        else:
            read_row(logits, row, 0, width, values)
            loss = _softmax_loss(values, size, width, label, scale, cap, smoothing)
        v.set_float(losses + 4 * row, loss)
        write_row(logits, row, 0, width, values)


@inline
def _softmax_loss(values: int, size: int, width: int, label: int, scale: float, cap: float, smoothing: float) -> float:
    """Turn a row of logits into its gradient. The `size` bytes after it hold the transform's slope meanwhile."""
    sums = v.splat(0)
    for at in range(values, values + size, STEP):
        value, slope = v.load(at) * scale, v.splat(scale)
        if cap:
            tanh = sigmoid_of(value * (2 / cap)) * 2 - 1
            value, slope = tanh * cap, slope - slope * tanh * tanh
        v.store(at, value)
        v.store(at + size, slope)
        sums = sums + value
    for at in range(values + 4 * width, values + size, 4):
        v.set_float(at, -np.inf)
    peaks = v.splat(-np.inf)
    for at in range(values, values + size, STEP):
        peaks = v.larger(v.load(at), peaks)
    peak, chosen = v.largest(peaks), v.float_at(values + 4 * label)
    mass = 0.0
    # Summing in short runs keeps the error small over a large vocabulary.
    for run in range(values, values + size, 64 * STEP):
        run_mass = v.splat(0)
        for at in range(run, min(run + 64 * STEP, values + size), STEP):
            # The floor keeps probabilities from becoming subnormal, which is slow.
            v.store(at, v.exp(v.larger(v.splat(-60), v.load(at) - peak)))
            run_mass = run_mass + v.load(at)
        mass += v.total(run_mass)
    v.set_float(values + 4 * label, v.float_at(values + 4 * label) - (1 - smoothing) * mass)
    for at in range(values, values + size, STEP):
        v.store(at, (v.load(at) * (1 / mass) - smoothing / width) * v.load(at + size))
    expected = (1 - smoothing) * chosen + (smoothing * v.total(sums) / width if smoothing else 0.0)
    return peak + math.log(mass) - expected


@kernel
def rms_norm(
    team: Team, x: Matrix, weight: Matrix, grad: Matrix, out: Matrix, rows: int, width: int, epsilon: float
) -> None:
    """The norm of x or, given the result's gradient, the gradient of x."""
    size = 4 * round_up(width, LANES)
    values = team.scratch
    read_row(weight, 0, 0, width, values + size)
    for row in share(team, rows):
        read_row(x, row, 0, width, values)
        inverse = 1 / math.sqrt(dot(values, values, width) / width + epsilon)
        if grad.address:
            read_row(grad, row, 0, width, values + 2 * size)
            for at in range(values, values + size, STEP):
                v.store(at + 2 * size, v.load(at + 2 * size) * v.load(at + size))
            along = dot(values, values + 2 * size, width) * inverse * inverse / width
            for at in range(values, values + size, STEP):
                v.store(at, (v.load(at + 2 * size) - v.load(at) * along) * inverse)
        else:
            for at in range(values, values + size, STEP):
                v.store(at, v.load(at) * inverse * v.load(at + size))
        write_row(out, row, 0, width, values)
