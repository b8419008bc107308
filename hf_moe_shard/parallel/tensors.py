"""Reading and writing a parameter as one process would see it, whoever shards it. These calls are collective."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ..experts import Experts
from ..upstream.deepspeed import GROUP, SHAPE, SHARD, after_write, in_zero3
from .exchange import Exchange
from .ranks import stage
from .resting import Slice, assemble, slice_of


def under_adapters(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "lora_A") else module


def flat_slice(parameter: Any) -> Slice | None:
    """Which part of the flattened parameter this rank holds. ZeRO-3 cuts one just as a resting one is cut."""
    return Slice(tuple(SHAPE.of(parameter)), GROUP.of(parameter)) if in_zero3(parameter) else slice_of(parameter)


def local_shape(parameter: Tensor) -> tuple[int, ...]:
    """A parameter's shape while its layer runs on this rank."""
    own = flat_slice(parameter)
    return own.shape if own else tuple(parameter.shape)


def resident(parameter: Any) -> Tensor:
    """What this rank stores of a parameter."""
    if isinstance(parameter, DTensor):
        return parameter.to_local().detach()
    return (SHARD.of(parameter) if in_zero3(parameter) else getattr(parameter, "resting_data", parameter)).detach()


def expert_parameters(model: nn.Module) -> dict[str, Exchange]:
    """The parameters whose first dimension is this rank's run of experts, with their layer's exchange."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        base = under_adapters(module)
        if isinstance(base, Experts) and isinstance(base.exchange, Exchange):
            factors = (n for n, _ in module.named_parameters() if n.startswith("lora_"))
            found |= {f"{name}.{own}": base.exchange for own in (base.per_expert if base is module else factors)}
    return found


class Whole:
    """A model's tensors with every shard and every expert, by name."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors, self.exchanges = model.state_dict(keep_vars=True), expert_parameters(model)
        # FSDP2 and ZeRO-3 may stand between a module and its state dict.
        self.tensors |= dict(model.named_parameters(remove_duplicate=False))

    def read(self, name: str, like: Tensor | None = None) -> Tensor:
        """The tensor, or `like`, which is sharded as it is: its gradient, or an optimizer's state for it."""
        parameter = self.tensors[name]
        if own := flat_slice(parameter):
            value = assemble([(resident(parameter) if like is None else like.to(parameter.device), own)], name)[0]
        else:
            value = (parameter if like is None else like).detach()
            value = value.full_tensor() if isinstance(value, DTensor) else value
        return _all_experts(value, self.exchanges[name], name) if name in self.exchanges else value

    def shard(self, name: str, value: Tensor) -> Tensor:
        """The inverse of `read`: this rank's part of `value`. Needs no other rank."""
        parameter = self.tensors[name]
        if exchange := self.exchanges.get(name):
            value = exchange.ranks.share(exchange.experts).take(value)
        if tuple(value.shape) != local_shape(parameter):
            raise ValueError(f"load: {name} is saved as {tuple(value.shape)}, not {local_shape(parameter)}")
        if isinstance(parameter, DTensor):
            value = value.to(parameter.device).contiguous()
            return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        own = flat_slice(parameter)
        return (own.cut(value) if own else value).to(parameter.device)

    @torch.no_grad()
    def write(self, name: str, value: Tensor) -> None:
        parameter, part = self.tensors[name], self.shard(name, value)
        resident(parameter).copy_(resident(part))
        if in_zero3(parameter):
            after_write(parameter, part)


def _all_experts(value: Tensor, exchange: Exchange, name: str) -> Tensor:
    padded = value.flatten(1).contiguous()
    everyone = padded.new_empty(exchange.ranks.expert_size, *padded.shape)
    with stage(f"gather: {name}"):
        dist.all_gather_into_tensor(everyone.flatten(0, 1), padded, group=exchange.ranks.expert_group)
    owned = [part[: len(run)] for part, run in zip(everyone, exchange.runs, strict=True)]
    return torch.cat(owned).view(-1, *value.shape[1:])
