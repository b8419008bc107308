"""The compiled CPU step, or a CUDA graph, inside Transformers' own `generate` loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..models.language_model import CausalLM
from ..upstream.transformers import SAMPLE, USERS_CACHE
from . import graph
from .changes import uncachable_adapter
from .session import even_batches

FEWEST_TOKENS = 32
"""A shorter reply would not repay describing the model, let alone compiling or capturing."""
_USUAL_INPUTS = {"logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer"}
_USUAL_INPUTS |= {"position_ids", "cache", "use_cache", "logits_to_keep"}


def accepts_call(model: Any, prompt: Tensor, inputs: dict[str, Any]) -> bool:
    """Whether a step of ours can stand in for the forward in `generate`'s loop, which was given these inputs."""
    settings = inputs["generation_config"]
    return (
        len(prompt) == 1
        and settings.max_length - prompt.shape[1] >= FEWEST_TOKENS
        and not (settings.return_dict_in_generate or settings.cache_implementation or settings.prefill_chunk_size)
        and not (settings.is_assistant or model.training)
        and {name for name, value in inputs.items() if value is not None} <= _USUAL_INPUTS
        and not USERS_CACHE.of(inputs.get("cache"), False)
        # While a PEFT model generates, this method is its own.
        and not uncachable_adapter(getattr(model.prepare_inputs_for_generation, "__self__", None))
        and inputs.get("position_ids", prompt[:0]).tolist() == [list(range(prompt.shape[1]))]
    )


class CompiledGenerate(CausalLM):
    """A causal language model whose `generate` runs a faster step, on the calls and models that it accepts."""

    @SAMPLE.override
    def sample(self, stock: Callable, input_ids: Tensor, **inputs: Any) -> Any:
        length, accepted = inputs["generation_config"].max_length, accepts_call(self, input_ids, inputs)
        if accepted and graph.accepts(self):
            inputs["compiled"] = graph.GraphForward(self, length)
        # The CPU step reads a prompt in 16-bit arithmetic, which whoever chose fp32 would not expect.
        elif accepted and self.device.type == "cpu" and self.dtype != torch.float32:
            # Imported here, so that a model on another device never loads Numba.
            from .acceptance import unmet_need
            from .compiled import CompiledForward

            if unmet_need(self, length) is None:
                inputs["compiled"] = CompiledForward(self, length)
        return stock(input_ids, **inputs)

    def run(self, *args: Any, compiled: Any = None, **inputs: Any) -> Any:
        if compiled is None:
            return super().run(*args, **inputs)
        position = int(inputs["position_ids"][0, 0])
        for part in even_batches(inputs["input_ids"][0].tolist(), compiled.batch):
            logits, position = compiled.advance(part, position, 1), position + len(part)
        return self.output_class(logits=logits[None], cache=inputs.get("cache"))
