"""Matrices of 4-bit or 8-bit integers in int32 words, repacked without changing a value. G is the number of groups.

    AWQ                 qweight [K, N/8], qzeros [G, N/8], scales [G, N]; 4 bits only
    GPTQ                qweight [K·bits/32, N], qzeros [G, N·bits/32], scales [G, N], perhaps g_idx [K]
    compressed-tensors  weight_packed [N, K·bits/32], weight_scale [N, G], weight_shape, and perhaps
                        weight_zero_point [N·bits/32, G] and weight_g_idx [K]; or stacks of those

AutoRound writes AWQ's layout or GPTQ's.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...formats import Int4, Int8
from .entries import CheckpointError, Entry
from .parts import Parts, fields

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight columns."""

_Unpacked = tuple[Tensor, Tensor, Tensor]
"""Codes `[..., N, K]`, and scales and zeros `[..., N, G]`."""


def read_qweight(parts: Parts, codes: Entry) -> Entry:
    scheme = parts.scheme
    scales, zeros = parts.take("{module}.scales"), parts.take("{module}.qzeros", dtype=torch.int32)
    (groups, outputs), (rows, columns) = scales.shape, codes.shape
    fitting = [bits for bits in scheme.bits if zeros.shape == (groups, -(-outputs * bits // 32))]
    if len(fitting) != 1 or columns * (8 if scheme.awq_layout else 1) != outputs:
        raise ValueError(f"qweight {codes.shape} and qzeros {zeros.shape} do not fit its scales {scales.shape}")
    bits = fitting[0]

    def awq_columns(words: Entry) -> Tensor:
        return fields(words.whole(), 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T

    def unpack_awq(_: slice) -> _Unpacked:
        return awq_columns(codes), scales.whole().T, awq_columns(zeros)

    def unpack_gptq(_: slice) -> _Unpacked:
        # The one was subtracted a whole word at a time.
        ones = (0x11111111 if bits == 4 else 0x01010101) * scheme.zeros_minus_one
        return fields(codes.whole().T, bits), scales.whole().T, fields(zeros.whole() + ones, bits).T[:outputs]

    if scheme.awq_layout and bits != 4:
        raise ValueError("AWQ's layout is read with 4 bits only")
    shape = outputs, rows if scheme.awq_layout else rows * 32 // bits
    order = parts.take("{module}.g_idx", shape[1:]) if scheme.ordered or parts.find("{module}.g_idx") else None
    format = _format(bits, parts.group_size(shape[1], groups), scales, outputs if scheme.ordered else 0)
    return _entry(parts.name, shape, format, order, unpack_awq if scheme.awq_layout else unpack_gptq)


def read_compressed(parts: Parts, codes: Entry) -> Entry:
    (*stack, outputs, words), scheme = codes.shape, parts.scheme
    scales, stated = parts.take("{name}_scale"), parts.take("{name}_shape", (len(codes.shape),))
    # Only a checkpoint with both widths needs a read for each matrix.
    bits = min(scheme.bits) if len(scheme.bits) == 1 else 4 if stated.whole()[-1] > 4 * words else 8
    inputs, groups = words * 32 // bits, scales.shape[-1] if scales.shape else 0
    if scales.shape != (*stack, outputs, groups):
        raise ValueError(f"its scales {scales.shape} do not fit its codes {codes.shape}")
    has_zeros, zeros_shape = parts.find("{name}_zero_point"), (*stack, -(-outputs * bits // 32), groups)
    zeros = parts.take("{name}_zero_point", zeros_shape, torch.int32) if has_zeros or scheme.asymmetric else None
    order = parts.take("{name}_g_idx", (inputs,)) if parts.find("{name}_g_idx") and not stack else None

    def unpack(part: slice) -> _Unpacked:
        # Codes and zero points are both stored plus half their range.
        factors = scales.read(part)
        middle = torch.full(factors.shape, 1 << bits - 1, dtype=torch.uint8)
        zero = fields(zeros.read(part).mT, bits).mT[..., :outputs, :] if zeros else middle
        return fields(codes.read(part), bits), factors, zero

    format = _format(bits, parts.group_size(inputs, groups), scales, outputs if order else 0)
    return _entry(parts.name, (*stack, outputs, inputs), format, order, unpack)


def _format(bits: int, group_size: int, scales: Entry, ordered_rows: int) -> Int4:
    return (Int4 if bits == 4 else Int8)(group_size, str(scales.dtype).removeprefix("torch."), ordered_rows)


def _entry(
    name: str, shape: tuple[int, ...], format: Int4, order: Entry | None, unpack: Callable[[slice], _Unpacked]
) -> Entry:
    def read(part: slice) -> Tensor:
        groups = order.whole() if order else None
        in_order = torch.arange(shape[-1]) // format.group_size
        if groups is not None and not format.ordered_rows and not torch.equal(groups.long(), in_order):
            raise CheckpointError(f"load: {name}'s g_idx reorders the columns, but the config says desc_act is off")
        if groups is not None and (groups.min() < 0 or groups.max() > in_order[-1]):
            raise CheckpointError(f"load: the group indices of {name} name groups that it does not have")
        return format.assemble(*unpack(part), groups if format.ordered_rows else None)

    return Entry(shape, read, format)
