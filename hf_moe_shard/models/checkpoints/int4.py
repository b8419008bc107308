"""AWQ, GPTQ and compressed-tensors checkpoints, repacked without changing a value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...formats import FP8, Int4
from . import fp8
from .entries import CheckpointError, Entry
from .quantized import Parts, each_matrix, nibbles, require

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight columns."""

_Unpacked = tuple[Tensor, Tensor, Tensor]
"""Codes `[N, K]`, and scales and zeros `[N, groups]`."""


def check_awq(settings: dict[str, Any]) -> Int4:
    four, gemm = (4, None), ("gemm", None)
    require(settings, "AWQ", bits=four, w_bit=four, version=gemm, format=gemm, zero_point=(True, None))
    return Int4(128)


def read_awq(entries: dict[str, Entry], settings: dict[str, Any]) -> dict[str, Entry]:
    def columns(words: Entry) -> Tensor:
        return nibbles(words.whole()).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T

    def build(parts: Parts) -> Entry:
        codes = parts.take(".qweight", (None, None), torch.int32)
        inputs, outputs = codes.shape[0], 8 * codes.shape[1]
        size, groups = _groups(settings.get("group_size", settings.get("q_group_size", 128)), inputs)
        zeros, scales = (
            parts.take(".qzeros", (groups, outputs // 8), torch.int32),
            parts.take(".scales", (groups, outputs)),
        )
        return _entry(
            outputs, inputs, size, scales, None, False, lambda: (columns(codes), scales.whole().T, columns(zeros))
        )

    return each_matrix(entries, ".qweight", build, ".weight")


def check_gptq(settings: dict[str, Any]) -> Int4:
    layouts = ("gptq", "gptq_v2", None)
    require(settings, "GPTQ", bits=(4,), checkpoint_format=layouts, format=layouts, pack_dtype=("int32", None))
    require(settings, "GPTQ", adapter=(None,), rotation=(None,))
    return Int4(128)


def read_gptq(entries: dict[str, Entry], settings: dict[str, Any]) -> dict[str, Entry]:
    # Version 1 subtracts one from each zero point, a whole word at a time.
    correction = 0 if "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format")) else 0x11111111

    def build(parts: Parts) -> Entry:
        codes = parts.take(".qweight", (None, None), torch.int32)
        inputs, outputs = 8 * codes.shape[0], codes.shape[1]
        size, groups = _groups(settings.get("group_size", 128), inputs)
        zeros, scales = (
            parts.take(".qzeros", (groups, -(-outputs // 8)), torch.int32),
            parts.take(".scales", (groups, outputs)),
        )
        ordered = bool(settings.get("desc_act"))
        order = parts.take(".g_idx", (inputs,)) if ordered or ".g_idx" in parts else None

        def unpack() -> _Unpacked:
            return nibbles(codes.whole().T), scales.whole().T, nibbles(zeros.whole() + correction).T[:outputs]

        return _entry(outputs, inputs, size, scales, order, ordered, unpack, parts.prefix)

    return each_matrix(entries, ".qweight", build, ".weight")


def check_compressed(settings: dict[str, Any]) -> Int4 | FP8:
    method = "compressed-tensors"
    require(settings, method, format=("pack-quantized", "float-quantized"))
    require(settings, method, transform_config=(None, {}), kv_cache_scheme=(None,))
    require(settings.get("sparsity_config") or {}, method, format=("dense", None))
    bits, kind = (4, "int") if settings["format"] == "pack-quantized" else (8, "float")
    for group in settings.get("config_groups", {}).values():
        require(group.get("weights") or {}, method, num_bits=(bits,), type=(kind,))
    if len({str(_scheme(group["weights"])) for group in settings.get("config_groups", {}).values()}) != 1:
        raise CheckpointError("load: compressed-tensors checkpoints must have one scheme for all their weights")
    return Int4(128) if bits == 4 else FP8()


def _scheme(weights: dict[str, Any]) -> tuple[Any, ...]:
    return weights.get("group_size") or -1, weights.get("symmetric", True), weights.get("block_structure")


def read_compressed(entries: dict[str, Entry], settings: dict[str, Any]) -> dict[str, Entry]:
    group_size, symmetric, block = _scheme(next(iter(settings["config_groups"].values()))["weights"])
    if settings["format"] == "float-quantized":
        return fp8.read_blocks(entries, "_scale", block)

    def build(parts: Parts) -> Entry:
        codes = parts.take(".weight_packed", (None, None), torch.int32)
        outputs, inputs = codes.shape[0], 8 * codes.shape[1]
        size, groups = _groups(group_size, inputs)
        scales = parts.take(".weight_scale", (outputs, groups))
        zeros = None if symmetric else parts.take(".weight_zero_point", (-(-outputs // 8), groups), torch.int32)
        order = parts.take(".weight_g_idx", (inputs,)) if ".weight_g_idx" in parts else None
        parts.take(".weight_shape", (2,))

        def unpack() -> _Unpacked:
            # Codes and zero points are both stored plus eight.
            zero = nibbles(zeros.whole().T).T[:outputs] if zeros else torch.full(scales.shape, 8, dtype=torch.uint8)
            return nibbles(codes.whole()), scales.whole(), zero

        return _entry(outputs, inputs, size, scales, order, order is not None, unpack, parts.prefix)

    return each_matrix(entries, ".weight_packed", build, ".weight")


def _groups(size: int, inputs: int) -> tuple[int, int]:
    return (inputs, 1) if size <= 0 else (size, -(-inputs // size))


def _entry(
    outputs: int,
    inputs: int,
    size: int,
    scales: Entry,
    order: Entry | None,
    ordered: bool,
    unpack: Callable[[], _Unpacked],
    name: str = "",
) -> Entry:
    format = Int4(size, str(scales.dtype).removeprefix("torch."), outputs if ordered else 0)

    def read(_: slice) -> Tensor:
        groups = order.whole() if order else None
        if groups is not None and not ordered and not torch.equal(groups.long(), torch.arange(inputs) // size):
            raise CheckpointError(f"load: {name}.g_idx reorders the columns, but the config says desc_act is off")
        if groups is not None and (groups.min() < 0 or groups.max() >= format.groups(inputs)):
            raise CheckpointError(f"load: the group indices of {name} name groups that it does not have")
        return format.assemble(*unpack(), groups if ordered else None)

    return Entry((outputs, inputs), read, format)
