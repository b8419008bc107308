"""A GGUF file's header, and its tensors as views of the mapped file.

The gguf package's reader builds an array for every token, which takes seconds, and trusts the sizes that it reads.
"""

import math
import re
import struct
from functools import lru_cache
from typing import Any, NamedTuple

import gguf
import numpy as np

from ..entries import CheckpointError, OpenFile, open_together

MAX_ITEMS = 1 << 22
"""For tensors, keys, the members of an array, and the sides of a matrix."""
MAX_SPLITS = 1000
SPLIT_NAME = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class FileTensor(NamedTuple):
    file: OpenFile
    shape: tuple[int, ...]
    type: str
    start: int
    size: int

    @property
    def data(self) -> np.ndarray:
        """Its bytes, in the mapped file."""
        return self.file.mapping[self.start : self.start + self.size]


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, FileTensor]


def split_names(name: str) -> list[str]:
    """Every part of a split file, given any of them."""
    match = SPLIT_NAME.search(name)
    if match is None:
        return [name]
    if not 0 < int(match[2]) <= MAX_SPLITS:
        raise CheckpointError(f"load: {name} claims {int(match[2])} parts, and the limit is {MAX_SPLITS}")
    return [f"{name[: match.start()]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(int(match[2]))]


def read_header(paths: list[str]) -> Header:
    parts = [(file, *_read_part(file.path, file.identity)) for file in open_together(paths)]
    listed = [(name, FileTensor(file, *place)) for file, _, places in parts for name, *place in places]
    metadata = parts[0][1]
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise CheckpointError(f"load: {paths[0]} is one of {count} parts; keep their names as published")
    if len(tensors := dict(listed)) < len(listed):
        raise CheckpointError(f"load: two tensors in {paths[0]} or its other parts have one name")
    return Header(metadata, tensors)


@lru_cache(maxsize=MAX_SPLITS)
def _read_part(path: str, identity: tuple[int, int, int]) -> tuple[dict[str, Any], list[tuple]]:
    """The metadata, and each tensor's name and place. The cache holds no file, so two models share no mapping."""
    file, size = OpenFile(path), identity[1]
    if file.identity != identity:
        raise CheckpointError(f"load: {path} changed while it was being read")
    try:
        if size < 24:
            raise ValueError("it is too short")
        reader = _Reader(file.mapping.data)
        magic, version = reader.numbers("4sI")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it does not start as a little-endian GGUF file of version 2 or 3 does")
        tensor_count, key_count = reader.count(), reader.count()
        metadata = {reader.string(): reader.value(*reader.numbers("I")) for _ in range(key_count)}
        listed = [reader.descriptor() for _ in range(tensor_count)]
        data = reader.at + -reader.at % metadata.get("general.alignment", 32)
        places = []
        for name, shape, number, offset in listed:
            kind = gguf.GGMLQuantizationType(number)
            values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            length = math.prod(shape) // values * block_bytes
            places.append((name, shape, kind.name, data + offset, length))
            if shape[-1] % values or data + offset + length > size:
                raise ValueError(f"{name}, {kind.name} {shape}, does not fit in the file")
    except (struct.error, ValueError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"load: {path} is truncated or corrupt: {error}") from None
    return metadata, places


class _Reader:
    def __init__(self, data: Any) -> None:
        self.data, self.at = data, 0

    def numbers(self, layout: str) -> tuple:
        values = struct.unpack_from(f"<{layout}", self.data, self.at)
        self.at += struct.calcsize(f"<{layout}")
        return values

    def count(self, limit: int = MAX_ITEMS) -> int:
        (count,) = self.numbers("Q")
        if count > min(limit, len(self.data) - self.at):
            raise ValueError(f"its header claims {count:,} items, more than the file holds or the limit of {limit:,}")
        return count

    def string(self) -> str:
        length = self.count(1 << 26)
        self.at += length
        return str(self.data[self.at - length : self.at], "utf-8", "replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        member = self.numbers("I")[0] if kind == _ARRAY else None
        if member == _STRING:
            return [self.string() for _ in range(self.count())]
        if member not in _NUMBERS:
            raise ValueError("its metadata has a nested array or an unknown type")
        return list(self.numbers(f"{self.count()}{_NUMBERS[member]}"))

    def descriptor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, (rank,) = self.string(), self.numbers("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"{name!r:.80} has {rank} dimensions")
        shape, (kind, offset) = self.numbers(f"{rank}Q")[::-1], self.numbers("IQ")
        return name, shape, kind, offset
