"""NVFP4 and MXFP4 matrices. Both store two E2M1 codes in a byte, the first in its low nibble.

NVFP4   an e4m3 scale for 16 values, and a global scale, which multiplies in ModelOpt's checkpoints and divides in
        those of compressed-tensors
MXFP4   a power of two for 32 values; held as ggml's MXFP4, which has the nibbles in another order
"""

import torch
from torch import Tensor

from ...formats import GGUF, NVFP4
from ...formats.int4 import RUN, pack_runs
from .conversions import transposed
from .entries import CheckpointError, Entry
from .parts import Parts, fields
from .scaled import SCALES, by_row

_GLOBAL_SCALE = "{name}_scale_2 {name}_weight_scale_2 {name}_global_scale"


def read(parts: Parts, codes: Entry) -> Entry:
    """Codes are `[N, K/2]`, a stack of those or of their transposes, or gpt-oss's `[E, N, K/32, 16]`."""
    scales = parts.take(SCALES)
    if scales.dtype not in (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8) or len(scales.shape) not in (2, 3):
        raise ValueError(f"its scales are {scales.dtype} {scales.shape}, which are neither NVFP4's nor MXFP4's")
    if len(codes.shape) == len(scales.shape) == 3 and codes.shape[2] == scales.shape[2]:
        codes, scales = transposed(codes), transposed(scales)
    *rows, groups = scales.shape
    shape = (*rows, groups * (16 if scales.dtype == torch.float8_e4m3fn else RUN))
    if codes.shape not in ((*rows, shape[-1] // 2), (*rows, shape[-1] // RUN, RUN // 2)):
        raise ValueError(f"its codes {codes.shape} do not fit its {scales.dtype} scales {scales.shape}")

    def unpack(part: slice) -> tuple[Tensor, Tensor]:
        scale_bytes = scales.read(part).view(torch.uint8)
        return fields(codes.read(part), 4).view(*scale_bytes.shape[:-1], -1), scale_bytes

    def read_mxfp4(part: slice) -> Tensor:
        values, exponents = unpack(part)
        return torch.cat([exponents[..., None], pack_runs(values)], dim=-1).flatten(-3)

    if scales.dtype != torch.float8_e4m3fn:
        return Entry(shape, read_mxfp4, GGUF("MXFP4"))
    divides = parts.find("{name}_global_scale")
    width, read_global = by_row(parts, parts.take(_GLOBAL_SCALE), shape)
    if width != shape[-1]:
        raise ValueError("its global scale varies along a row")

    def read_nvfp4(part: slice) -> Tensor:
        (values, scale_bytes), overall = unpack(part), read_global(part)
        if scale_bytes.max() > NVFP4.LARGEST_SCALE:
            raise CheckpointError(f"load: {parts.name} has a scale that is negative or not a number")
        return NVFP4().assemble(values, scale_bytes, 1 / overall if divides else overall)

    return Entry(shape, read_nvfp4, NVFP4())
