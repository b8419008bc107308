"""Running a function on real processes. They fork from a server that has done the imports, which take the time."""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _run(function, arguments, rank, world, port, folder):
    if world > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world)))
    torch.set_num_threads(1)
    try:
        result = function(*arguments)
    except BaseException:
        result = RankError(f"rank {rank}: {traceback.format_exc(limit=-8)}")
    torch.save(result, Path(folder, str(rank)))
    if not isinstance(result, RankError) and torch.distributed.is_initialized():
        torch.distributed.barrier()
    os._exit(0)


class RankError(Exception):
    pass


def on_ranks(world, function, *arguments, may_fail=False, timeout=150):
    """Each rank's result. With `may_fail`, a RankError stands for a rank that raised and None for one that died."""
    # Test modules are imported by path, so the server needs the root to find them by name.
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        ranks = [
            _context.Process(target=_run, args=(function, arguments, r, world, port, folder)) for r in range(world)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process.kill() for process in ranks if process.is_alive()]
        paths = [Path(folder, str(rank)) for rank in range(world)]
        results = [torch.load(path, weights_only=False) if path.exists() else None for path in paths]
    errors = [result for result in results if isinstance(result, RankError)]
    if errors and not may_fail:
        raise min(errors, key=lambda error: "Connection" in str(error))
    assert not hung, f"{len(hung)} ranks hung"
    return results


def peak_growth_of(function):
    """How far this process's resident bytes rise while it runs, and its result. Linux only."""

    def kilobytes(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    Path("/proc/self/clear_refs").write_text("5")
    before, result = kilobytes("VmRSS:"), function()
    return (kilobytes("VmHWM:") - before) * 1024, result
