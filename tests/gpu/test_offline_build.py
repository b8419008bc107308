"""The interpreter cannot show that a kernel compiles, fits, or uses the tensor cores."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hf_moe_shard.formats import GGUF
from hf_moe_shard.kernels.gpu.decoders.gguf import BLOCK_TYPES
from hf_moe_shard.kernels.gpu.tiles import TILES

KERNELS = {"_sort", "_matmul", "_decode", "_outer", "_swiglu", "_combine", "_rms_norm", "_rotate", "_cross_entropy"}
# sm_86 and sm_89 run the tiles of sm_80, with less shared memory than it has.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


# A build is slow, and the two 16-bit types take the same tiles, so each card gets one.
@pytest.mark.parametrize(("capability", "dtype"), [(80, "float16"), (90, "bfloat16")])
def test_every_kernel_compiles(capability, dtype):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.offline", str(capability), dtype],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)

    assert {kernel["name"] for kernel in report["kernels"]} == KERNELS
    assert report["recompiled"] == 0
    for kernel in report["kernels"]:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        # On sm_80, the tiles for adapters of rank 64 and for fp32 products do spill.
        cold = capability == 80 and kernel["tile"][0] == 64 and kernel["tile"][1] >= 64
        assert cold or not kernel["spilled"], kernel
        if kernel["name"] in ("_matmul", "_outer") and kernel["sixteen_bit"] and kernel["tile"][0] > 1:
            wanted = "wgmma" if capability == 90 and kernel["tile"][0] >= 64 else "mma"
            assert wanted in kernel["tensor_cores"], kernel
    largest = TILES["hopper" if capability == 90 else "float"]
    assert list(largest[:3]) in [kernel["tile"] for kernel in report["kernels"]]

    # The compiler merges loads where it believes them aligned, and a card faults if they are not.
    for type in BLOCK_TYPES:
        loads = [k["widest_load"] for k in report["kernels"] if k["name"] == "_decode" and k["settings"][0] == type]
        assert 0 < max(loads) <= math.gcd(GGUF(type).block[1], 16), type
