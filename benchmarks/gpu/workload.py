"""The models' shapes, and routing as skewed as a trained model's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_moe_shard.formats import NF4, Shape, Weight

from .machine import DEVICE, random

# Each expert's rows over the mean, busiest first, averaged over the 24 layers of
# ibm-granite/granite-3.1-1b-a400m-instruct in bf16, on the first 512 tokens of Python's `pydoc_data.topics`.
# fmt: off
GRANITE_LOADS = (
    2.97, 2.49, 2.16, 1.90, 1.80, 1.68, 1.59, 1.50, 1.41, 1.35, 1.27, 1.21, 1.14, 1.07, 1.00, 0.93,
    0.87, 0.79, 0.71, 0.65, 0.58, 0.53, 0.49, 0.43, 0.37, 0.30, 0.26, 0.19, 0.15, 0.11, 0.08, 0.04,
)
# fmt: on


class Model(NamedTuple):
    family: str
    layers: int
    hidden: int
    intermediate: int
    experts: int
    choices: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int

    @property
    def matrices(self) -> dict[str, Shape]:
        return {
            "gate_up": Shape(self.experts, 2 * self.intermediate, self.hidden),
            "down": Shape(self.experts, self.hidden, self.intermediate),
        }

    def config(self) -> Any:
        from transformers import AutoConfig

        own: dict[str, dict[str, Any]] = {
            "qwen3_moe": {
                "num_experts": self.experts,
                "moe_intermediate_size": self.intermediate,
                "head_dim": self.head_width,
                "norm_topk_prob": True,
            },
            "granitemoe": {
                "num_local_experts": self.experts,
                "intermediate_size": self.intermediate,
                "tie_word_embeddings": True,
                "logits_scaling": 6.0,
                "embedding_multiplier": 12.0,
                "residual_multiplier": 0.22,
                "attention_multiplier": 0.015625,
            },
        }
        return AutoConfig.for_model(
            self.family,
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            num_experts_per_tok=self.choices,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            vocab_size=self.vocabulary,
            **own[self.family],
        )


MODELS = {
    "qwen3": Model("qwen3_moe", 48, 2048, 768, 128, 8, 32, 4, 128, 151936),
    "granite": Model("granitemoe", 24, 1024, 512, 32, 8, 16, 8, 64, 49155),
    "tiny": Model("qwen3_moe", 1, 64, 64, 4, 2, 2, 1, 32, 67),
}


def skewed_choices(model: Model, tokens: int, seed: int = 0) -> Tensor:
    """Distinct experts for each token, `[T, C]`, with Granite's loads stretched over this many experts."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    loads = F.adaptive_avg_pool1d(torch.tensor([GRANITE_LOADS], device=DEVICE), model.experts)[0].double()
    chances = loads[torch.randperm(model.experts, generator=generator, device=DEVICE)] * model.choices / loads.sum()
    # Systematic sampling over a shuffled order picks each expert with exactly its chance.
    draws = torch.rand(tokens, model.experts + 1, generator=generator, device=DEVICE, dtype=torch.float64)
    order, points = draws[:, 1:].argsort(), draws[:, :1] + torch.arange(model.choices, device=DEVICE)
    return order.gather(1, torch.searchsorted(chances[order].cumsum(1), points).clamp(max=model.experts - 1))


def impose_routing(network: torch.nn.Module, model: Model, tokens: int) -> None:
    """Seeded routers are not skewed as trained ones are, so every side's experts are handed the same drawn choices."""

    def hook(choices: Tensor) -> Callable[..., tuple]:
        return lambda module, inputs: (inputs[0], choices[: inputs[1].shape[0]], *inputs[2:])

    blocks = [module for name, module in network.named_modules() if name.endswith(".experts")]
    if len(blocks) != model.layers:
        raise RuntimeError(f"Found {len(blocks)} layers of experts, not {model.layers}")
    for layer, experts in enumerate(blocks):
        experts.register_forward_pre_hook(hook(skewed_choices(model, tokens, layer)))


def seeded_nf4(shape: Shape) -> Weight:
    data = torch.cat([NF4().pack(random(1, *shape[1:]) * 0.02) for _ in range(shape.experts)])
    return Weight(NF4(), data, shape)
