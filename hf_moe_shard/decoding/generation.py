"""The compiled CPU step inside Transformers' own `generate` loop, where that gives the same result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .changes import learns_a_prompt
from .session import even_batches

FEWEST_TOKENS = 32
"""A shorter reply would not repay describing the model, let alone compiling."""
_USUAL_INPUTS = {"logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer"}
_USUAL_INPUTS |= {"position_ids", "cache", "use_cache", "logits_to_keep"}


def step_for(model: Any, prompt: Tensor, inputs: dict[str, Any]) -> Callable[[Tensor, Tensor], Tensor] | None:
    """`step(input_ids, position_ids)` gives the last position's logits."""
    settings = inputs["generation_config"]
    plain_call = (
        len(prompt) == 1
        and settings.max_length - prompt.shape[1] >= FEWEST_TOKENS
        and not (settings.return_dict_in_generate or settings.cache_implementation or settings.prefill_chunk_size)
        and {name for name, value in inputs.items() if value is not None} <= _USUAL_INPUTS
        and not getattr(inputs.get("cache"), "_is_user_defined", False)
        and not settings.is_assistant
        # While a PEFT model generates, this method is its own.
        and not learns_a_prompt(getattr(model.prepare_inputs_for_generation, "__self__", None))
        and inputs.get("position_ids", prompt[:0]).tolist() == [list(range(prompt.shape[1]))]
        and 0 <= int(prompt.min()) <= int(prompt.max()) < model.config.get_text_config().vocab_size
    )
    # The step's cache is in half precision, which whoever chose fp32 would not expect.
    if not plain_call or model.device.type != "cpu" or model.dtype == torch.float32 or model.training:
        return None
    from .compiled import CompiledForward
    from .description import Unsupported

    try:
        forward = CompiledForward(model, settings.max_length)
    except Unsupported:
        return None

    def step(ids: Tensor, positions: Tensor) -> Tensor:
        position = int(positions[0, 0])
        for part in even_batches(ids[0].tolist(), forward.batch):
            logits, position = forward.advance(part, position, 1), position + len(part)
        return logits[None]

    return step
