"""Every kernel against its reference, on the card. Only failures get a line of their own."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_moe_shard.formats import Shape, Weight, float_weight
from hf_moe_shard.kernels import BACKEND_VARIABLE, Backend, LogitTransform, LowRank
from hf_moe_shard.kernels.gpu.routes import ONLY
from tests.weights import WEIGHT_KINDS, make_weight

from .layer import layer_step
from .machine import BACKEND, DEVICE, DTYPE, ON_GPU, Row, random
from .workload import MODELS, seeded_nf4

TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
Case = tuple[str, Callable[[], None]]


def check(args: Namespace) -> Iterator[Row]:
    os.environ[BACKEND_VARIABLE] = "triton"
    torch.manual_seed(0)
    dtypes = [DTYPE] if args.tiny else list(TOLERANCE)
    groups = [(str(dtype), cases(dtype, args.tiny)) for cases in (_matmuls, _other_ops) for dtype in dtypes]
    for group, cases in [*groups, ("whole layer", _layers(args)), ("past 2^31", _huge(args.tiny))]:
        passed = 0
        for name, case in cases:
            try:
                case()
                passed += 1
            except Exception as error:  # one run should show every failure
                yield {"failed": f"{group}, {name}: {type(error).__name__}: {str(error)[-300:]}"}
        yield {"group": group, "passed": passed}


def _compare(actual: Any, expected: Any, tolerance: float | None = None) -> None:
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        limit = TOLERANCE.get(ours.dtype, 0) if tolerance is None else tolerance
        error, size = (ours.double() - theirs.double()).norm(), theirs.double().norm()
        if ours.shape != theirs.shape or not error <= limit * size:
            raise AssertionError(f"{tuple(ours.shape)} is off by {error / size:.3g} of its norm; {limit} is allowed")


def _op(name: str, *args: Any, **options: Any) -> None:
    """The reference runs on fp32 copies."""
    wide = tree_map_only(
        Tensor, lambda x: x.to(torch.float32, copy=True) if x.is_floating_point() else x, (args, options)
    )
    expected = getattr(Backend(), name)(*wide[0], **wide[1])
    # The allocator hands this memory out again, so that a result which nothing wrote is not right by chance.
    for like in tree_leaves(expected):
        torch.full_like(like, -1, dtype=torch.int32), torch.full_like(like, -1, dtype=torch.int16)
    _compare(getattr(BACKEND, name)(*args, **options), expected)
    if name.endswith("_"):
        _compare(args[0], wide[0][0])


def _offsets(counts: list[int]) -> Tensor:
    return torch.tensor([0, *counts], device=DEVICE).cumsum(0).int()


def _picks(limit: int, *size: int) -> Tensor:
    return torch.randint(limit, size, dtype=torch.int32, device=DEVICE)


def _matmul(route: str, weight: Weight, counts: list[int], transpose: bool, dtype: torch.dtype) -> None:
    rows, (experts, columns, depth) = sum(counts) + 1, weight.shape
    columns, depth = (depth, columns) if transpose else (columns, depth)
    factor = random(experts, *((5, columns) if transpose else (columns, 5)), dtype=torch.float32) / 8
    options = {"low_rank": LowRank(random(rows, 5, dtype=torch.float32), factor), "bias": random(experts, columns)}
    with patch.object(BACKEND, "thresholds", ONLY[route]):
        x = random(11, depth, dtype=dtype)
        _op("matmul", x, weight, _offsets(counts), gather=_picks(11, rows), transpose=transpose, **options)


def _matmuls(dtype: torch.dtype, tiny: bool) -> Iterator[Case]:
    for kind in WEIGHT_KINDS:
        weight = make_weight(kind, 5, DEVICE)[0]
        yield f"decode {kind}", partial(_op, "decode", weight, dtype)
        if tiny and kind != "halves-mixed":
            continue
        loads = [[1, 0, 0, 0, 1]] if tiny else [[17, 0, 1, 300, 7], [0, 0, 0, 0, 515], [0] * 5]
        for route, transpose, counts in product(ONLY, (False, True), loads):
            yield f"{kind} {route} {transpose=} {counts}", partial(_matmul, route, weight, counts, transpose, dtype)


def _other_ops(dtype: torch.dtype, tiny: bool) -> Iterator[Case]:
    values, exact = partial(random, dtype=dtype), partial(random, dtype=torch.float32)
    for rows, width in [(5, 37)] if tiny else [(1, 37), (4099, 2048), (130, 9001)]:
        x, reduced, offsets = values(rows, width), exact(rows, 16), _offsets([rows // 3, 0, rows - rows // 3])
        choices, labels = _picks(6, rows, 3).long() - 1, _picks(width + width // 4, rows).long() - width // 4
        calls = [
            partial(_op, "route", choices, 4),
            partial(_op, "combine", values(2 * rows, width), _picks(3 * rows, rows, 3)),
            partial(_op, "matmul", x, float_weight(exact(3, 16, width)), offsets, out_dtype=torch.float32),
            partial(_op, "matmul", x, float_weight(values(531, width)), bias=values(531)),
            partial(_op, "matmul", x, float_weight(values(531, width)), low_rank=LowRank(reduced, exact(531, 16))),
            partial(_op, "outer", reduced, x, offsets, gather_right=_picks(rows, rows)),
            partial(_op, "outer", x, reduced),
            partial(_op, "outer", x, values(rows, 130), offsets, gather_left=_picks(rows, rows)),
            partial(_op, "swiglu", values(rows, 2 * width), exact(rows)),
            partial(_op, "swiglu_backward", x, values(rows, 2 * width), exact(rows)),
            partial(_op, "rms_norm", x, values(width), 1e-6),
            partial(_op, "rms_norm", x, values(width), 1e-6, values(rows, width)),
            partial(_op, "cross_entropy_", 3 * x, labels, LogitTransform(), 0.0),
            partial(_op, "cross_entropy_", 3 * x, labels, LogitTransform(0.5, 4.0), 0.1),
        ]
        yield from ((f"{call.args[0]} (call {index}) at {rows}x{width}", call) for index, call in enumerate(calls))


def _layers(args: Namespace) -> Iterator[Case]:
    def against_reference(step: Callable) -> None:
        actual = step()
        _compare(step(), actual, tolerance=0)
        with patch.dict(os.environ, {BACKEND_VARIABLE: "reference"}):
            _compare(actual, step(), tolerance=2 * TOLERANCE[DTYPE])

    # One count for each route.
    for tokens in args.tokens if args.tiny else [1, 1001, 16384]:
        step = layer_step(MODELS[args.model], tokens, args.rank, torch.float32)
        for case in (against_reference, _never_waits, _replays) if ON_GPU else (against_reference,):
            yield f"{case.__name__.strip('_')} at {tokens} tokens", partial(case, step)


def _never_waits(step: Callable) -> None:
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _replays(step: Callable) -> None:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    with torch.cuda.graph(graph, stream=stream):
        actual = step()
    for result in actual:
        result.fill_(torch.nan)
    graph.replay()
    _compare(actual, expected, tolerance=0)


def _huge(tiny: bool) -> Iterator[Case]:
    """Weights, and then activations, whose last elements lie past what 32 bits can index."""
    experts, side, rows = (2, 64, 9) if tiny else (256, 4096, 2**19 + 9)
    counts = [1, *[0] * (experts - 2), 3]
    weights = [seeded_nf4(Shape(experts, side, side))]
    # The float weight and the reference's fp32 copy of it take 26 GB.
    if tiny or torch.cuda.mem_get_info()[0] > 32e9:
        weights.append(float_weight(random(experts, side, side)))
    for weight in weights:
        for route, transpose in product(ONLY, (False, True)):
            yield (
                f"{weight.format.name} {route} {transpose=}",
                partial(_matmul, route, weight, counts, transpose, DTYPE),
            )

    def last_rows(run: Callable[[Backend, Tensor], Tensor]) -> None:
        x = random(rows, side)
        expected = run(Backend(), x[-5:].clone())
        _compare(run(BACKEND, x)[-5:], expected)

    factor, gains = float_weight(random(16, side, dtype=torch.float32)), random(side)
    ones = partial(torch.ones, device=DEVICE)
    for name, run in {
        "matmul": lambda on, x: on.matmul(x, factor, out_dtype=torch.float32),
        "swiglu": lambda on, x: on.swiglu(x, ones(len(x))),
        "rms_norm": lambda on, x: on.rms_norm(x, gains, 1e-6),
        "combine": lambda on, x: on.combine(x, torch.arange(len(x), dtype=torch.int32, device=DEVICE)[:, None]),
        "cross_entropy": lambda on, x: on.cross_entropy_(x, ones(len(x)).long(), LogitTransform(), 0.0),
    }.items():
        yield f"{name} of many rows", partial(last_rows, run)
