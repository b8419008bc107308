"""The compiled CPU step inside Transformers' own `generate` loop."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..models.language_model import CausalLM
from ..upstream.transformers import SAMPLE
from .session import even_batches


class CompiledGenerate(CausalLM):
    """A causal language model whose `generate` runs the compiled step, on the calls and models that it accepts."""

    @SAMPLE.override
    def sample(self, stock: Callable, input_ids: Tensor, **inputs: Any) -> Any:
        if self.device.type == "cpu":
            # Imported here, so that a model on another device never loads Numba.
            from .acceptance import accepts_call
            from .compiled import CompiledForward

            if accepts_call(self, input_ids, inputs):
                inputs["compiled"] = CompiledForward(self, inputs["generation_config"].max_length)
        return stock(input_ids, **inputs)

    def run(self, *args: Any, compiled: Any = None, **inputs: Any) -> Any:
        if compiled is None:
            return super().run(*args, **inputs)
        position = int(inputs["position_ids"][0, 0])
        for part in even_batches(inputs["input_ids"][0].tolist(), compiled.batch):
            logits, position = compiled.advance(part, position, 1), position + len(part)
        return self.output_class(logits=logits[None], cache=inputs.get("cache"))
