"""From a checkpoint's tensor names to the model's, by Transformers' own conversion rules."""

import copy
import re
from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import Concatenate, MergeModulelist, WeightConverter

from ...upstream import Private
from .entries import CheckpointError, Entry, stack_experts

CONVERSION_RULES = Private("transformers.conversion_mapping", "get_model_conversion_mapping")
NATURAL_ORDER = Private("transformers.core_model_loading", "dot_natural_key")
RENAME_KEY = Private("transformers.core_model_loading", "rename_source_key")

_Sources = dict[str, dict[str, Entry]]
"""By the rule's source pattern, then by the name in the checkpoint."""


def rename(model: Any, entries: dict[str, Entry]) -> tuple[dict[str, Entry], list[Any]]:
    """Also gives the rules that applied."""
    rules = CONVERSION_RULES(model) + model.own_conversions()
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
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
    for target, sources in converted.items():
        rule = by_pattern[next(iter(sources))]
        renamed |= (_stacked if _stacks_experts(rule) else partial(_converted, stock))(target, rule, sources)
    return renamed, [rule for rule in rules if rule.was_used()]


def _stacks_experts(rule: WeightConverter) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def _stacked(target: str, rule: WeightConverter, sources: _Sources) -> dict[str, Entry]:
    """The usual rule, done an expert at a time, so that a rank reads only its own."""
    numbered = {pattern: {_expert_number(key): key for key in sources[pattern]} for pattern in rule.source_patterns}
    count = 1 + max(number for keys in numbered.values() for number in keys)
    for pattern, keys in numbered.items():
        if len(keys) != count:
            absent = next(number for number in range(count) if number not in keys)
            tensor = pattern.replace("\\", "").replace(".*.", ".").rstrip("$").rpartition("experts.")[2]
            raise CheckpointError(f"load: {target} is missing experts.{absent}.{tensor.lstrip('*.')}")
    experts = [[sources[pattern][keys[number]] for pattern, keys in numbered.items()] for number in range(count)]
    return {target: stack_experts(target, experts)}


def _expert_number(key: str) -> int:
    return int(re.findall(r"[._](\d+)\.", key)[-1])


def _converted(model: Any, target: str, rule: WeightConverter, sources: _Sources) -> dict[str, Entry]:
    """Any other rule: run on empty tensors now for the shapes, and on the real ones when read."""

    def run(load: Any) -> dict[str, Tensor]:
        converter = copy.deepcopy(rule)
        for pattern, entries in sources.items():
            for key, entry in entries.items():
                converter.add_tensor(target, key, pattern, partial(load, entry))
        results = converter.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def read(name: str, part: slice) -> Tensor:
        return run(Entry.whole)[name][part].contiguous()

    try:
        shapes = run(lambda entry: torch.empty(entry.shape, device="meta"))
    except (RuntimeError, KeyError, ValueError) as error:
        keys = [key for entries in sources.values() for key in entries]
        raise CheckpointError(f"load: {target} cannot be made from {keys[:4]}: {error}") from None
    return {name: Entry(tuple(value.shape), partial(read, name)) for name, value in shapes.items()}
