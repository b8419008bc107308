"""Filling a model from a checkpoint: check everything first, then read and pack a few experts at a time."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.loading_report import LoadStateDictInfo
from transformers.utils.logging import tqdm

from ..experts import Embedding, Experts, Stored
from ..formats import Float, Format, PackedFormat, Weight
from ..kernels import backend_for
from ..parallel import is_first_rank
from ..parallel.resting import Slice
from ..parallel.tensors import expert_parameters
from .checkpoints import CheckpointError, Entry
from .config import Options
from .structure import body_linears, experts_of

PIECE_VALUES = 1 << 22
"""Whole experts are read and packed in pieces of about this many values."""

_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

logger = logging.getLogger(__name__)


def stored_matrices(model: nn.Module) -> Iterator[tuple[str, Stored, str]]:
    for prefix, module in model.named_modules():
        for attribute in module.layouts if isinstance(module, Stored) else ():
            yield f"{prefix}.{attribute}", module, attribute


def choose_formats(model: Any, options: Options, entries: Mapping[str, Entry]) -> dict[str, PackedFormat]:
    """The matrices to hold packed. Raises if one cannot be."""
    if not experts_of(model):
        raise ValueError("load: this config describes a dense model, with no layer of routed experts")
    embedding = model.get_input_embeddings()
    name = next(f"{name}.weight" for name, module in model.named_modules() if module is embedding)
    if type(embedding) is nn.Embedding and name in entries and getattr(entries[name].format, "by_rows", False):
        Embedding.adopt(embedding)
    tied = {copy: entries[source] for copy, source in model.all_tied_weights_keys.items() if source in entries}
    entries = tied | dict(entries) if isinstance(embedding, Embedding) else entries
    body, chosen = {f"{name}.weight" for name in body_linears(model)}, {}
    for name, module, attribute in stored_matrices(model):
        choice = options.expert_format if isinstance(module, Experts) else options.dense_format
        # Switch casts a dense layer's input to the dtype of its `wo`, which would be uint8.
        if choice == "nf4" and not isinstance(module, Experts) and (name not in body or name.endswith(".wo.weight")):
            choice = "auto"
        try:
            format = options.format_for(choice, (name in entries and entries[name].format) or Float())
            if isinstance(format, PackedFormat):
                format.expert_bytes(module.layouts[attribute][1])
                chosen[name] = format
        except ValueError as error:
            raise ValueError(f"load: {name} cannot be held as {choice}: {error}") from None
    return chosen


def check_entries(model: Any, entries: Mapping[str, Entry], new_head: bool) -> LoadStateDictInfo:
    """Refuse a checkpoint that does not fit. With `new_head`, tensors outside the backbone may differ."""
    expected = model.state_dict()
    report = LoadStateDictInfo(
        missing_keys=expected.keys() - entries.keys(),
        unexpected_keys=entries.keys() - expected.keys(),
        mismatched_keys=set(),
        conversion_errors={},
        error_msgs=[],
        skipped_pp_keys=set(),
    )
    left_out = set(report.missing_keys)
    model._adjust_missing_and_unexpected_keys(report)
    tied = {name for pair in model.all_tied_weights_keys.items() if entries.keys() & set(pair) for name in pair}
    missing, surplus = report.missing_keys - tied, report.unexpected_keys
    if new_head:
        missing = {name for name in missing if model.base_model is model or name.startswith(model.base_model_prefix)}
        surplus = {name for name in surplus if not name.startswith(("lm_head.", "score."))}
    misshapen = []
    for name in entries.keys() & expected.keys():
        entry, wanted = entries[name], expected[name]
        shape = tuple(wanted.shape)
        if entry.format is not None and getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False):
            shape = (shape[0], shape[2], shape[1])
        if entry.shape != shape:
            misshapen.append(f"{name} is {entry.shape}, not {shape}")
        elif entry.format is None and wanted.is_floating_point() and entry.dtype not in _FLOAT_TYPES:
            misshapen.append(f"{name} is {entry.dtype}, and the config does not say how to decode that")
    problems = {"missing": missing, "surplus": surplus, "misshapen": misshapen}
    listed = [f"{len(names)} {kind}: {'; '.join(sorted(names)[:6])}" for kind, names in problems.items() if names]
    if listed:
        raise CheckpointError("load: the checkpoint's tensors do not match the model.\n" + "\n".join(listed))
    report.missing_keys, report.unexpected_keys = left_out, set()
    return report


def read_matrix(entry: Entry, module: Stored, attribute: str, device: Any, rows: range) -> Tensor:
    """Some rows of a matrix's parameter, in the module's format. For experts they count from the module's first."""
    shape, like = module.layouts[attribute][1], getattr(module, attribute)
    if not isinstance(module, Experts):
        whole = _convert(entry, entry.read(slice(None))[None].to(device), module, attribute)[0]
        return whole[rows.start : rows.stop]
    wanted = module.share.owned[rows.start : rows.stop]
    if entry.mapped and entry.format == module.layouts[attribute][0] and len(wanted) == module.total_experts:
        return entry.read(slice(None)).to(device)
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
    weight = Weight(stored, piece, shape._replace(experts=len(piece)))
    values = backend_for(piece.device).decode(weight, torch.float32 if entry.format else piece.dtype)
    if isinstance(format, PackedFormat):
        return backend_for(piece.device).pack(format, values)
    return values.mT if format == Float(transposed=True) else values


def fill(
    model: Any,
    entries: Mapping[str, Entry],
    placement: Callable[[str, torch.dtype], tuple[Any, torch.dtype]],
    quiet: bool = False,
) -> None:
    """`placement(name, dtype)` gives a tensor's device and dtype. A sharded model reads only this rank's share."""
    groups = model.sharding.groups(model) if model.sharding else {}
    exchanges = expert_parameters(model)
    # Transformers compares tied tensors before it ties them, so they are sliced later.
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    names = [name for name in model.state_dict() if name in entries]
    for name in tqdm(names, desc="Loading weights", disable=quiet or not is_first_rank()):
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
        if (
            isinstance(module, Stored)
            and attribute in module.layouts
            and (entry.format or module.rank == 3 or module.is_packed(attribute))
        ):
            value: Any = read_matrix(entry, module, attribute, device, rows)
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
        vars(value).update({"_is_hf_initialized": True} | ({"resting_slice": own} if own else {}))
        setattr(module, attribute, value)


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
