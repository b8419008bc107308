"""What is decided and checked before any weight is read."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.utils.loading_report import LoadStateDictInfo

from ..experts import Embedding, Experts
from ..formats import NF4, Float, PackedFormat
from ..upstream.transformers import DROP_IGNORED_KEYS
from .checkpoints import CheckpointError, Entry, expected_formats
from .config import Options
from .structure import body_linears, experts_of, experts_per_token, stored_matrices

_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_NEVER_PACKED = (".wo.weight", ".weights_proj.weight")
"""Switch, and the indexers of DeepSeek and GLM, cast these layers' inputs to their weight's dtype."""


def check_config(model: Any, stored: dict[str, Any]) -> None:
    """Refuse what an empty model and its `quantization_config` already show, so that no download is wasted."""
    # bitsandbytes leaves stacked experts as floats, and its config does not say whether it did.
    format = expected_formats(stored).get("experts")
    expected = Entry.of(torch.empty(0))._replace(format=None if isinstance(format, NF4) else format)
    entries = {name: expected for name, module, _ in stored_matrices(model) if isinstance(module, Experts)}
    choose_formats(model, model.config.shard_options, entries)


def choose_formats(model: Any, options: Options, entries: Mapping[str, Entry]) -> dict[str, PackedFormat]:
    """The matrices to hold packed. Raises if one cannot be."""
    if not experts_of(model):
        raise ValueError("load: this config describes a dense model, with no layer of routed experts")
    count, per_token = min(layer.total_experts for layer in experts_of(model).values()), experts_per_token(model.config)
    if not 1 <= per_token <= count:
        raise ValueError(f"load: the config sends each token to {per_token} experts, and a layer has {count}")
    embedding = model.get_input_embeddings()
    name = next(f"{name}.weight" for name, module in model.named_modules() if module is embedding)
    if Embedding.fits(embedding) and name in entries and getattr(entries[name].format, "by_rows", False):
        Embedding.adopt(embedding).path = name.removesuffix(".weight")
    tied = {copy: entries[source] for copy, source in model.all_tied_weights_keys.items() if source in entries}
    entries = tied | dict(entries) if isinstance(embedding, Embedding) else entries
    body, chosen = {f"{name}.weight" for name in body_linears(model)}, {}
    for name, module, attribute in stored_matrices(model):
        choice = options.expert_format if isinstance(module, Experts) else options.dense_format
        if name.endswith(_NEVER_PACKED):
            choice = "float"
        elif choice == "nf4" and not isinstance(module, Experts) and name not in body:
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
    DROP_IGNORED_KEYS.of(model)(report)
    tied = {name for pair in model.all_tied_weights_keys.items() if entries.keys() & set(pair) for name in pair}
    missing, surplus = report.missing_keys - tied, report.unexpected_keys
    if model.config.text_part_only:
        towers = {name.partition(".")[0] for name in expected}
        surplus = {name for name in surplus if name.partition(".")[0] in towers}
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
