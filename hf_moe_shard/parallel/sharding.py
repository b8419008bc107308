"""A model's place among the ranks."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import nn

from ..experts import Experts
from ..upstream.deepspeed import in_zero3
from . import resting
from .exchange import Exchange
from .ranks import Ranks
from .tensors import expert_parameters


@dataclass
class Sharding:
    ranks: Ranks
    units: list[str]
    """The modules that are gathered one at a time: each layer, and each other module that has parameters."""
    engine: str | None = None
    """`zero3` or `fsdp2` once an engine has taken the parameters over; None while they rest."""
    hooks: list[Any] = field(default_factory=list)

    def split_experts(self, layers: dict[str, Experts], whole: Collection[str]) -> None:
        """Cut each layer's still empty parameters down to this rank's experts."""
        size = self.ranks.expert_size
        for name, experts in layers.items():
            if size > 1 and name not in whole:
                if experts.total_experts < size:
                    raise ValueError(f"load: {name} has {experts.total_experts} experts, too few for {size} ranks")
                experts.keep(self.ranks.share(experts.total_experts))
                experts.exchange = Exchange(self.ranks, experts.total_experts, name)

    def groups(self, model: nn.Module) -> dict[str, Any]:
        """For each parameter, the ranks that it is sharded over."""
        owned = expert_parameters(model)
        names = (name for name, _ in model.named_parameters(remove_duplicate=False))
        return {name: self.ranks.replica_group if name in owned else dist.group.WORLD for name in names}

    def rest(self, model: nn.Module) -> None:
        """Slice whatever is still whole, and gather each unit while it runs."""
        for name, group in self.groups(model).items():
            parameter: Any = model.get_parameter(name)
            if resting.slice_of(parameter) is None and group.size() > 1:
                # A head that no checkpoint holds was drawn differently on each rank.
                dist.broadcast(parameter.data, group=group, group_src=0)
                parameter.resting_slice = resting.Slice(tuple(parameter.shape), group)
                parameter.data = parameter.resting_slice.cut(parameter.data)
        for name in self.units:
            unit: Any = model.get_submodule(name)
            self.hooks += [
                unit.register_forward_pre_hook(lambda unit, _, name=name: resting.gather(unit.parameters(), name)),
                unit.register_forward_hook(lambda unit, *_: resting.release(unit.parameters()), always_call=True),
            ]

    def hand_over(self, model: nn.Module, engine: str) -> Iterator[nn.Module]:
        """Yield each unit, gathered for good. The caller shards it before taking the next."""
        while self.hooks:
            self.hooks.pop().remove()
        self.engine = engine
        for name in self.units:
            unit = model.get_submodule(name)
            resting.gather(unit.parameters(), name)
            for parameter in unit.parameters():
                vars(parameter).pop("resting_data", None)
                vars(parameter).pop("resting_slice", None)
                parameter.data = parameter.data.contiguous()
            yield unit.to(self.ranks.device) if not any(map(in_zero3, unit.parameters())) else unit
