"""Bringing a sharded model's tensors to the rank that writes them."""

import atexit
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .ranks import is_first_rank, stage

IN_MEMORY_BYTES = 2 << 30
ARRIVAL_TIMEOUT = timedelta(minutes=5)
_control_groups: dict[Any, Any] = {}


class Collection:
    """Keeps tensors on the first rank only: in memory at first, then in files that are mapped and already unlinked.

    A full disk raises at the end of the `with` block, since until then the other ranks wait in each gather.
    """

    def __init__(self, near: str | os.PathLike | None = None, everywhere: bool = False) -> None:
        self.keeps, self.held, self.folder = everywhere or is_first_rank(), 0, near
        self.failure: OSError | None = None
        while self.folder is not None and not os.path.isdir(self.folder):
            self.folder = os.path.dirname(os.path.abspath(self.folder))

    def __enter__(self) -> "Collection":
        return self

    def __exit__(self, *_: Any) -> None:
        if self.failure:
            raise self.failure

    def keep(self, value: Tensor, copy: bool = True) -> Tensor:
        if self.keeps:
            self.held += value.nbytes
            if self.held <= IN_MEMORY_BYTES or not value.nbytes or not hasattr(os, "posix_fallocate"):
                return value.to("cpu", memory_format=torch.contiguous_format, copy=copy)
            try:
                return self._on_disk(value)
            except OSError as error:
                self.keeps, self.failure = False, error
        return torch.empty_like(value, device="meta")

    def _on_disk(self, value: Tensor) -> Tensor:
        with tempfile.NamedTemporaryFile(dir=str(self.folder), prefix=".partial-") as file:
            # A full disk is then an error here, not a signal later.
            os.posix_fallocate(file.fileno(), 0, value.nbytes)
            mapped = torch.from_file(file.name, shared=True, size=value.numel(), dtype=value.dtype)
        return mapped.view(value.shape).copy_(value)


def control_group(world: Any) -> Any:
    """A gloo group of all ranks. Gloo, unlike NCCL, can say which rank did not come."""
    if world not in _control_groups:
        with stage("load: opening a gloo group, which across nodes may need GLOO_SOCKET_IFNAME set,"):
            _control_groups[world] = dist.new_group(backend="gloo")
    return _control_groups[world]


@atexit.register
def _join_control_threads() -> None:
    """They abort the process if they free a tensor while Python shuts down, and end only when their group is freed."""
    if dist.group.WORLD in _control_groups:
        dist.destroy_process_group(_control_groups[dist.group.WORLD])
    _control_groups.clear()


@contextmanager
def together(what: str) -> Iterator[None]:
    """A block that every rank must enter, and that fails on all of them if it fails on one."""
    if not dist.is_initialized():
        yield
        return
    group = control_group(dist.group.WORLD)
    try:
        dist.monitored_barrier(group, ARRIVAL_TIMEOUT)
    except RuntimeError as error:
        raise RuntimeError(f"gather: {what} must be called on every rank of a sharded model: {error}") from None
    failure: Exception | None = None
    try:
        yield
    except (OSError, ValueError) as error:
        failure = error
    reports: list[Any] = [None] * dist.get_world_size()
    kind = OSError if isinstance(failure, OSError) else ValueError
    dist.all_gather_object(reports, failure and kind(f"{what} failed on rank {dist.get_rank()}: {failure}"), group)
    if error_to_raise := failure or next(filter(None, reports), None):
        raise error_to_raise
