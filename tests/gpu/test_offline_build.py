"""The interpreter cannot show that a kernel compiles, fits, or uses the tensor cores."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hf_moe_shard.kernels.gpu.tiles import TILES

KERNELS = {"_sort", "_matmul", "_decode", "_outer", "_swiglu", "_combine", "_rms_norm", "_cross_entropy"}
# sm_86 and sm_89 run the tiles of sm_80, with less shared memory than it has.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles(capability, dtype):
    # A decoder does not depend on the card or on the result's dtype, so one build of them all is enough.
    formats = ["--every-format"] if (capability, dtype) == (80, "bfloat16") else []
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.offline", str(capability), dtype, *formats],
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
        if kernel["name"] in ("_matmul", "_outer") and kernel["sixteen_bit"] and kernel["tile"][0] > 1:
            wanted = "wgmma" if capability == 90 and kernel["tile"][0] >= 64 else "mma"
            assert wanted in kernel["tensor_cores"], kernel
    largest = TILES["hopper" if capability == 90 else "float"]
    assert list(largest[:3]) in [kernel["tile"] for kernel in report["kernels"]]
