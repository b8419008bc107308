"""One layer of experts: where its routes cross, which tiles suit the card, and its share of the matmul rate."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from hf_moe_shard.experts import Experts, Lora
from hf_moe_shard.formats import Shape, Weight
from hf_moe_shard.kernels import LowRank
from hf_moe_shard.kernels.gpu.matmul import PLANS
from hf_moe_shard.kernels.gpu.routes import ONLY
from hf_moe_shard.kernels.gpu.tiles import TILES, Tile, is_hopper

from .machine import BACKEND, DEVICE, DTYPE, Row, device_seconds, random, wall_seconds
from .workload import MODELS, Model, seeded_nf4, skewed_choices

_LARGE = [(128, 64, 64, 4, 3), (128, 128, 64, 8, 3), (128, 128, 64, 4, 3), (128, 128, 32, 4, 4), (128, 256, 64, 8, 3)]
CANDIDATES = {
    "few": [(1, 4, 1024, 4, 1), (1, 8, 256, 2, 1), (1, 8, 512, 4, 1), (1, 16, 256, 4, 1), (1, 16, 256, 4, 3)],
    "fused": [(64, 64, 64, 4, 3), (64, 128, 64, 4, 3), (256, 64, 64, 8, 3), *_LARGE],
    "scratch": [*_LARGE[1:], (128, 256, 64, 8, 4), (256, 128, 64, 8, 3)],
}


def routes(args: Namespace) -> Iterator[Row]:
    """Microseconds for a layer's two packed products, with their updates, by each route."""
    model = MODELS[args.model]
    weights = [seeded_nf4(shape) for shape in model.matrices.values()]
    counts = [1] if args.tiny else [2**power for power in range(16)]
    for transpose, tokens in product((False, True), counts):
        rows, work = tokens * model.choices / model.experts, _products(model, weights, tokens, args.rank, transpose)
        times = {}
        for route, BACKEND.thresholds in ONLY.items():
            if route != "few" or rows <= 32:
                times[route] = device_seconds(work) * 1e6
        yield {"transpose": transpose, "rows_per_expert": rows, **times, "best": min(times, key=times.__getitem__)}


def tiles(args: Namespace) -> Iterator[Row]:
    """The same, for other tile sizes than those in the table."""
    model = MODELS[args.model]
    weights = [seeded_nf4(shape) for shape in model.matrices.values()]
    large = "hopper" if is_hopper(DEVICE) else "float"
    for route, name, tokens in (
        ("few", "few", 1),
        ("fused", "packed", args.tokens[0]),
        ("scratch", large, args.tokens[-1]),
    ):
        BACKEND.thresholds = ONLY[route]
        ways = {"forward_us": False} | ({} if route == "few" else {"backward_us": True})
        works = {way: _products(model, weights, tokens, args.rank, transpose) for way, transpose in ways.items()}
        for tile in CANDIDATES[route][: 1 if args.tiny else None]:
            row: Row = {"entry": name, "tile": tile, "current": tile == TILES[name], "tokens": tokens}
            try:
                with patch.dict(TILES, {name: Tile(*tile)}), patch.dict(PLANS, clear=True):
                    row |= {way: device_seconds(work) * 1e6 for way, work in works.items()}
            except RuntimeError as error:
                if not isinstance(error.__cause__, OutOfResources):
                    raise
                row["fits"] = False
            yield row


def layer(args: Namespace) -> Iterator[Row]:
    """Forward and backward of an adapted NF4 layer. Only the frozen weights' products count as useful work."""
    model, side = MODELS[args.model], 64 if args.tiny else 8192
    ceiling = 2 * side**3 / device_seconds(partial(torch.mm, random(side, side), random(side, side)))
    yield {"dense_matmul_tflops": ceiling / 1e12}
    for tokens in args.tokens:
        step = layer_step(model, tokens, args.rank, torch.float32 if args.fp32_adapters else DTYPE)
        seconds = device_seconds(step)
        rate = 4 * tokens * model.choices * 3 * model.hidden * model.intermediate / seconds
        timing = {"ms": seconds * 1e3, "wall_ms": wall_seconds(step, args.steps) * 1e3}
        yield {"tokens": tokens, **timing, "tflops": rate / 1e12, "share_of_matmul_rate": rate / ceiling}


def layer_step(model: Model, tokens: int, rank: int, adapter_dtype: torch.dtype) -> Callable[[], list[Tensor]]:
    """A function that gives a seeded layer's output, then all its gradients."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    with torch.device("meta"):
        experts = Experts.adopt(Qwen3MoeExperts(model._replace(family="qwen3_moe").config()))
    x, weights = random(tokens, model.hidden), random(tokens, model.choices).softmax(-1)
    adapters, leaves = {}, [x.requires_grad_(), weights.requires_grad_()]
    for name, shape in model.matrices.items():
        experts.store(f"{name}_proj", *seeded_nf4(shape)[:2])
        a, b = (factor.to(adapter_dtype).requires_grad_() for factor in _factors(shape, rank))
        adapters[f"{name}_proj"] = [Lora(a, b, 2.0)]
        leaves += a, b
    choices, grad = skewed_choices(model, tokens), random(tokens, model.hidden)

    def step() -> list[Tensor]:
        out = experts(x, choices, weights, adapters)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    return step


def _factors(shape: Shape, rank: int) -> list[Tensor]:
    return [random(shape.experts, *sides, dtype=torch.float32) / 50 for sides in ((rank, shape[2]), (shape[1], rank))]


def _products(model: Model, weights: list[Weight], tokens: int, rank: int, transpose: bool) -> Callable[[], list]:
    routing, calls = BACKEND.route(skewed_choices(model, tokens), model.experts), []
    for weight, gathers in zip(weights, (not transpose, transpose), strict=True):
        rows, (a, b) = len(routing.tokens), _factors(weight.shape, rank)
        x = random(tokens if gathers else rows, weight.shape[1 if transpose else 2])
        update = LowRank(random(rows, rank, dtype=torch.float32), a if transpose else b)
        options = {"gather": routing.tokens if gathers else None, "transpose": transpose, "low_rank": update}
        calls.append(partial(BACKEND.matmul, x, weight, routing.offsets, **options))
    return lambda: [call() for call in calls]
