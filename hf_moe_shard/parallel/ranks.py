"""Which ranks share a model, and which experts each owns."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from ..experts.routed import Share


def launched_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Say where a collective failed. The usual cause is another rank's death, which its own output explains."""
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"{description} failed on rank {dist.get_rank()}: {error}") from error


def owned_experts(experts: int, ranks: int, rank: int) -> range:
    """A contiguous run; the first ranks take one more when the split is uneven."""
    size, spare = divmod(experts, ranks)
    return range(rank * size + min(rank, spare), (rank + 1) * size + min(rank + 1, spare))


@dataclass(eq=False)
class Ranks:
    """The world as a grid. Neighbours split the experts, which keeps the exchange inside a node where it can be."""

    expert_group: Any
    """The ranks that, together, hold each expert once."""
    replica_group: Any
    """The ranks that own the same experts as this one."""
    device: torch.device

    @property
    def expert_size(self) -> int:
        return self.expert_group.size()

    def share(self, experts: int) -> Share:
        owned = owned_experts(experts, self.expert_size, self.expert_group.rank())
        return Share(owned, -(-experts // self.expert_size))

    def __deepcopy__(self, memo: dict) -> "Ranks":
        raise TypeError("A sharded model cannot be copied: load it again")


def join(expert_parallel_size: int) -> Ranks:
    """Arrange the ranks as a grid, starting the process group if nothing has. Collective."""
    if (world := launched_ranks()) % expert_parallel_size:
        raise ValueError(
            f"load: expert_parallel_size={expert_parallel_size} does not divide the world size {world}. Start the "
            f"script with torchrun or accelerate launch, on a multiple of {expert_parallel_size} processes."
        )
    if not dist.is_initialized():
        on_gpu = torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true"
        dist.init_process_group("nccl" if on_gpu else "gloo")
    return _grid(dist.group.WORLD, expert_parallel_size)


@cache
def _grid(world: Any, size: int) -> Ranks:
    device = torch.device("cpu")
    if "nccl" in dist.get_backend_config() and torch.cuda.is_available():
        # A scheduler may show each rank only its own card.
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    grid = torch.arange(world.size(), device="cpu").view(-1, size)
    expert_group, replica_group = (dist.new_subgroups_by_enumeration(rows.tolist())[0] for rows in (grid, grid.T))
    return Ranks(expert_group, replica_group, device)
