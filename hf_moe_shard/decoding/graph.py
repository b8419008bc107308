"""On a GPU, one token's forward as a CUDA graph, which spares the host a thousand launches."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import backend_for
from ..models.attention import reads_documents
from .changes import foreign_code, invocation_tokens
from .stock import GrowingLayer, StockForward

FAMILIES = ("qwen3_moe", "qwen2_moe", "granitemoe", "mixtral", "olmoe", "glm4_moe")
"""Their forward takes a token's position from `position_ids` alone."""
FIXED_ROPES = ("default", "linear", "yarn", "llama3")
SPARE_TOKENS = 256


def accepts(model: Any) -> bool:
    config, device = model.config, model.device
    return (
        backend_for(device).name == "triton"
        and config.model_type in FAMILIES
        and not (model.sharding or config.offload_experts or getattr(config, "sliding_window", None))
        and config.rope_parameters["rope_type"] in FIXED_ROPES
        and not (device.type == "cpu" or torch.is_autocast_enabled(device.type) or foreign_code(model))
        and all(parameter.device == device for parameter in model.parameters())
        and reads_documents(model)
    )


class GraphForward(StockForward):
    """Prompts take the ordinary forward. A graph is captured for each size that the cache's room reaches."""

    name = "graph"
    captured: tuple[Tensor, Callable[[], Tensor]] | None = None
    """The room that the graph writes to, and its replay."""

    def __init__(self, model: Any, context_length: int) -> None:
        super().__init__(model, context_length)
        self.enabled, self.checked = not invocation_tokens(model), False
        self.inputs = torch.zeros(2, dtype=torch.int64, device=model.device)  # the token and its position

    @torch.no_grad()
    def advance(self, tokens: Sequence[int], position: int, wanted: int) -> Tensor:
        if not (self.enabled and position and len(tokens) == wanted == 1):
            return super().advance(tokens, position, wanted)
        layers: list[GrowingLayer] = self.cache.layers
        self.inputs.copy_(torch.tensor([tokens[0], position], device="cpu"))
        if self.captured and self.captured[0] is layers[0].room[0] and position < self.captured[0].shape[-2]:
            logits = self.captured[1]().clone()
            # At another position than the capture's, so that a value which the graph froze would show.
            if not self.checked and not torch.allclose(logits, logits := self._step(), rtol=1e-2, atol=1e-2):
                self._give_up("its replay differs from the ordinary step")
            self.checked = True
        else:
            self.captured, self.checked = None, False
            for layer in layers:
                layer.reserve(position + SPARE_TOKENS)
            logits = self._step()
            try:
                self.captured = layers[0].room[0], capture(self._step, self.inputs.device)
            except RuntimeError as error:
                self._give_up(str(error))
        for layer in layers:
            layer.truncate(position + 1)
        self.length = position + 1
        return logits

    def _step(self) -> Tensor:
        """Nothing on the host depends on the token or its position, and running it twice changes nothing."""
        layers, (token, position) = self.cache.layers, self.inputs.view(2, 1, 1)
        visible = torch.arange(layers[0].room[0].shape[-2], device=token.device) <= position
        for layer in layers:
            layer.slot = position[0]
        try:
            inputs = {"position_ids": position, "attention_mask": visible[None, None], "cache": self.cache}
            return self.model(input_ids=token, use_cache=True, **inputs).logits[0].float()
        finally:
            for layer in layers:
                layer.slot = None

    def _give_up(self, reason: str) -> None:
        self.enabled, self.captured, self.name = False, None, StockForward.name
        logging.getLogger(__name__).warning(f"Decoding without a CUDA graph, which is slower: {reason}")


def capture(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A function that replays `step`, which has run before, and returns its result in the same memory each time."""
    graph, stream, mode = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream(device))
    # A capture that fails can spoil the device's state, so a rehearsal looks for waits first.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        stream.synchronize()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
