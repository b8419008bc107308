"""The host's time for a training step of 48 layers, with no GPU.

    python -m benchmarks.gpu.host

The kernels are compiled for an H100 and go through Triton's dispatch, but the driver's launch does nothing. Torch's own
operators run on the CPU, on tensors so small that they cost about what a launch does.
"""

import time
from types import SimpleNamespace

import torch
import triton
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig, kernels
from hf_moe_shard.kernels import Backend
from hf_moe_shard.kernels.gpu import TritonBackend

SIZES = {"hidden_size": 64, "moe_intermediate_size": 64, "head_dim": 16, "vocab_size": 64, "num_hidden_layers": 48}
COUNTS = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2}


def stub_the_driver() -> None:
    utilities = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": 227 << 10},
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        launcher_cls=lambda *_: lambda *_: None,
        utils=utilities,
    )
    triton.runtime.driver.set_active(driver)


def checked_backend():
    """As on a card where every kernel has passed its first use."""
    from hf_moe_shard.kernels.gpu.checked import TIMED_ROWS, CheckedBackend

    backend, verdict = CheckedBackend(torch.device("cpu")), {"wrong": [], "fastest": ["fused"] * len(TIMED_ROWS)}
    backend._judge = lambda key, examine: backend.verdicts.setdefault(key, verdict)
    return backend


def training_step(backend=checked_backend):
    config = AutoConfig.for_model("qwen3_moe", norm_topk_prob=True, **SIZES, **COUNTS)
    model = AutoModelForCausalLM.from_config(MoeShardConfig.from_config(config, expert_format="nf4"), dtype="bfloat16")
    model, ids = get_peft_model(model, ExpertLoraConfig(r=16, lora_alpha=32)).train(), torch.randint(64, (1, 4))
    model.gradient_checkpointing_enable({"use_reentrant": False})

    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad])

    def step() -> None:
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    # From here on the package takes its GPU path. Nothing sorts, so the indices must start valid.
    torch.Tensor.is_cpu, torch.backends.mkldnn.enabled = False, False
    routing, route = Backend().route(torch.zeros(4, 2).long(), 2), TritonBackend().route
    TritonBackend.route = staticmethod(lambda choices, experts: route(choices, experts) and routing)
    chosen = backend()
    kernels._choose = lambda device, name: chosen
    return step


def fastest(step, repeats: int = 12) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    stub_the_driver()
    print(f"{fastest(training_step()) * 1e3:.0f} ms")
