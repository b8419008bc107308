"""A checkpoint's tensors, described first and read later, a piece at a time."""

import copy
import json
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...formats import PackedFormat, Shape
from ...kernels.memory import empty_on_cpu

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "BOOL": torch.bool,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8,
}  # fmt: skip
# Private pages may be written, as training does, and reserve no swap for a file larger than memory.
_MAPPING: Any = {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}


class CheckpointError(ValueError):
    """The files cannot be read exactly as the model that was asked for."""


class Entry(NamedTuple):
    shape: tuple[int, ...]
    """Of the values, whatever their format."""
    read: Callable[[slice], Tensor]
    """That part of a stack's experts; `slice(None)` for any whole tensor. A packed matrix is a flat run of bytes."""
    format: PackedFormat | None = None
    dtype: torch.dtype = torch.float32
    mapped: Callable[[], Tensor] | None = None
    """Gives the whole tensor as a view of a mapped file, for a model that will keep it just as it is."""
    transposed: Callable[[], "Entry"] | None = None
    """Gives the transpose, for a packed matrix that can stay packed as that."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Entry":
        return cls(tuple(tensor.shape), lambda part: tensor[part] if tensor.dim() else tensor, dtype=tensor.dtype)

    @property
    def matrix_shape(self) -> Shape:
        return Shape(*(1, *self.shape)[-3:])

    def values(self, part: slice) -> Tensor:
        """What `read` gives, decoded if need be."""
        data = self.read(part)
        if self.format is None:
            return data
        shape = (len(data), *self.shape[1:]) if len(self.shape) == 3 else self.shape
        return self.format.decode(data, Shape(*(1, *shape)[-3:])).view(shape)

    def whole(self) -> Tensor:
        return self.values(slice(None))


class OpenFile:
    """A file that is opened once and closed when dropped, so that no read sees another file saved under its name."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.identity = _identity(self.descriptor)

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the path again, and its reads fail if another file is there."""
        return {"path": self.path, "identity": self.identity}

    @cached_property
    def descriptor(self) -> int:
        weakref.finalize(self, os.close, descriptor := os.open(self.path, os.O_RDONLY))
        return descriptor

    @cached_property
    def mapping(self) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self.descriptor, 0, **_MAPPING), np.uint8)

    def read(self, start: int, size: int) -> Tensor:
        if sys.platform == "win32":  # It has no read at an offset. A new mapping has none of a model's writes.
            return torch.from_numpy(copy.copy(self).mapping[start : start + size].copy())
        data, done = empty_on_cpu((size,), torch.uint8), 0
        while done < size and (count := os.preadv(self.descriptor, [data.numpy().data[done:]], start + done)):
            done += count
        if done < size or _identity(self.descriptor) != self.identity:
            raise CheckpointError(f"load: {self.path} changed while it was being read")
        return data


def _identity(file: int | str) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def open_together(paths: Sequence[str]) -> list[OpenFile]:
    """Open files that were all in place at one moment. A folder that is being saved over has no index of shards."""
    files = [OpenFile(path) for path in paths]
    unindexed = any(Path(p).match("*-of-*.safetensors") and not any(Path(p).parent.glob("*.index*json")) for p in paths)
    if unindexed or any(_identity(file.path) != file.identity for file in files):
        raise CheckpointError(f"load: {Path(paths[0]).parent} is being saved over, or a save to it did not finish")
    return files


def read_safetensors(paths: Sequence[str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for file in open_together(paths):
        try:
            with safe_open(file.path, framework="pt", backend="pread"):
                pass
        except SafetensorError as error:
            raise CheckpointError(f"load: {file.path} is truncated or corrupt ({error})") from None
        # The library has checked the header. But it maps a file, whose pages count against the process even once
        # they are packed, or reads a whole tensor for each slice; so read the bytes here.
        length = int(file.read(0, 8).view(torch.int64))
        header = json.loads(file.read(8, length).numpy().tobytes())
        header.pop("__metadata__", None)
        for name, fields in header.items():
            if name in entries:
                raise CheckpointError(f"load: {name} is in {file.path} and in another file too")
            if fields["dtype"] not in _DTYPES:
                raise CheckpointError(f"load: {name} has the unsupported type {fields['dtype']}")
            shape, dtype = tuple(fields["shape"]), _DTYPES[fields["dtype"]]
            entries[name] = plain_entry(file, 8 + length + fields["data_offsets"][0], shape, dtype)
    return entries


def plain_entry(file: OpenFile, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Entry:
    """A tensor that lies in a file as it would in memory."""
    place = file, start, shape, dtype
    mapped = partial(_view, *place) if math.prod(shape) and start % max(4, dtype.itemsize) == 0 else None
    return Entry(shape, partial(_read, *place), None, dtype, mapped)


def _view(file: OpenFile, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(file.mapping[start:][: math.prod(shape) * dtype.itemsize]).view(dtype).view(shape)


def _read(file: OpenFile, start: int, shape: tuple[int, ...], dtype: torch.dtype, part: slice) -> Tensor:
    first, last, _ = part.indices(shape[0] if shape else 1)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    data = file.read(start + first * row_bytes, (last - first) * row_bytes)
    return data.view(dtype).view((last - first, *shape[1:]) if shape else ())
