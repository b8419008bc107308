"""Running a compiled function on torch's threads."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.extending import intrinsic

from . import vectors as v
from .target import cached, helper, inline, specialized

Team = tuple[int, int, int, int]
"""This thread's number, the number of threads, the address of a counter that they share, this thread's scratch."""

SCRATCH_BYTES = 2 << 20

_TEAM = types.UniTuple(types.int64, 4)
_ENTRY = ir.FunctionType(ir.VoidType(), [v.I64] * 5)


def kernel(function: Callable) -> Callable[..., None]:
    """Compile `function(team, ...)`. Calling the result, without `team`, runs it once on every thread.

    Each thread's scratch holds SCRATCH_BYTES plus four fp32 rows of `row_width`.
    """
    launcher = specialized(_launch, function.__name__, {"_entry_point": _entry_point_of(helper(function))})
    compiled = numba.njit(cached(launcher), nogil=True, cache=True)

    def run(*arguments: Any, row_width: int = 0) -> None:
        threads, stride = _caller.follow_torch(), SCRATCH_BYTES + 64 * (row_width // 4 + 1)
        with nullcontext() if compiled.overloads else event.install_listener("numba:compile", _notice):
            compiled(threads, _caller.scratch(64 + threads * stride), stride, arguments)

    return run


class _CompileNotice(event.Listener):
    shown = False

    def on_start(self, _: Any) -> None:
        if not self.shown:
            self.shown = True
            logging.getLogger(__name__).info("Compiling CPU kernels. It takes up to a minute, and they are cached.")

    def on_end(self, _: Any) -> None:
        pass


_notice = _CompileNotice()


@inline
def share(team: Team, count: int) -> range:
    """This thread's even part of `range(count)`."""
    return range(count * team[0] // team[1], count * (team[0] + 1) // team[1])


@inline
def next_task(team: Team) -> int:
    return v.take_ticket(team[2])


class _Caller(threading.local):
    threads = size = start = 0

    def follow_torch(self) -> int:
        wanted = torch.get_num_threads()
        threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
        if self.threads != threads:
            numba.set_num_threads(threads)
            # Numba shares torch's OpenMP pool, and resets its size when it starts.
            torch.set_num_threads(wanted)
            self.threads = threads
        return threads

    def scratch(self, size: int) -> int:
        if self.size < size:
            self.memory, self.size = np.zeros(size + 64, np.uint8), size
            self.start = self.memory.ctypes.data + -self.memory.ctypes.data % 64
        return self.start


_caller = _Caller()
_entry_point: Any = None


def _launch(threads: int, memory: int, stride: int, arguments: tuple) -> None:
    function, stored_arguments = _entry_point(arguments)
    _on_threads(threads, memory, stride, function, stored_arguments)


@v.primitive(types.void, *[types.int64] * 6)
def _enter(builder: ir.IRBuilder, function: ir.Value, *values: ir.Value) -> None:
    builder.call(builder.inttoptr(function, _ENTRY.as_pointer()), values)


@numba.njit(parallel=True, cache=True)
@cached
def _on_threads(threads: int, memory: int, stride: int, function: int, arguments: int) -> None:
    v.set_int64(memory, 0)
    for thread in numba.prange(threads):
        _enter(function, thread, threads, memory, memory + 64 + np.int64(thread) * stride, arguments)


def _entry_point_of(worker: Any) -> Any:
    """Numba's parallel loops take no nested tuples, so the arguments cross by address, to a function made for them."""

    @intrinsic
    def entry_point(typing_context: Any, arguments: Any) -> Any:
        worker.compile((_TEAM, *arguments))
        compiled = worker.overloads[(_TEAM, *arguments)]

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            context.add_linking_libs([compiled.library])
            entry = ir.Function(builder.module, _ENTRY, builder.module.get_unique_name("entry"))
            entry.linkage = "internal"
            inner = ir.IRBuilder(entry.append_basic_block())
            unpacked = cgutils.unpack_tuple(inner, v.read(inner, entry.args[4], values[0].type), len(arguments))
            team = cgutils.pack_array(inner, entry.args[:4])
            context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, [team, *unpacked])
            inner.ret_void()
            pointers = entry, cgutils.alloca_once_value(builder, values[0])
            return cgutils.pack_array(builder, [builder.ptrtoint(pointer, v.I64) for pointer in pointers])

        return types.UniTuple(types.int64, 2)(arguments), generate

    return entry_point
