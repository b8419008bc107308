"""PyTorch's FSDP2, on the same experts and exchange."""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from .sharding import Sharding
from .tensors import expert_parameters, resident, under_adapters


def shard(base: Any, sharding: Sharding) -> None:
    ranks = sharding.ranks
    groups: list[Any] = [dist.group.WORLD, ranks.replica_group]
    world, replicas = (DeviceMesh.from_group(group, ranks.device.type) for group in groups)
    owned = {id(base.get_parameter(name)) for name in expert_parameters(base)}
    uses = Counter(id(parameter) for _, parameter in base.named_parameters(remove_duplicate=False))

    def wrap(module: nn.Module, mesh: DeviceMesh, **options: Any) -> Any:
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=True, **options)
        # Gloo has no averaging reduction.
        sharded.set_force_sum_reduction_for_comms(True)
        return sharded

    for unit in sharding.hand_over(base, "fsdp2"):
        for parameter in unit.parameters():
            if parameter.requires_grad:
                # FSDP2 takes each rank's own copy, and an adapter was drawn differently on each.
                group = ranks.replica_group if id(parameter) in owned else dist.group.WORLD
                dist.broadcast(parameter.data, group=group, group_src=0)
        for experts in _outermost_holders(unit, owned):
            wrapped = wrap(experts, replicas, ignored_params={p for p in experts.parameters() if id(p) not in owned})
            # An expert's gradient sums the tokens of its whole group, and FSDP2 averages over its replicas only.
            # (FSDP2's own divide factor is applied twice on a mesh of one rank.)
            wrapped.set_all_reduce_hook(lambda gradients: gradients.div_(ranks.expert_size))
        # A tied embedding and head must share a wrapper, which is the whole model's.
        if not any(uses[id(parameter)] > 1 for parameter in unit.parameters()):
            wrap(unit, world)
    wrap(base, world)


def _outermost_holders(module: nn.Module, owned: set[int]) -> list[nn.Module]:
    """Each experts module, with the adapter layers around it."""
    if any(id(parameter) in owned for parameter in under_adapters(module).parameters(recurse=False)):
        return [module]
    return [found for child in module.children() for found in _outermost_holders(child, owned)]


def clip_gradients(model: nn.Module, limit: float, device: torch.device) -> Tensor:
    """Clip by the norm over all ranks' experts, which the ranks of one mesh do not see, and return that norm."""
    shards = [resident(parameter.grad) for parameter in model.parameters() if parameter.grad is not None]
    norms = [torch.linalg.vector_norm(shard, dtype=torch.float32) for shard in shards]
    total = torch.stack([*norms, torch.zeros((), device=device)]).square().sum()
    dist.all_reduce(total)
    norm = total.sqrt()
    if limit != float("inf") and shards:
        torch._foreach_mul_(shards, (limit / (norm + 1e-6)).clamp(max=1))
    return norm
