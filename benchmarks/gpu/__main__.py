"""Check the Triton kernels on a GPU, then time them beside stock Transformers + PEFT and other tools.

    python -m benchmarks.gpu check routes layer
    python -m benchmarks.gpu train --sides ours stock
    python -m benchmarks.gpu --tiny        # every stage on a CPU, in Triton's interpreter; its times mean nothing

It needs no network. Each stage, and each side of a comparison, runs in a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

STAGES = {
    "check": "checks",
    "routes": "layer",
    "tiles": "layer",
    "layer": "layer",
    "cold": "steps",
    "train": "steps",
    "cap": "steps",
    "profile": "steps",
    "generate": "steps",
}
SIDES = ("ours", "stock", "experts4bit", "axolotl")
COMPARED = {"train": SIDES, "generate": SIDES[:2]}
MARK = "result: "


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"any of {', '.join(STAGES)}; by default all")
    parser.add_argument("--model", choices=["qwen3", "granite"], default="qwen3")
    parser.add_argument("--sides", nargs="+", choices=SIDES, help="by default all; with --tiny, ours and stock")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1024, 4096, 8192, 16384], help="a step")
    parser.add_argument("--length", type=int, default=2048, help="of the longest sequence")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--fp32-adapters", action="store_true", help="on every side; by default they are bf16")
    parser.add_argument("--no-checkpointing", action="store_true", help="on every side")
    parser.add_argument("--static-cache", action="store_true", help="so that generate compiles and uses CUDA graphs")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after two to warm up")
    parser.add_argument("--seconds", type=int, default=540, help="allowed to each stage, shared among its sides")
    parser.add_argument("--out", type=Path, help="a file to add each result to, as a line of JSON")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"unknown stage {', '.join(unknown)}; choose from {', '.join(STAGES)}")
    if args.tiny:
        args.model, args.tokens, args.length, args.steps = "tiny", [12], 12, 1
    if any(tokens % min(tokens, args.length) for tokens in args.tokens):
        parser.error("--tokens above --length must be multiples of it")
    args.sides = args.sides or SIDES[: 2 if args.tiny else None]
    return args


def work(args: argparse.Namespace) -> None:
    stage, args.side = args.worker
    machine = import_module("benchmarks.gpu.machine")
    if not (args.tiny or machine.ON_GPU):
        sys.exit("There is no CUDA device here; --tiny runs without one.")
    print(MARK + json.dumps(machine.describe()), flush=True)
    for row in getattr(import_module(f"benchmarks.gpu.{STAGES[stage]}"), stage)(args):
        print(MARK + json.dumps(row), flush=True)


def run_side(args: argparse.Namespace, stage: str, side: str, seconds: float) -> list[dict[str, Any]]:
    """What a side measured before it failed or ran out of time is kept."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    if args.tiny:
        environment |= {"TRITON_INTERPRET": "1", "HF_MOE_SHARD_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--worker", stage, side]
    with tempfile.TemporaryDirectory() as cache:
        if stage == "cold":
            environment["TRITON_CACHE_DIR"] = cache
        try:
            done = subprocess.run(command, env=environment, capture_output=True, timeout=seconds, check=False)
            output, failure = done.stdout, done.returncode and f"exit {done.returncode}: {done.stderr.decode()[-1500:]}"
        except subprocess.TimeoutExpired as late:
            output, failure = late.stdout or b"", f"not finished in {seconds:.0f} s"
    rows = [json.loads(line.removeprefix(MARK)) for line in output.decode().splitlines() if line.startswith(MARK)]
    return rows + ([{"failed": failure}] if failure else [])


def show(row: dict[str, Any]) -> None:
    print("  ".join(f"{k}={f'{v:.5g}' if isinstance(v, float) else v}" for k, v in row.items()), flush=True)


def main(args: argparse.Namespace) -> bool:
    failed, machine = False, None
    for stage in args.stages or STAGES:
        sides = [side for side in COMPARED[stage] if side in args.sides] if stage in COMPARED else ["ours"]
        deadline, ours = time.monotonic() + args.seconds, {}
        for index, side in enumerate(sides):
            print(f"== {stage}, {args.model}, {side}", flush=True)
            for row in run_side(args, stage, side, (deadline - time.monotonic()) / (len(sides) - index)):
                if row == machine:
                    continue
                machine = row if "card" in row else machine
                failed |= "failed" in row
                if "tokens_per_second" in row and side == "ours":
                    ours[row["tokens"]] = row["tokens_per_second"]
                elif "tokens_per_second" in row and row["tokens"] in ours:
                    row["ours_over_this"] = ours[row["tokens"]] / row["tokens_per_second"]
                show(row)
                if args.out:
                    with args.out.open("a") as file:
                        print(json.dumps({"stage": stage, "model": args.model, "side": side} | row), file=file)
    return failed


if __name__ == "__main__":
    arguments = parse()
    if arguments.worker:
        work(arguments)
    else:
        sys.exit(main(arguments))
