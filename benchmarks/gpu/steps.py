"""Whole models: training steps and generation."""

import gc
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from hf_moe_shard.kernels import BACKEND_VARIABLE, backend_for

from . import sides
from .machine import DEVICE, ON_GPU, Row, peak_gb, wall_seconds
from .workload import MODELS, Model, impose_routing

CAP_BYTES, CAP_TOKENS = 24e9, 2048
CAP_RECIPE = {"dense_format": "nf4", "nf4_double_quant": True}


def whole(args: Namespace) -> Iterator[Row]:
    """One layer at real widths, against the reference. Its dense masks keep flash attention out of the reference."""
    model = MODELS[args.model]._replace(layers=1)
    args.tokens = [2 * (length := min(args.length, 512))]
    network = _build(args, model).train()
    network.gradient_checkpointing_enable({"use_reentrant": False})
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.data.normal_(std=0.02)
    ids, places = _token_ids(model, 2, length), torch.arange(length, device=DEVICE).expand(2, -1)
    firsts = torch.tensor([[0], [length // 3]], device=DEVICE)

    def results(**inputs: Any) -> list[Tensor]:
        loss = network(input_ids=ids, use_cache=False, **inputs).loss
        return [loss.detach(), *torch.autograd.grad(loss, trainable)]

    for name, inputs, starts in (
        ("plain", {}, 0 * places),
        ("padded", {"attention_mask": (places >= firsts).long()}, firsts * (places >= firsts)),
        ("packed", {"position_ids": places % (length // 3)}, places - places % (length // 3)),
    ):
        labels = ids.masked_fill((places == starts) | (inputs.get("attention_mask", 1) == 0), -100)
        seen = (starts[:, :, None] <= places[:, None]) & (places[:, None] <= places[:, :, None])
        started, found = time.monotonic(), results(labels=labels, **inputs)
        row: Row = {"batch": name, "first_step_s": time.monotonic() - started}
        with patch.dict(os.environ, {BACKEND_VARIABLE: "reference"}):
            expected = results(labels=labels, **inputs | {"attention_mask": seen[:, None]})
        errors = [(a - b).float().norm() / b.float().norm() for a, b in zip(found, expected, strict=True)]
        row["error"] = torch.stack(errors).max().item()
        yield row | ({} if row["error"] < 0.05 else {"failed": f"a {name} batch differs from the reference"})
    for key, verdict in getattr(backend_for(DEVICE), "verdicts", {}).items():
        if verdict["wrong"]:
            yield {"failed": f"{verdict['wrong']} gave wrong results for {key}"}


def train(args: Namespace) -> Iterator[Row]:
    """A step is forward, backward, gradient clipping and fused AdamW."""
    step = _trainer(args, _build(args, MODELS[args.model]))
    yield from _measure(args, step, args.tokens)
    for row in _measure(args, partial(step, parts=4), [min(4096, max(args.tokens))]):
        yield row | {"micro_batches": 4}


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
    model, (prompt, reply) = MODELS[args.model], (2, 2) if args.tiny else (128, 129)
    # No routing is imposed: a single token has no skew, and the hooks would rule out a CUDA graph.
    ours = args.side == "ours"
    network = sides.ours(model, args.rank, args.fp32_adapters) if ours else sides.seeded(model.config())
    options = {"cache_implementation": "static"} if args.static_cache and not ours else {}
    run = partial(network.eval().generate, _token_ids(model, 1, prompt), do_sample=False, **options)

    def seconds(count: int, repeats: int) -> float:
        return wall_seconds(partial(run, min_new_tokens=count, max_new_tokens=count), repeats)

    first = seconds(reply, 1)
    peak_gb()
    rate = (reply - 1) / (seconds(reply, 1) - seconds(1, args.steps))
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


def _trainer(args: Namespace, network: Any) -> Callable[..., Tensor]:
    if args.no_checkpointing:
        network.gradient_checkpointing_disable()
    elif not network.is_gradient_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    trainable = [parameter for parameter in network.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-5, eps=1e-6, fused=True)
    text = _token_ids(MODELS[args.model], max(args.tokens))

    def step(tokens: int, parts: int = 1) -> Tensor:
        optimizer.zero_grad()
        for ids in text[:tokens].view(parts, -1, min(tokens // parts, args.length)):
            loss = network(input_ids=ids, labels=ids, use_cache=False).loss
            (loss / parts).backward()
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
