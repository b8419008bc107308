"""Running a compiled function on torch's own threads.

Numba's threading layers are never started. So a kernel may be called wherever a torch op may: from several threads at
once, or in a forked worker.
"""

import ctypes
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...upstream.numba import call_compiled, cgutils, event
from . import vectors as v
from .target import cached, helper, inline, specialized

SCRATCH_BYTES = 3 << 20

# Part of torch's stable C interface: torch/csrc/stable/c/shim.h.
_LIBRARY = next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.[sd][oyl]*"))
_PARALLEL_FOR = ctypes.cast(ctypes.CDLL(str(_LIBRARY)).torch_parallel_for, ctypes.c_void_p).value


class Team(NamedTuple):
    """The threads that run a kernel, as one of them sees it."""

    thread: int
    size: int
    counter: int
    """The address of an int64 that they share, which starts at 0."""
    scratch: int
    """The address of this thread's own memory."""


def kernel(function: Callable) -> Callable[..., None]:
    """Compile `function(team, ...)`. Calling the result, without `team`, runs it once for every thread of a team.

    Each thread's scratch holds SCRATCH_BYTES plus four fp32 rows of `row_width`.
    """
    launcher = specialized(_launch, function.__name__, {"_on_threads": _threaded(helper(function))})
    compiled = cached(numba.njit, launcher, nogil=True)

    def run(*arguments: Any, row_width: int = 0) -> None:
        # Numba's default is the number of cores that the process may use. Threads beyond it would only wait.
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        stride = SCRATCH_BYTES + 64 * (row_width // 4 + 1)
        with nullcontext() if compiled.overloads else event.install_listener("numba:compile", _notice):
            compiled(_PARALLEL_FOR, (threads, _memory.reserve(64 + threads * stride), stride, arguments))

    return run


class _CompileNotice(event.Listener):
    shown = False

    def on_start(self, _: Any) -> None:
        if not self.shown:
            self.shown = True
            logging.getLogger(__name__).info("Compiling CPU kernels. It takes up to a minute.")

    def on_end(self, _: Any) -> None:
        pass


class _Memory(threading.local):
    """A team's counter, in a cache line of its own, and then each thread's scratch. Every caller has its own."""

    size = start = 0

    def reserve(self, size: int) -> int:
        if self.size < size:
            self.array, self.size = np.zeros(size + 64, np.uint8), size
            self.start = self.array.ctypes.data + -self.array.ctypes.data % 64
        return self.start


_notice, _memory = _CompileNotice(), _Memory()
_on_threads: Any = None


@inline
def share(team: Team, count: int) -> range:
    """This thread's even part of `range(count)`."""
    return range(count * team.thread // team.size, count * (team.thread + 1) // team.size)


@helper
def tasks(team: Team, count: int) -> Iterator[int]:
    """The tasks of `range(count)` that this thread is the first to ask for."""
    task = v.take_ticket(team.counter)
    while task < count:
        yield task
        task = v.take_ticket(team.counter)


def _launch(parallel_for: int, job: tuple) -> None:
    _on_threads(parallel_for, job)


def _threaded(worker: Any) -> Any:
    """An intrinsic that hands `torch_parallel_for` a C function around `worker`, and the address of the job."""

    @intrinsic
    def on_threads(typing_context: Any, address: Any, job: Any) -> Any:
        kinds = (numba.typeof(Team(0, 0, 0, 0)), *job.types[-1])
        worker.compile(kinds)

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            parallel_for, job = values
            name = builder.module.get_unique_name("callback")
            callback = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [v.I64] * 3), name)
            callback.linkage = "internal"
            inner, (begin, end, stored_job) = ir.IRBuilder(callback.append_basic_block()), callback.args
            size, memory, stride, arguments = cgutils.unpack_tuple(inner, v.read(inner, stored_job, job.type), 4)
            with cgutils.for_range_slice(inner, begin, end, v.I64(1)) as (thread, _):
                scratch = inner.add(inner.add(memory, v.I64(64)), inner.mul(thread, stride))
                team = cgutils.pack_array(inner, [thread, size, memory, scratch])
                call_compiled(context, inner, worker, kinds, [team, *cgutils.unpack_tuple(inner, arguments)])
            inner.ret_void()

            size, memory, *_ = cgutils.unpack_tuple(builder, job)
            v.write(builder, memory, v.I64(0))
            pointers = [builder.ptrtoint(at, v.I64) for at in (callback, cgutils.alloca_once_value(builder, job))]
            function = builder.inttoptr(parallel_for, ir.FunctionType(v.I32, [v.I64] * 5).as_pointer())
            builder.call(function, [v.I64(0), size, v.I64(1), *pointers])

        return types.void(address, job), generate

    return on_threads
