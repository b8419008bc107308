"""Whole models: training steps and generation."""

import gc
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import sides
from .machine import DEVICE, ON_GPU, Row, peak_gb, wall_seconds
from .workload import MODELS, Model, impose_routing

CAP_BYTES, CAP_TOKENS = 24e9, 2048
CAP_RECIPE = {"dense_format": "nf4", "nf4_double_quant": True}


def train(args: Namespace) -> Iterator[Row]:
    """A step is forward, backward, gradient clipping and fused AdamW."""
    yield from _measure(args, _trainer(args, _build(args, MODELS[args.model])), args.tokens)


def cap(args: Namespace) -> Iterator[Row]:
    """The recipe for a 24 GB card. The allocator is held to that, its own waste included."""
    args.tokens = args.tokens if args.tiny else [CAP_TOKENS]
    step = _trainer(args, _build(args, MODELS[args.model], **CAP_RECIPE))
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, CAP_BYTES / torch.cuda.mem_get_info()[1]))
    for row in _measure(args, step, args.tokens):
        yield row | ({"failed": "it does not fit"} if "out_of_memory" in row else {})


def cold(args: Namespace) -> Iterator[Row]:
    """With an empty cache: the first step at each size, on one layer, since all layers share their kernels."""
    step = _trainer(args, _build(args, MODELS[args.model]._replace(layers=1)))
    for tokens in args.tokens:
        yield {"tokens": tokens, "first_step_s": wall_seconds(partial(step, tokens))}


def profile(args: Namespace) -> Iterator[Row]:
    """Where the device's time goes in our step, and how much of the step it is busy."""
    step = _trainer(args, _build(args, MODELS[args.model]))
    kind = "CUDA" if ON_GPU else "CPU"
    for tokens in sorted({args.tokens[0], args.tokens[-1]}):
        step(tokens)
        seconds = wall_seconds(partial(step, tokens))
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profiler:
            wall_seconds(partial(step, tokens))
        events = [event for event in profiler.key_averages() if event.device_type.name == kind]
        events.sort(key=lambda event: -event.self_device_time_total)
        busy = sum(event.self_device_time_total for event in events) / 1e6
        yield {"tokens": tokens, "step_s": seconds, "busy_s": busy, "launches": sum(event.count for event in events)}
        for event in events[: 2 if args.tiny else 15]:
            yield {"ms": event.self_device_time_total / 1e3, "calls": event.count, "kernel": event.key[:90]}


def generate(args: Namespace) -> Iterator[Row]:
    """One stream, after its prompt. Ours carries an unmerged adapter; stock is bf16 with none."""
    model, (prompt, reply) = MODELS[args.model], (2, 2) if args.tiny else (128, 65)
    args.tokens = [prompt]
    if args.side == "ours":
        network = _build(args, model)
    else:
        impose_routing(network := sides.seeded(model.config()), model, prompt)
    options = {"cache_implementation": "static"} if args.static_cache else {}
    run = partial(network.eval().generate, _token_ids(model, 1, prompt), do_sample=False, **options)

    def seconds(count: int, repeats: int) -> float:
        return wall_seconds(partial(run, min_new_tokens=count, max_new_tokens=count), repeats)

    first = seconds(reply, 1)
    peak_gb()
    rate = (reply - 1) / (seconds(reply, args.steps) - seconds(1, args.steps))
    yield {"tokens": reply - 1, "tokens_per_second": rate, "peak_gb": peak_gb(), "first_call_s": first}


def _build(args: Namespace, model: Model, **options: Any) -> Any:
    network = getattr(sides, args.side)(model, args.rank, args.fp32_adapters, **options)
    impose_routing(network, model, max(args.tokens))
    _release()
    return network


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _token_ids(model: Model, *size: int) -> Tensor:
    return torch.randint(model.vocabulary, size, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def _trainer(args: Namespace, network: Any) -> Callable[[int], Tensor]:
    if args.no_checkpointing:
        network.gradient_checkpointing_disable()
    elif not network.is_gradient_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    trainable = [parameter for parameter in network.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-5, eps=1e-6, fused=True)
    text = _token_ids(MODELS[args.model], max(args.tokens))

    def step(tokens: int) -> Tensor:
        ids = text[:tokens].view(-1, min(tokens, args.length))
        optimizer.zero_grad()
        loss = network(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        return loss.detach()

    return step


def _measure(args: Namespace, step: Callable[[int], Tensor], counts: list[int]) -> Iterator[Row]:
    for tokens in counts:
        try:
            # The loss shows that each side is training the same model.
            loss = [step(tokens).item() for _ in range(2)][-1]
            peak_gb()
            rate = tokens / wall_seconds(partial(step, tokens), args.steps)
            row = {"tokens_per_second": rate, "peak_gb": peak_gb(), "loss": loss}
        except torch.OutOfMemoryError:
            row = {"out_of_memory": True}
        yield {"tokens": tokens} | row
        _release()
