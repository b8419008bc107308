"""Compile, with no GPU, every kernel that the backend launches for an adapted model. Prints what was built, as JSON.

    python -m tests.gpu.offline 90 bfloat16
    python -m tests.gpu.offline 90 bfloat16 Q4_K fp8    # instead, each matmul of these kinds of weight, or of `all`

It needs a process of its own, since Triton chooses between compiling and interpreting when it is imported.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_moe_shard.formats import GGUF, NF4, Int4, Shape, Weight, float_weight
from hf_moe_shard.kernels import LogitTransform, LowRank
from hf_moe_shard.kernels.gpu import TritonBackend, tiles
from hf_moe_shard.kernels.gpu.routes import ONLY
from tests.weights import WEIGHT_KINDS

EXPERTS, CHOICES, WIDE, NARROW, RANK, VOCABULARY = 8, 4, 512, 256, 16, 8208


def compile_only(capability):
    """Make each launch compile for that card, with the specialisation that its real arguments get, and not run."""
    target, built = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    tiles.is_hopper = lambda device: capability == 90
    run = triton.JITFunction.run

    def build(self, *args, **options):
        kernel = run(self, *args, **options | {"warmup": True})
        built[kernel.hash] = kernel, dict(zip(self.arg_names, args, strict=True))

        def launch_again(x, y, z, stream, function, packed, metadata, enter, leave, *again):
            """A launcher skips Triton's dispatch, which must have chosen the same kernel."""
            assert run(self, *again, **options | {"warmup": True}) is kernel, kernel.name

        return SimpleNamespace(run=launch_again, function=None, packed_metadata=None)

    triton.JITFunction.run = build
    return built


def launch_everything(dtype, tokens):
    backend, shape = TritonBackend(), Shape(EXPERTS, NARROW, WIDE)
    routing = backend.route(torch.zeros(tokens, CHOICES, dtype=torch.int64), EXPERTS)
    offsets, gather, rows = routing.offsets, routing.tokens, tokens * CHOICES
    x, hidden, reduced = (
        torch.empty(tokens, WIDE, dtype=dtype),
        torch.empty(rows, NARROW, dtype=dtype),
        torch.empty(rows, RANK),
    )
    a, b = torch.empty(EXPERTS, RANK, WIDE), torch.empty(EXPERTS, NARROW, RANK)
    nf4 = Weight(NF4(), torch.empty(EXPERTS, NF4().expert_bytes(shape), dtype=torch.uint8), shape)

    for backend.thresholds in ONLY.values():
        backend.matmul(x, nf4, offsets, gather=gather, low_rank=LowRank(reduced, b))
        backend.matmul(hidden, nf4, offsets, transpose=True, low_rank=LowRank(reduced, a))
        backend.matmul(x, float_weight(a), offsets, gather=gather, out_dtype=torch.float32)
    backend.matmul(hidden, float_weight(b), offsets, transpose=True, out_dtype=torch.float32)
    backend.outer(reduced, x, offsets, gather_right=gather)
    backend.outer(hidden, reduced)
    # The largest tiles that other ranks, dropout and full fine-tuning reach.
    high_rank = torch.empty(EXPERTS, 64, WIDE)
    backend.outer(backend.matmul(x, float_weight(high_rank), offsets, gather=gather, out_dtype=torch.float32), hidden)
    backend.matmul(reduced, float_weight(a), offsets, transpose=True)
    backend.outer(hidden, x, offsets, gather_right=gather)
    backend.swiglu_backward(backend.swiglu(hidden, reduced[:, 0]), hidden, reduced[:, 0])
    backend.combine(hidden, routing.rows)
    angles = x[:, :128].contiguous()
    for gains, grads in product(((None, None), (x[0, :128], x[0, :128])), ((None, None), (x, x))):
        backend.rotate(x, x, angles, angles, gains, 1e-6, grads)
    for grad in (None, x):
        backend.rms_norm(x, x[0], 1e-6, grad)
    labels = torch.zeros(tokens + 1, dtype=torch.int64)[tokens % 2 :][:tokens]
    backend.cross_entropy_(torch.empty(tokens, VOCABULARY, dtype=dtype), labels, LogitTransform(2, 30), 0.1)


def decode_every_kind(dtype):
    """The decode kernel is the cheapest that holds a decoder."""
    for make in WEIGHT_KINDS.values():
        TritonBackend().decode(make(2), dtype)


def embed(dtype, tokens):
    for format, width in ((GGUF("Q6_K"), 768), (GGUF("F16"), 544), (Int4(128), 576)):
        shape = Shape(1, tokens, width)
        TritonBackend().decode(Weight(format, torch.empty(format.expert_bytes(shape), dtype=torch.uint8), shape), dtype)


def multiply_every_way(kind, dtype):
    backend, weight = TritonBackend(), WEIGHT_KINDS[kind](EXPERTS)
    for backend.thresholds, transpose in product((ONLY["few"], ONLY["fused"]), (False, True)):
        x = torch.empty(48, weight.shape[1 if transpose else 2], dtype=dtype)
        bias = torch.empty(EXPERTS, weight.shape[2 if transpose else 1], dtype=dtype)
        backend.matmul(x, weight, torch.zeros(EXPERTS + 1, dtype=torch.int32), transpose=transpose, bias=bias)


def widest_load(ptx):
    """In bytes, leaving out the tables' loads."""
    loads = re.findall(r"ld\.global(?!\.nc\.f32)\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
    return max((int(count or 1) * int(bits) // 8 for count, bits in loads), default=0)


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def describe(kernel, arguments):
    return {
        "name": kernel.name,
        "tile": [arguments.get(name) for name in ("ROWS", "COLUMNS", "DEPTH")],
        "sixteen_bit": any(
            getattr(value, "dtype", None) in (torch.float16, torch.bfloat16)
            for group in arguments.values()
            for value in (group if isinstance(group, tuple) else [group])
        ),
        "settings": arguments.get("SETTINGS"),
        "widest_load": widest_load(kernel.asm["ptx"]),
        "spilled": 0 if kernel.name == "_decode" else spilled_bytes(kernel),
        "shared": kernel.metadata.shared,
        "tensor_cores": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", kernel.asm["ptx"]))),
    }


if __name__ == "__main__":
    built, dtype = compile_only(int(sys.argv[1])), getattr(torch, sys.argv[2])
    if kinds := sys.argv[3:]:
        for kind in WEIGHT_KINDS if kinds == ["all"] else kinds:
            multiply_every_way(kind, dtype)
        first = len(built)
    else:
        decode_every_kind(dtype)
        for tokens in (48, 1, 7, 4096):
            launch_everything(dtype, tokens)
            embed(dtype, tokens)
            if tokens == 48:
                first = len(built)
    report = {"kernels": [describe(*entry) for entry in built.values()], "recompiled": len(built) - first}
    print(json.dumps(report, default=lambda constant: str(getattr(constant, "value", constant))))
