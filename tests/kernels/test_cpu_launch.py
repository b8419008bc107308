"""Where the CPU kernels can be called from, and what they refuse before it becomes an address."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

from hf_moe_shard.formats import float_weight
from hf_moe_shard.kernels import LogitTransform, LowRank, backend_for
from hf_moe_shard.kernels.cpu import vectors as v
from hf_moe_shard.kernels.cpu.launch import kernel
from hf_moe_shard.kernels.cpu.target import cached

BACKEND = backend_for(torch.device("cpu"))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def multiplies_rightly(_=None):
    x, matrix = torch.randn(50, 700), torch.randn(300, 700)
    return torch.allclose(BACKEND.matmul(x, float_weight(matrix)), x @ matrix.T, atol=1e-3)


def test_from_two_threads_without_numbas_threading_layer(threads):
    threads(2)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(multiplies_rightly, range(20)))
    with pytest.raises(ValueError, match="not initialized"):
        numba.threading_layer()


def test_in_a_worker_forked_after_use(threads):
    threads(2)
    assert multiplies_rightly()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            # As a DataLoader's worker does.
            threads(1)
            os._exit(not multiplies_rightly())
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_team_is_no_larger_than_the_cores(threads):
    @kernel
    def count_in(team, out):
        v.set_int32(out + 4 * team.thread, team.size)

    cores = numba.config.NUMBA_NUM_THREADS
    sizes = torch.zeros(cores + 3, dtype=torch.int32)
    threads(cores + 3)
    count_in(sizes.data_ptr())
    assert sizes.tolist() == [cores] * cores + [0] * 3


def test_with_nowhere_to_cache(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "")
    # Numba finds no folder for a function that has no file, just as for one on a read-only disk.
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(eval("lambda x: x + 1"), cache=True)
    assert cached(numba.njit, eval("lambda x: x + 1"))(1) == 2
    assert cached(numba.cfunc, eval("lambda x: x + 1"), "int64(int64)").ctypes(1) == 2


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


X, WEIGHT, HEADS = torch.ones(4, 8), float_weight(torch.ones(2, 6, 8)), [torch.ones(1, 2, 1, 8)] * 3
MISUSES = {
    "gather must be between 0 and 3": lambda: BACKEND.matmul(X, WEIGHT, ints(0, 1, 2), gather=ints(0, 4)),
    "not -1 to 0": lambda: BACKEND.outer(X, X, gather_left=ints(0, 0, 0, -1)),
    "contiguous int32": lambda: BACKEND.matmul(X, WEIGHT, torch.tensor([0, 1, 4])),
    "never fall": lambda: BACKEND.matmul(X, WEIGHT, ints(0, 3, 2)),
    "start at 0": lambda: BACKEND.outer(X, X, ints(1, 4)),
    "among 1 experts": lambda: BACKEND.matmul(X, WEIGHT, ints(0, 4)),
    "width 7": lambda: BACKEND.matmul(X[:, :7], WEIGHT, ints(0, 1, 4)),
    "A bias": lambda: BACKEND.matmul(X, WEIGHT, ints(0, 1, 4), bias=torch.ones(6)),
    "A LoRA factor": lambda: BACKEND.matmul(X, WEIGHT, ints(0, 1, 4), low_rank=LowRank(X, torch.ones(2, 6, 4))),
    "4 and 3 rows": lambda: BACKEND.outer(X, X[:3]),
    "row_weights": lambda: BACKEND.swiglu(X, torch.ones(3)),
    "gate_up": lambda: BACKEND.swiglu_backward(X, X, torch.ones(4)),
    "rows must be": lambda: BACKEND.combine(X, ints(0, -1)[None]),
    "labels": lambda: BACKEND.cross_entropy_(X.clone(), torch.zeros(3).long(), LogitTransform(), 0),
    "grad": lambda: BACKEND.rms_norm(X, X[0], 1e-5, X[:3]),
    "visible": lambda: BACKEND.attention(HEADS, ints(0, 1, 0, 3).view(1, 2, 2), None, None, 1, 0, 0),
}


@pytest.mark.parametrize("message", MISUSES)
def test_operands_that_do_not_fit(message):
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        MISUSES[message]()
