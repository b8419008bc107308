"""Moving rows between tensors of any float type and a thread's fp32 scratch.

Kernels compute on scratch only, where rows are zero-padded to whole vectors, so that none has a tail loop or a
variant per dtype.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import vectors as v
from .target import BFLOAT16, FLOAT32, KINDS, LANES, helper, inline


class Matrix(NamedTuple):
    address: int
    stride: int
    """Bytes per row."""
    kind: int
    gather: int
    """The address of int32 row numbers to go through, or 0."""


ABSENT = Matrix(0, 0, 0, 0)


def matrix(tensor: Tensor, gather: Tensor | None = None) -> Matrix:
    """Describe a tensor whose last dimension is contiguous. The caller keeps both tensors alive."""
    row = tensor.stride(-2) if tensor.dim() > 1 else tensor.shape[0]
    return Matrix(tensor.data_ptr(), row * tensor.element_size(), KINDS[tensor.dtype], pointer(gather))


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def check_indices(name: str, indices: Tensor | None, end: int = 2**31, rising: bool = False) -> None:
    """Refuse indices that would become addresses outside their tensor."""
    if indices is None or not indices.numel():
        return
    if indices.dtype != torch.int32 or not indices.is_contiguous():
        raise TypeError(f"{name} must be contiguous int32, not {indices.dtype} with strides {indices.stride()}")
    # Read as unsigned, a negative index is a huge one.
    if indices.numpy().view("uint32").max() >= end:
        raise IndexError(f"{name} must be between 0 and {end - 1}, not {indices.min()} to {indices.max()}")
    if rising and ((bounds := indices.tolist())[0] or bounds != sorted(bounds)):
        raise IndexError(f"{name} must start at 0 and never fall")


@inline
def float_rows(address: int, stride: int) -> Matrix:
    return Matrix(address, stride, FLOAT32, 0)


@inline
def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


@inline
def item_bytes(kind: int) -> int:
    return 4 if kind == FLOAT32 else 2


@inline
def source_row(source: Matrix, row: int) -> int:
    return v.int32_at(source.gather + 4 * row) if source.gather else row


@inline
def cell(source: Matrix, row: int, column: int) -> int:
    return source.address + source_row(source, row) * source.stride + column * item_bytes(source.kind)


@inline
def load_as_floats(at: int, kind: int) -> Any:
    if kind == FLOAT32:
        return v.load(at)
    return v.load_bfloat16(at) if kind == BFLOAT16 else v.load_float16(at)


@inline
def value_at(at: int, kind: int) -> float:
    """One value, reading nothing beyond it."""
    if kind == FLOAT32:
        return v.float_at(at)
    bits = v.splat_word(v.halfword_at(at))
    if kind == BFLOAT16:
        return v.first_lane(v.as_floats(bits << 16))
    return v.first_lane(v.as_floats((bits & 0x7FFF) << 13 | (bits & 0x8000) << 16) * 2.0**112)


@inline
def store_floats_as(at: int, kind: int, value: Any) -> None:
    if kind == FLOAT32:
        v.store(at, value)
    elif kind == BFLOAT16:
        v.store_bfloat16(at, value)
    else:
        v.store_float16(at, value)


@helper
def read_run(at: int, kind: int, count: int, scratch: int) -> None:
    size, whole = item_bytes(kind), count - count % LANES
    for index in range(0, whole, LANES):
        v.store(scratch + 4 * index, load_as_floats(at + size * index, kind))
    if whole < count:
        tail = scratch + 4 * whole
        v.store(tail, v.splat(0))
        v.copy_bytes(tail, at + size * whole, size * (count - whole))
        v.store(tail, load_as_floats(tail, kind))


@helper
def read_row(source: Matrix, row: int, column: int, count: int, scratch: int) -> None:
    read_run(cell(source, row, column), source.kind, count, scratch)


@helper
def write_row(target: Matrix, row: int, column: int, count: int, scratch: int) -> None:
    """Spoils the scratch's last vector."""
    at, kind = cell(target, row, column), target.kind
    size, whole = item_bytes(kind), count - count % LANES
    for index in range(0, whole, LANES):
        store_floats_as(at + size * index, kind, v.load(scratch + 4 * index))
    if whole < count:
        tail = scratch + 4 * whole
        store_floats_as(tail, kind, v.load(tail))
        v.copy_bytes(at + size * whole, tail, size * (count - whole))


@helper
def read_block(source: Matrix, first: int, rows: int, column: int, width: int, to: int, room: int, stride: int) -> None:
    """Zero `room` rows of scratch, and then read `rows` rows into it."""
    v.zero_bytes(to, room * stride)
    for row in range(rows):
        read_row(source, first + row, column, width, to + row * stride)


@helper
def write_block(target: Matrix, first: int, rows: int, column: int, width: int, block: int, stride: int) -> None:
    for row in range(rows):
        write_row(target, first + row, column, width, block + row * stride)


@helper
def add_scaled(target: int, source: int, factor: float, count: int) -> None:
    for at in range(0, 4 * count, v.VECTOR_BYTES):
        v.store(target + at, v.fma(v.load(source + at), v.splat(factor), v.load(target + at)))


@helper
def dot(first: int, second: int, count: int) -> float:
    step, end = v.VECTOR_BYTES, 4 * count
    whole = end - end % (4 * step)
    a = b = c = d = v.splat(0)
    for at in range(0, whole, 4 * step):
        a = v.fma(v.load(first + at), v.load(second + at), a)
        b = v.fma(v.load(first + at + step), v.load(second + at + step), b)
        c = v.fma(v.load(first + at + 2 * step), v.load(second + at + 2 * step), c)
        d = v.fma(v.load(first + at + 3 * step), v.load(second + at + 3 * step), d)
    for at in range(whole, end, step):
        a = v.fma(v.load(first + at), v.load(second + at), a)
    return v.total(a + b + (c + d))
