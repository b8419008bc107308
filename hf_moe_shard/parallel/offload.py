"""Frozen experts that rest on the host, or in a mapped file, and come to the device that computes a layer at a time.

As with a sharded model, a parameter's `data` is swapped while its layer runs. On a CPU only its pages come and go.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from ..experts import Experts
from ..experts.derived import derive
from ..kernels.memory import keep_heap_small, page_in, page_out
from ..upstream.torch import APPLY_TO_TENSORS, AUTOGRAD_ENGINE
from . import resting


class Window:
    """Holds the matrices of the layer that is running, and fetches those of the one that is likely to run next."""

    def __init__(self, layers: list[list[nn.Parameter]]) -> None:
        self.layers, self.lock = layers, threading.RLock()
        self.running: int | None = None
        self.fetches: dict[int, Future[list[Tensor]]] = {}

    def __reduce__(self) -> tuple:
        return Window, (self.layers,)

    def move_to(self, index: int, device: torch.device, turns_back: bool, chosen: list[int] | None = None) -> None:
        """With `turns_back`, a backward pass follows the last layer. With `chosen`, only those experts are fetched."""
        if index == self.running:
            return
        backward = index + 1 == self.running or (turns_back and index + 1 == len(self.layers))
        wanted = [index] if chosen else [index, index - 1 if backward else index + 1]
        self.release(keep=wanted)
        for layer in wanted:
            if 0 <= layer < len(self.layers) and layer not in self.fetches:
                self.fetches[layer] = _fetch([matrix.data for matrix in self.layers[layer]], device, chosen)
        for matrix, fetched in zip(self.layers[index], self.fetches[index].result(), strict=True):
            resting.swap_in(matrix, fetched)
        self.running = index

    def release(self, keep: Sequence[int] = ()) -> None:
        if self.running is not None:
            resting.release(self.layers[self.running])
        self.running = None
        for layer in self.fetches.keys() - set(keep):
            # Emptied, because the thread that fetched it may still refer to the list.
            fetched = self.fetches.pop(layer).result()
            while fetched:
                if (matrix := fetched.pop()).is_cpu:
                    page_out(matrix)


def _fetch(matrices: list[Tensor], device: torch.device, chosen: list[int] | None) -> Future[list[Tensor]]:
    """In a thread, as reading a file or copying unpinned memory blocks. A lasting one would not survive a fork."""
    fetched, stream = matrices, torch.Stream(device)
    if device.type != "cpu":
        # Allocated for the stream that computes, which may not have finished with that memory yet.
        fetched = [torch.empty(matrix.shape, dtype=matrix.dtype, device=device) for matrix in matrices]
        stream.wait_stream(torch.accelerator.current_stream(device))

    @torch.inference_mode(torch.is_inference_mode_enabled())
    def fill() -> list[Tensor]:
        for source, target in zip(matrices, fetched, strict=True):
            if not target.is_cpu:
                with stream:
                    for part in chosen or (slice(None),):
                        target[part].copy_(source[part])
            elif not chosen:
                page_in(source)
        return fetched

    return ThreadPoolExecutor(1).submit(fill)


class OffloadedExperts(Experts):
    window: Window
    place: int

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        window, place, device, with_grad = self.window, self.place, hidden_states.device, torch.is_grad_enabled()
        if with_grad and any(matrix.requires_grad for matrix in window.layers[place]):
            raise ValueError("offload_experts keeps the experts frozen: train an adapter, or load without it")
        # A few tokens, as in decoding, use a small part of each layer, and which part is not known ahead.
        few = not with_grad and top_k_index.numel() < self.total_experts
        chosen = sorted(set(top_k_index.flatten().tolist()) & set(self.share.owned)) if few else None

        def before_backward(grad: Tensor) -> None:
            window.move_to(place, device, turns_back=True)
            if place == 0:
                AUTOGRAD_ENGINE.of(torch.autograd.Variable).queue_callback(window.release)

        with window.lock:
            try:
                window.move_to(place, device, with_grad, chosen)
                out = super().forward(hidden_states, top_k_index, *args, **kwargs)
            finally:
                if few or (not with_grad and place + 1 == len(window.layers)):
                    window.release()
        if out.requires_grad:
            out.register_hook(before_backward)
        return out

    @APPLY_TO_TENSORS.override
    def _leave_matrices(self, stock: Callable, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Trainers call `model.to(device)`, which must neither move nor copy what is offloaded."""
        self.window.release()
        own = set(map(id, self.window.layers[self.place]))
        return stock(lambda tensor: tensor if id(tensor) in own else change(tensor), *args, **kwargs)


def offload(layers: Iterable[Any]) -> None:
    """Take over these experts modules, which are in the order that they run in and have their matrices on the host."""
    window = Window([])
    for place, experts in enumerate(layers):
        keep_heap_small()
        experts.__class__ = derive(OffloadedExperts, experts.stock_class)
        experts.window, experts.place = window, place
        window.layers.append([getattr(experts, name).requires_grad_(False) for name in experts.layouts])
