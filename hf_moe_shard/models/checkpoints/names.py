"""From a checkpoint's tensor names to the model's, by Transformers' own conversion rules."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import Concatenate, MergeModulelist, WeightConverter

from ...experts import Experts
from ...upstream.transformers import CONVERSION_RULES, NATURAL_ORDER, RENAME_KEY
from .conversions import join_rows, stack_experts, transposed
from .entries import CheckpointError, Entry

_Sources = dict[str, dict[str, Entry]]
"""By the rule's source pattern, then by the name in the checkpoint."""

_MOVES = {"Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope", "ErnieFuseAndSplitTextVisionExperts"}
"""Steps that move slices along their `dim`, or rows if they have none, and change no value."""


def rename(model: Any, entries: dict[str, Entry]) -> tuple[dict[str, Entry], list[Any]]:
    """The entries under the model's names, and the family's rules that applied."""
    rules = CONVERSION_RULES(model) + model.own_conversions()
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)] + _per_expert_rules(model)
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    expected = model.state_dict()

    renamed: dict[str, Entry] = {}
    converted: dict[str, _Sources] = defaultdict(lambda: defaultdict(dict))
    for key in sorted(entries, key=NATURAL_ORDER):
        target, pattern = RENAME_KEY(key, renamings, converters, model.base_model_prefix, expected)
        if target not in expected:
            target, pattern = key, None
        if target in renamed or (pattern is None and target in converted):
            raise CheckpointError(f"load: {key} and another tensor both give {target}")
        if pattern is None:
            renamed[target] = entries[key]
        else:
            converted[target][pattern][key] = entries[key]
    # Rules ask the model for its shapes, which will have changed by the time a packed or sharded one is filled.
    stock = SimpleNamespace(get_parameter=expected.__getitem__, config=model.config)
    # A rule's results wait for their readers until the load reaches another layer.
    results_of: Callable = lru_cache(maxsize=1)(lambda layer: {})
    for target, sources in converted.items():
        rules_used = {by_pattern[pattern] for pattern in sources}
        if len(rules_used) > 1:
            raise CheckpointError(f"load: {target} is stored both whole and in parts")
        rule = rules_used.pop()
        entry = _in_pieces(target, rule, sources, expected[target].shape)
        renamed |= {target: entry} if entry else _by_transformers(stock, results_of, target, rule, sources)
    return renamed, [rule for rule in rules if rule.was_used()]


def _per_expert_rules(model: Any) -> list[WeightConverter]:
    """Quantizers store experts one by one even in families whose float checkpoints stack them, such as Gemma 4."""
    layers = [module for module in model.modules() if isinstance(module, Experts)]
    if not all(experts.is_concatenated and not experts.is_transposed for experts in layers):
        return []
    gate, up, down = (rf"\.experts\.\d+\.{part}_proj\.weight$" for part in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(0), Concatenate(1)]),
        WeightConverter(down, ".experts.down_proj", [MergeModulelist(0)]),
    ]


def _in_pieces(target: str, rule: WeightConverter, sources: _Sources, wanted: tuple[int, ...]) -> Entry | None:
    """The usual rules, done so that a rank reads only its own experts. None for any other."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
    entries = [entry for pattern in rule.source_patterns for entry in sources[pattern].values()]
    rank, step = len(entries[0].shape), rule.operations[0]
    if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        parts = [_numbered(target, sources[pattern], sources) for pattern in rule.source_patterns]
        joined = [join_rows(f"in {target}, expert {n}", p) for n, p in enumerate(zip(*parts, strict=True))]
        return stack_experts(target, joined)
    if steps == [("Concatenate", int(rank == 3))]:
        return join_rows(target, entries)
    if steps == [("Transpose", None)] and rank <= 3 and {step.dim0, step.dim1} == {rank - 2, rank - 1}:
        return entries[0] if step.check_dims and entries[0].shape == wanted else transposed(entries[0])
    return None


def _numbered(target: str, entries: dict[str, Entry], sources: _Sources) -> list[Entry]:
    """One of each expert's tensors, in the experts' order."""
    number = re.compile(r"(?<=[._])\d+(?=\.(?!.*[._]\d+\.))")
    found = {int(number.findall(key)[0]): entry for key, entry in entries.items()}
    count = max(max(found, default=0) + 1, *map(len, sources.values()))
    if len(found) < count:
        absent = next(index for index in range(count) if index not in found)
        name = number.sub(str(absent), min(entries)).rpartition("experts.")[2] if entries else "*"
        raise CheckpointError(f"load: {target} is missing experts.{name}")
    return [found[index] for index in range(count)]


def _by_transformers(model: Any, results_of: Callable, target: str, rule: Any, sources: _Sources) -> dict[str, Entry]:
    """Any other rule: run on empty tensors now for the shapes, and on the real ones when read.

    One that only moves rows is given packed rows, and one that treats a stack's experts alike is given a few at a time.
    """
    entries = [entry for found in sources.values() for entry in found.values()]
    first, rank = entries[0], len(entries[0].shape)
    dims = {getattr(step, "dim", 0) if type(step).__name__ in _MOVES else rank for step in rule.operations}
    alike = len({(entry.format, entry.shape[-1:]) for entry in entries}) == 1
    format = first.format if first.format and first.format.by_rows and alike and dims <= {0, rank - 2} else None
    by_expert = rank == 3 and dims == {1}

    def convert(load: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(rule)
        for pattern, found in sources.items():
            for key, entry in found.items():
                converter.add_tensor(target, key, pattern, partial(load, entry))
        results = converter.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def run(part: slice) -> dict[str, Tensor]:
        return convert(lambda e: e.read(part).unflatten(-1, (e.shape[-2], -1)) if format else e.values(part))

    def read(name: str, part: slice) -> Tensor:
        all_at_once = by_expert or (not part.start and (part.stop is None or part.stop >= len(empty[name])))
        span = part if by_expert else slice(None)
        kept = {} if len(empty) == 1 and all_at_once else results_of(tuple(re.findall(r"\.\d+\.", target)))
        if (key := (target, span.start, span.stop)) not in kept:
            kept[key] = run(span)
        data = kept[key][name] if all_at_once else kept[key][name][part]
        return (data.flatten(-2) if format else data).clone(memory_format=torch.contiguous_format)

    try:
        empty = convert(lambda entry: torch.empty(entry.shape, dtype=entry.dtype, device="meta"))
    except (RuntimeError, KeyError, ValueError) as error:
        keys = [key for found in sources.values() for key in found]
        raise CheckpointError(f"load: {target} cannot be made from {keys[:4]}: {error}") from None
    return {name: Entry(tuple(value.shape), partial(read, name), format, value.dtype) for name, value in empty.items()}
