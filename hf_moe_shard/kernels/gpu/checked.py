"""The Triton backend, using a kernel only after it has given the reference's result on this kind of card."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton.testing
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from ...formats import Weight
from ..reference import Backend
from . import TritonBackend
from .cases import Cases, sample_of
from .matmul import Arguments
from .routes import THRESHOLDS_VARIABLE, routes_for

TIMED_ROWS = [1 << power for power in range(12)]
"""Rows per expert. A product takes the route that was fastest at the next of these."""
_HOST, _REFERENCE, _MOST_FEW = torch.device("cpu"), Backend(), 16


class CheckedBackend(TritonBackend):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.forced, self.verdicts = device, bool(os.environ.get(THRESHOLDS_VARIABLE)), dict[tuple, Any]()
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.build = hashlib.sha256(repr((card, torch.__version__, triton.__version__, sources)).encode())
        for name in vars(Cases).keys() & vars(TritonBackend).keys() - {"__init__"}:
            if callable(op := getattr(self, name)):
                setattr(self, name, partial(self._run, name, op))

    def _run(self, name: str, op: Callable, first: Any, *rest: Any) -> Any:
        kind = (first.format, first.shape[0] > 1, *rest) if name == "decode" else (first.dtype, first.shape[1])
        key = name, kind, *[getattr(x, "dtype", None) for x in rest]
        verdict = self.verdicts.get(key) or self._judge(key, partial(self._try_op, name, op, first, *rest))
        return (getattr(_REFERENCE, name) if verdict["wrong"] else op)(first, *rest)

    def route_for(self, call: Arguments, weight: Weight) -> str:
        types = [x is not None and x.dtype for x in (*call[:7], weight.data)]
        key = "matmul", weight.format, weight.shape, weight.data.stride(), call.transpose, *types
        verdict = self.verdicts.get(key) or self._judge(key, partial(self._try_routes, call, weight))
        if self.forced and (route := super().route_for(call, weight)) not in verdict["wrong"]:
            return route
        return verdict["fastest"][min(((call.out.shape[0] - 1) // call.experts).bit_length(), len(TIMED_ROWS) - 1)]

    def _judge(self, key: tuple, examine: Callable[[], dict]) -> dict:
        """Verdicts are kept beside Triton's compiled kernels."""
        (digest := self.build.copy()).update(repr(key).encode())
        cache, name = get_cache_manager(digest.hexdigest()), "hf_moe_shard.json"
        try:
            verdict = json.loads(Path(cache.get_file(name) or "").read_text())
        except (OSError, ValueError):
            torch.get_device_module(self.device).synchronize(self.device)
            # A new thread has none of the caller's autocast, default device or checkpointing hooks.
            with ThreadPoolExecutor(1) as thread:
                verdict = thread.submit(torch.no_grad()(examine)).result()
            cache.put(json.dumps(verdict), name, binary=False)
        if verdict["wrong"]:
            logging.getLogger(__name__).warning(
                f"On this card, {' and '.join(verdict['wrong'])} gave wrong results for {key[:2]}, "
                "so a route that is right, and may be slower, runs instead. Please report this."
            )
        self.verdicts[key] = verdict
        return verdict

    def _try_op(self, name: str, op: Callable, *real: Any) -> dict:
        def results(run: Callable, device: torch.device) -> list[Tensor]:
            found = run(*(case := getattr(Cases(device), name)(*real)))
            return [found, case[0]] if name.endswith("_") else [found] if isinstance(found, Tensor) else list(found)

        def right(run: Callable) -> bool:
            return all(map(_agrees, results(run, self.device), expected))

        expected = results(plain := getattr(_REFERENCE, name), _HOST)
        if right(op):
            return {"wrong": []}
        _demand(right(plain), name)
        return {"wrong": [f"the {name} kernel"]}

    def _try_routes(self, call: Arguments, weight: Weight) -> dict:
        weight, routes = sample_of(weight, call.offsets), routes_for(weight)
        experts, spread = weight.shape.experts, float(weight.expert(0).decode().std().clamp(min=1e-3))

        def right(route: str) -> bool:
            # An expert with several tiles of rows, some with none, and one with a single row.
            counts = [3 if route == "few" else 131, *[0] * (experts - 2), 1][:experts]
            ours, theirs = (Cases(device).matmul(call, weight, counts, spread) for device in (self.device, _HOST))
            expected = _REFERENCE.multiply(theirs._replace(out_dtype=torch.float32))
            return _agrees(self.multiply(ours, call.scale, route), expected * call.scale)

        def fastest(rows: int) -> str:
            if len(candidates := [route for route in usable if route != "few" or rows <= _MOST_FEW]) < 2:
                return [*candidates, "plain"][0]
            case = Cases(self.device).matmul(call, weight, [rows] * experts, spread)
            return min(
                candidates, key=lambda route: milliseconds(partial(self.multiply, case, call.scale, route), self.device)
            )

        usable = list(filter(right, routes))
        _demand(bool(usable) or right("plain"), f"a product with a {weight.format.name} weight")
        return {"wrong": [route for route in routes if route not in usable], "fastest": list(map(fastest, TIMED_ROWS))}


def milliseconds(work: Callable[[], Any], device: torch.device) -> float:
    with torch.cuda.device(device):
        return triton.testing.do_bench(work, warmup=1, rep=3, return_mode="median")


def _agrees(found: Tensor, expected: Tensor) -> bool:
    share = 0 if not found.is_floating_point() else 2e-2 if found.dtype == torch.bfloat16 else 3e-3
    error = (found.cpu().float() - expected.float()).abs().max()
    found.fill_(77)  # its memory is used again, and must not hold the answer for a kernel that writes nothing
    return bool(error <= share * expected.abs().max())


def _demand(right: bool, what: str) -> None:
    if not right:
        raise RuntimeError(
            f"Neither our kernels nor PyTorch's give the CPU's result for {what} on this card. "
            "Either the weight is not finite, or the card or its driver is faulty."
        )
