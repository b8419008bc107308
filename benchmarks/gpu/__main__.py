"""Check the Triton kernels on a GPU, then time them beside stock Transformers + PEFT and other tools.

    python -m benchmarks.gpu               # a layer against the reference, training steps, then generate
    python -m benchmarks.gpu check routes layer --seconds 1800
    python -m benchmarks.gpu --tiny        # on a CPU, in Triton's interpreter; its times mean nothing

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
from importlib.util import find_spec
from pathlib import Path
from typing import Any

STAGES = {
    "whole": "steps",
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
USUAL = ("whole", "train", "generate")
PACKAGES = {"experts4bit": "experts4bit_qlora", "axolotl": "axolotl"}
MARK = "result: "


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"any of {', '.join(STAGES)}; by default {USUAL}")
    parser.add_argument("--model", choices=["qwen3", "granite"], default="qwen3")
    parser.add_argument(
        "--sides", nargs="+", choices=SIDES, help="by default those installed; with --tiny, ours and stock"
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1024, 4096, 8192, 16384], help="a step")
    parser.add_argument("--length", type=int, default=2048, help="of the longest sequence")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--fp32-adapters", action="store_true", help="on every side; by default they are bf16")
    parser.add_argument("--no-checkpointing", action="store_true", help="on every side")
    parser.add_argument(
        "--static-cache", action="store_true", help="so that stock generate compiles, which takes minutes"
    )
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after two to warm up")
    parser.add_argument("--seconds", type=int, default=470, help="for the whole command")
    parser.add_argument("--table", type=Path, default="gpu-results.md", help="where the rates go, as Markdown")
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
    args.sides = args.sides or [x for x in SIDES if x not in PACKAGES or (not args.tiny and find_spec(PACKAGES[x]))]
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


def table(machine: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    """A row for each workload and a column for each side."""
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        if row["stage"] in COMPARED and "tokens" in row:
            parts = f" in {row['micro_batches']} micro-batches" if row.get("micro_batches", 1) > 1 else ""
            ratio = f"; ours is {row['ours_over_this']:.2f}×" if "ours_over_this" in row else ""
            rate = row.get("tokens_per_second")
            cell = f"{rate:,.0f} tok/s, {row['peak_gb']:.1f} GB{ratio}" if rate else "out of memory"
            cells.setdefault(f"`{row['stage']}`, {row['tokens']:,} tokens{parts}", {})[row["side"]] = cell
    sides = list(dict.fromkeys(row["side"] for row in rows))
    lines = [["Work", *sides], ["---"] * (len(sides) + 1)]
    lines += [[work, *(found.get(side, "not measured") for side in sides)] for work, found in cells.items()]
    notes = [", ".join(f"{name} {value}" for name, value in machine.items())]
    notes += [f"`{x['stage']}` on {x['side']} failed: {x['failed'].splitlines()[-1]}" for x in rows if "failed" in x]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "".join(f"\n\n{note}" for note in notes) + "\n"


def main(args: argparse.Namespace) -> bool:
    stages, deadline = args.stages or USUAL, time.monotonic() + args.seconds
    runs = [(stage, side) for stage in stages for side in COMPARED.get(stage, ["ours"]) if side in args.sides]
    # Our first run compiles the kernels, and training takes longer than generating.
    shares = [{"whole": 4, "train": 2}.get(stage, 1) for stage, _ in runs]
    machine, rows, ours = {}, [], {}
    for index, (stage, side) in enumerate(runs):
        print(f"== {stage}, {args.model}, {side}", flush=True)
        for row in run_side(args, stage, side, (deadline - time.monotonic()) * shares[index] / sum(shares[index:])):
            work = stage, row.get("tokens"), row.get("micro_batches")
            if "card" in row:
                machine = row | {"model": args.model}
            elif "tokens_per_second" in row and side == "ours":
                ours[work] = row["tokens_per_second"]
            elif "tokens_per_second" in row and work in ours:
                row["ours_over_this"] = ours[work] / row["tokens_per_second"]
            show(row)
            rows.append({"stage": stage, "model": args.model, "side": side} | row)
            if args.out:
                with args.out.open("a") as file:
                    print(json.dumps(rows[-1]), file=file)
        args.table.write_text(table(machine, rows), encoding="utf-8")
        if stage == "whole" and any("failed" in row for row in rows):
            break
    return any("failed" in row for row in rows)


if __name__ == "__main__":
    arguments = parse()
    if arguments.worker:
        work(arguments)
    else:
        sys.exit(main(arguments))
