"""The CPU kernels on instruction sets other than this machine's best."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_moe_shard.formats import float_weight
from hf_moe_shard.kernels import BACKEND_VARIABLE, backend_for
from hf_moe_shard.kernels.cpu import target

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets")
ROOT = Path(__file__).parents[2]
CONFORMANCE = "-m", "pytest", "-q", "tests/kernels/test_conformance.py", "tests/kernels/test_cpu_attention.py"
CONFORMANCE += ("tests/kernels/test_cpu_accuracy.py",)


def run_with(variables, *arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def run_for(name, features, *arguments):
    return run_with({"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}, *arguments)


@pytest.mark.parametrize(("name", "features"), [("x86-64", ""), ("haswell", "+avx2,+fma,+f16c")])
def test_conformance_on_narrower_vectors(name, features):
    if features and not target.AVX512:
        pytest.skip("the other tests already run on this machine's AVX2")
    assert " passed" in run_for(name, features, *CONFORMANCE, "-k", "numba or runs_of_keys or cpu_accuracy")


@pytest.mark.skipif(target.LANES != 8, reason="emulates AVX-512 on AVX2")
def test_conformance_and_the_compiled_step_on_sixteen_lanes(tmp_path):
    more = "tests/kernels/test_cpu_dropout.py", "tests/decoding/test_session.py", "-p", "tests.kernels.sixteen_lanes"
    chosen = "numba or runs_of_keys or cpu_accuracy or cpu_dropout or the_compiled_step_on"
    assert " passed" in run_with({"NUMBA_CACHE_DIR": str(tmp_path)}, *CONFORMANCE, *more, "-k", chosen)


def test_avx512_compiles_to_its_own_instructions():
    script = """
import numba
from hf_moe_shard.kernels.cpu import tiles, vectors as v
from hf_moe_shard.kernels.cpu.decoders import blocks, nf4
@v.primitive(v.floats, v.address)
def levels(builder, at):
    return nf4._levels(blocks.Memory(builder, at).read(0, 16))[:16].value
@numba.njit("void(int64)")
def sample(at):
    tiles.try_int16_tile(tiles.listed_at(at), at, at, at, at, at)
    v.store_bfloat16(at, v.exp(levels(at)))
    v.transpose_square(at, at, at, at)
print(sample.inspect_asm(sample.signatures[0]))
"""
    assembly = run_for("znver4", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni", "-c", script)
    assert re.search(r"vperm(ps|d)\s.*zmm", assembly)
    assert "vpdpwssd" in assembly or "vpmaddwd" in assembly


@pytest.mark.parametrize("scale", [1e-30, 1, 1e20])
def test_int16_is_finer_than_bf16_even_with_outliers(scale):
    x, matrix = torch.randn(32, 1024) * scale, torch.randn(64, 1024)
    x[:, 5] *= 100
    exact, x = x.bfloat16().double() @ matrix.double().T, x.bfloat16()
    ours = backend_for(x.device).matmul(x, float_weight(matrix))
    rounded_weight = (x.double() @ matrix.bfloat16().double().T).bfloat16()
    assert (ours - exact).norm() < (rounded_weight - exact).norm()


def test_the_largest_possible_sum_does_not_overflow():
    ones = torch.ones(8, 512, dtype=torch.bfloat16)
    assert (backend_for(ones.device).matmul(ones, float_weight(-ones)) == -512).all()


def test_results_do_not_depend_on_threads_and_torchs_setting_stands():
    x, weight, threads = torch.randn(50, 700), float_weight(torch.randn(300, 700)), torch.get_num_threads()
    results = []
    for count in (2, 1, threads):
        torch.set_num_threads(count)
        results.append(backend_for(x.device).matmul(x, weight))
        assert torch.get_num_threads() == count
    assert torch.equal(results[0], results[1])


def test_an_unknown_backend(monkeypatch):
    monkeypatch.setenv(BACKEND_VARIABLE, "cuda")
    with pytest.raises(ValueError, match="not 'cuda'"):
        backend_for(torch.device("cpu"))
