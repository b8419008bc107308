"""Many dependent phases in one launch.

Tasks are numbered across all phases and taken in turn, and a task starts once every earlier phase's are done. Unlike a
barrier, that needs no particular thread to arrive, so it cannot hang if the pool is smaller than was asked for.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir
from numba import types

from .. import vectors as v
from ..launch import Team
from ..target import AVX2, helper

_SPINS = 4096


class Schedule(NamedTuple):
    """Addresses of int64 values. The threads share the first two."""

    tickets: int
    finished: int
    ticket: int
    """The number of this thread's task."""
    first: int
    """The number of the current phase's first task."""


@v.primitive(types.void, v.address)
def _count_finished(builder: ir.IRBuilder, counter: ir.Value) -> None:
    builder.atomic_rmw("add", builder.inttoptr(counter, v.I64.as_pointer()), v.I64(1), "release")


@v.primitive(types.int64, v.address)
def _finished(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.inttoptr(counter, v.I64.as_pointer()), "acquire", 8)


@v.primitive(types.void, types.boolean)
def _wait(builder: ir.IRBuilder, long: ir.Value) -> None:
    if AVX2:
        v.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    if sys.platform != "win32":
        with builder.if_then(long):
            v.call(builder, "sched_yield", v.I32)


@helper
def begin(team: Team, finished: int) -> tuple[Team, Schedule]:
    """Start a schedule. It takes the first cache line of the thread's scratch."""
    schedule = Schedule(team.counter, finished, team.scratch, team.scratch + 8)
    v.zero_bytes(team.scratch, 64)
    v.set_int64(schedule.ticket, v.take_ticket(schedule.tickets))
    return Team(team.thread, team.size, team.counter, team.scratch + 64), schedule


@helper
def phase(schedule: Schedule, tasks: int) -> Iterator[int]:
    """This thread's part of a phase of `tasks`, which must not depend on data. Asking for a task ends the last."""
    first = v.int64_at(schedule.first)
    while v.int64_at(schedule.ticket) < first + tasks:
        spins = 0
        while _finished(schedule.finished) < first:
            spins += 1
            _wait(spins > _SPINS)
        yield v.int64_at(schedule.ticket) - first
        _count_finished(schedule.finished)
        v.set_int64(schedule.ticket, v.take_ticket(schedule.tickets))
    v.set_int64(schedule.first, first + tasks)
