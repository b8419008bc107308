"""A GGUF file's tensors, under Transformers' names."""

import re
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from ....formats import GGUF, Joined, Shape
from ....formats.gguf import FLOAT_TYPES
from ..entries import CheckpointError, Entry, plain_entry
from .file import FileTensor, Header
from .parts import ALL, Part, placements

_WIDE_IN_ANY_FILE = {
    **dict.fromkeys(("qwen35moe", "qwen3next"), r"ssm_a$|norm"),
    **dict.fromkeys(("glm4moe", "deepseek2"), r"exp_probs_b|ffn_gate_inp"),
    "gemma4": "rope_freqs",
}
"""Tensors that the converter computes, or that a family keeps in fp32 beside bf16 weights."""

_Source = tuple[Part, FileTensor]


def read_entries(header: Header, config: Any) -> dict[str, Entry]:
    """A tensor that the model has no place for keeps the file's name, so that the loader refuses it by that."""
    architecture, left, entries = header.metadata["general.architecture"], dict(header.tensors), {}
    for key, (shape, parts) in placements(architecture, config, header.tensors).items():
        if any(part.name not in left for part in parts):
            continue
        sources = [(part, left.pop(part.name)) for part in parts]
        for part, stored in sources:
            wanted = tuple(part.extract(torch.empty(shape, device="meta")).shape)
            if tuple(size for size in stored.shape if size != 1) != wanted:
                raise CheckpointError(f"load: {part.name} is {stored.shape}, and {key} needs it to be {wanted}")
        # Floats would be taken to be transposed, as gpt-oss's own are.
        entries[key] = _entry(shape, sources, always_packed=architecture == "gpt-oss" and len(shape) == 3)
    # Layers that predict further tokens come last, and Gemma 4's frequencies went into its config.
    blocks = header.metadata[f"{architecture}.block_count"]
    drafts = range(blocks - header.metadata.get(f"{architecture}.nextn_predict_layers", 0), blocks)
    unused = (*(f"blk.{layer}." for layer in drafts), *["rope_freqs."] * (architecture == "gemma4"))
    return entries | {name: Entry.of(torch.empty(0)) for name in left if not name.startswith(unused)}


def exact_in_bfloat16(header: Header) -> bool:
    """Whether the fp32 norms and routers lose nothing in bf16, as in any model that was released in it."""
    skipped = _WIDE_IN_ANY_FILE.get(header.metadata["general.architecture"], "^$")
    wide = [tensor for name, tensor in header.tensors.items() if tensor.type == "F32" and not re.search(skipped, name)]
    return not any(tensor.data.view(np.uint16)[::2].any() for tensor in wide)


def _format(stored: FileTensor) -> GGUF:
    format = GGUF(stored.type)
    try:
        gguf.dequantize(np.zeros((1, format.block[1]), np.uint8), gguf.GGMLQuantizationType[format.type])
    except NotImplementedError:
        raise CheckpointError(f"load: the gguf package cannot decode {format.type}, in {stored.file.path}") from None
    return format


def _entry(shape: tuple[int, ...], sources: list[_Source], always_packed: bool) -> Entry:
    """In the mapped file if it can be; else a copy that is still packed; else decoded."""
    (part, stored), format = sources[0], _format(sources[0][1])
    if len(shape) == 3 and len(sources) == 2:
        return _gate_and_up(shape, *sources)
    packs = always_packed or (len(shape) > 1 and shape[-2] > 1 and format.type != "F32" and "bias" not in part.name)
    as_it_is = not (part.region or part.coding)
    if as_it_is and packs:
        rows = torch.from_numpy(stored.data).view(shape[0], -1)
        return _packed(shape, format, lambda wanted: rows[wanted].flatten(len(shape) - 2))
    if as_it_is and format.type in FLOAT_TYPES:
        return plain_entry(stored.file, stored.start, shape, FLOAT_TYPES[format.type])
    if packs and all(other.type == format.type for _, other in sources):
        moves = [(_in_blocks(each, format.block[0]), tensor) for each, tensor in sources]
        if all(move for move, _ in moves):
            return _packed(shape, format, partial(_rearranged, shape, format, moves))
    return Entry(shape, partial(_decoded, shape, sources))


def _packed(shape: tuple[int, ...], format: GGUF | Joined, read: Any) -> Entry:
    return Entry(shape, read, format, mapped=partial(read, ALL))


def _in_blocks(part: Part, size: int) -> Part | None:
    """The same part, counting blocks of `size` columns. None if it changes values or cuts through a block."""
    if part.coding or len(part.region) == 1:
        return None if part.coding else part
    rows, columns = part.region
    blocks = columns[::size] // size
    whole = torch.equal(columns.view(-1, size), size * blocks[:, None] + torch.arange(size, device="cpu"))
    return part._replace(region=(rows, blocks)) if whole else None


def _rearranged(shape: tuple[int, ...], format: GGUF, moves: list[Any], wanted: slice) -> Tensor:
    values, size = format.block
    blocks = torch.empty(shape[0], shape[1] // values, size, dtype=torch.uint8, device="cpu")
    for move, stored in moves:
        move.insert(torch.from_numpy(stored.data), blocks)
    return blocks[wanted].flatten()


def _decoded(shape: tuple[int, ...], sources: list[_Source], wanted: slice) -> Tensor:
    tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
    for part, stored in sources:
        values = _format(stored).decode(torch.from_numpy(stored.data), Shape(*(1, 1, *stored.shape)[-3:]))
        part.insert(values, tensor)
    return tensor[wanted]


def _gate_and_up(shape: tuple[int, ...], gate: _Source, up: _Source) -> Entry:
    """Both stay where they are in the file: as `[E, 2, bytes]`, or `[E, N / 2, 2, bytes]` if their rows alternate."""
    (gate_part, first), (up_part, second) = gate, up
    same, alternate, distance = first.type == second.type, gate_part.region[1].step == 2, second.start - first.start
    if alternate and not same:
        raise CheckpointError(f"load: {gate_part.name} is {first.type}, so {up_part.name} cannot be {second.type}")
    tops, bottoms = (source.data.reshape(*first.shape[: 1 + alternate], -1) for source in (first, second))
    in_place = same and first.file is second.file and distance > 0

    def read(wanted: slice) -> Tensor:
        top = tops[wanted]
        if in_place:
            sizes, strides = (*top.shape[:-1], 2, top.shape[-1]), (*top.strides[:-1], distance, 1)
            return torch.from_numpy(np.lib.stride_tricks.as_strided(top, sizes, strides))
        return torch.from_numpy(np.concatenate([top, bottoms[wanted]], axis=-1)).flatten(1)

    format = _format(first) if same else Joined(_format(first), _format(second))
    return _packed(shape, format, read) if in_place else Entry(shape, read, format)
