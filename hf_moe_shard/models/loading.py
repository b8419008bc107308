"""Filling a model from a checkpoint, reading and packing a few experts at a time."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..experts import Experts, Stored
from ..formats import Float, Format, PackedFormat, Weight
from ..kernels import backend_for
from ..parallel import is_first_rank
from ..parallel.resting import Slice
from ..parallel.tensors import expert_parameters
from ..upstream.transformers import IS_INITIALIZED
from .checkpoints import Entry
from .offload_folder import OffloadFolder
from .structure import stored_matrices

PIECE_VALUES = 1 << 22
"""Whole experts are read and packed in pieces of about this many values."""

logger = logging.getLogger(__name__)


def read_matrix(entry: Entry, module: Stored, attribute: str, device: Any, rows: range) -> Tensor:
    """Some rows of a matrix's parameter, in the module's format. For experts they count from the module's first."""
    shape, like = module.layouts[attribute][1], getattr(module, attribute)
    if not isinstance(module, Experts):
        whole = _convert(entry, entry.read(slice(None))[None].to(device), module, attribute)[0]
        return whole[rows.start : rows.stop]
    wanted = module.share.owned[rows.start : rows.stop]
    if wanted and len(wanted) == len(rows) and not entry.format and not module.is_packed(attribute):
        return entry.read(slice(wanted.start, wanted.stop))
    out = like.new_zeros(len(rows), *like.shape[1:], device=device)
    step = max(1, PIECE_VALUES // (shape.outputs * shape.inputs))
    for start in range(0, len(wanted), step):
        part = wanted[start : start + step]
        piece = entry.read(slice(part.start, part.stop)).to(device)
        out[start : start + len(part)] = _convert(entry, piece, module, attribute)
    return out


def _convert(entry: Entry, piece: Tensor, module: Stored, attribute: str) -> Tensor:
    format, shape = module.layouts[attribute]
    stored: Format = entry.format or Float(getattr(module, "is_transposed", False))
    if stored == format:
        return piece.flatten(1) if entry.format else piece
    if not entry.format and piece.shape[1:] != entry.shape[-2:]:
        raise RuntimeError(f"load: {module.path} was described as {entry.shape}, but read as {tuple(piece.shape)}")
    weight = Weight(stored, piece, shape._replace(experts=len(piece)))
    values = backend_for(piece.device).decode(weight, torch.float32 if entry.format else piece.dtype)
    if isinstance(format, PackedFormat):
        return backend_for(piece.device).pack(format, values)
    return values.mT if format == Float(transposed=True) else values


def fill(
    model: Any,
    entries: Mapping[str, Entry],
    placement: Callable[[str, torch.dtype], tuple[Any, torch.dtype]],
    briefly: bool = False,
    folder: OffloadFolder | None = None,
) -> None:
    """`placement(name, dtype)` gives a tensor's device and dtype. A sharded model reads only this rank's share.

    Tensors that are held only `briefly` are copied, since mapped pages would stay resident after them.
    Experts that cannot be mapped from the checkpoint are mapped from `folder`, if there is one.
    """
    groups = model.sharding.groups(model) if model.sharding else {}
    exchanges = expert_parameters(model)
    # Transformers compares tied tensors before it ties them, so they are sliced later.
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    names = [name for name in model.state_dict() if name in entries]
    for name in tqdm(names, desc="Loading weights", disable=briefly or not is_first_rank()):
        prefix, _, attribute = name.rpartition(".")
        module, entry = model.get_submodule(prefix), entries[name]
        empty = getattr(module, attribute)
        device, dtype = placement(name, empty.dtype)
        sliced = name in groups and groups[name].size() > 1 and name not in tied and empty.dim() > 0
        own = Slice(tuple(empty.shape), groups[name]) if sliced else None
        row = math.prod(empty.shape[1:])
        rows = (
            range(own.span.start // row, -(-own.span.stop // row)) if own else range(len(empty) if empty.dim() else 1)
        )
        is_matrix = isinstance(module, Stored) and attribute in module.layouts
        held_as = module.layouts[attribute][0] if is_matrix and module.is_packed(attribute) else None
        unchanged = entry.format == held_as and (held_as or entry.dtype == dtype) and not model.sharding
        if entry.mapped and unchanged and not briefly and torch.device(device).type == "cpu":
            value: Any = entry.mapped()
        elif folder and is_matrix and isinstance(module, Experts):
            read = partial(read_matrix, entry, module, attribute, device, rows)
            value = folder.mapped(name, module.layouts[attribute], empty.to(dtype), read)
        elif is_matrix and (entry.format or module.rank == 3 or held_as):
            value = read_matrix(entry, module, attribute, device, rows)
        elif entry.format or not empty.dim():
            value = entry.whole()[rows.start : rows.stop] if own else entry.whole()
        elif name in exchanges:
            value = exchanges[name].ranks.share(entry.shape[0]).take(entry.whole())[rows.start : rows.stop]
        else:
            value = entry.read(slice(rows.start, rows.stop))
        value = (own.cut(value, rows.start * row) if own else value).to(device, dtype)
        if model.sharding and not value.is_contiguous():
            value = value.flatten(1).view(empty.shape) if entry.format else value.contiguous()
        if isinstance(empty, nn.Parameter):
            value = nn.Parameter(value, requires_grad=empty.requires_grad)
        IS_INITIALIZED.set(value, True)
        if own:
            value.resting_slice = own
        setattr(module, attribute, value)


def pack_in_place(model: Any, formats: Mapping[str, PackedFormat]) -> None:
    """For a model whose float weights came from no checkpoint."""
    for name, module, attribute in stored_matrices(model):
        if name in formats:
            values = Entry.of(getattr(module, attribute).detach())
            device = getattr(module, attribute).device
            module.reserve(attribute, formats[name])
            rows = range(len(getattr(module, attribute)))
            module.store(attribute, formats[name], read_matrix(values, module, attribute, device, rows))


def report_packing(model: Any) -> None:
    if not is_first_rank():
        return
    sizes: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for _, module, attribute in stored_matrices(model):
        format, shape = module.layouts[attribute]
        if isinstance(format, PackedFormat):
            shape = shape._replace(experts=getattr(module, "total_experts", 1))
            part = "expert" if isinstance(module, Experts) else "dense"
            kind = f"{part} weights as {getattr(format, 'type', format.name)}"
            amounts = 1, shape.experts * format.expert_bytes(shape), 2 * shape.experts * shape.outputs * shape.inputs
            sizes[kind] = [old + new for old, new in zip(sizes[kind], amounts, strict=True)]
    parts = [f"{n} {kind}, {size / 1e6:,.1f} MB ({size / bf16:.2f} of bf16)" for kind, (n, size, bf16) in sizes.items()]
    logger.info(f"Holding {'; '.join(parts) or 'all weights as floats'}. Kernels: {backend_for(model.device).name}.")
