"""FP8 and int8 matrices: a byte for each value, and a scale for each tensor, row, group or block."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...formats import FP8, Int8
from .conversions import transposed
from .entries import Entry
from .parts import Parts

SCALES = "{name}_scale {name}_scale_inv {name}_scales {name}_weight_scale {module}.scale {module}.qscale_weight"
"""Each of these multiplies the codes, whatever its name suggests."""


def read(parts: Parts, codes: Entry) -> Entry:
    """Codes are `[N, K]` or a stack of those, in e4m3 or int8. Integers may have a zero point beside each scale."""
    scales = parts.take(SCALES)
    has_zeros = codes.dtype == torch.int8 and (parts.scheme.asymmetric or parts.find("{name}_zero_point"))
    zeros = parts.take("{name}_zero_point", scales.shape, torch.int8) if has_zeros else None
    if not (scales.dtype.is_floating_point or scales.dtype == torch.uint8):
        raise ValueError(f"its scales are {scales.dtype}")

    def build(turn: Callable[[Entry], Entry]) -> Entry:
        values = turn(codes)
        width, read_scales = by_row(parts, turn(scales), values.shape)
        read_zeros = zeros and by_row(parts, turn(zeros), values.shape)[1]
        format = Int8(width, "float32") if codes.dtype == torch.int8 else FP8(width)

        def read(part: slice) -> Tensor:
            data, factors = values.read(part), read_scales(part)
            if isinstance(format, FP8):
                return format.assemble(data, factors)
            zero = read_zeros(part) if read_zeros else torch.zeros_like(factors)
            return format.assemble(data.view(torch.uint8) ^ 128, factors, (zero + 128).byte())

        return Entry(values.shape, read, format)

    def turned(entry: Entry) -> Entry:
        """A list of scales, unlike a grid, is for the outputs whichever way the matrix lies."""
        return transposed(entry) if len(entry.shape) == len(codes.shape) else entry

    return build(lambda entry: entry)._replace(transposed=lambda: build(turned))


def by_row(parts: Parts, scales: Entry, shape: tuple[int, ...]) -> tuple[int, Callable[[slice], Tensor]]:
    """How many columns share a scale, and a reader that gives each row its own scales, as fp32 `[..., N, groups]`."""
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"its shape {shape} is not a matrix's")
    *stack, outputs, inputs = shape
    shared = math.prod(scales.shape) == 1
    grid = scales.shape[len(stack) :]
    if shared or not grid:
        grid = (1, 1)
    elif grid in ((outputs,), (1,), (inputs,)):
        grid = (*grid, 1) if grid == (outputs,) else (1, *grid)
    elif grid[1::2] == (1, 1):  # ModelOpt's blocks.
        grid = grid[::2]
    if len(grid) != 2 or not (shared or scales.shape[: len(stack)] == tuple(stack)):
        raise ValueError(f"its scales have the shape {scales.shape}, which does not fit {shape}")
    height = parts.group_size(outputs, grid[0])
    is_exponent = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    width = 32 if is_exponent and inputs == 32 * grid[1] else parts.group_size(inputs, grid[1])

    def read(part: slice) -> Tensor:
        stored = scales.read(slice(None) if shared else part)
        # Bytes are powers of two, in checkpoints that predate a dtype for those.
        blocks = (stored.view(torch.float8_e8m0fnu) if is_exponent else stored).float().view(*[-1] * len(stack), *grid)
        return blocks[..., torch.arange(outputs) // height, :].expand(*[len(range(n)[part]) for n in stack], -1, -1)

    return width, read
