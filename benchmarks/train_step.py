"""Time whole training steps on Granite beside stock Transformers + PEFT, without checkpointing."""

import argparse

from .harness import GRANITE, apart, build_model, peak_gb, step_seconds, text_batches

SIDES = {
    "stock-fp32": {"dtype": "float32"},
    "stock-fp32-eager": {"dtype": "float32", "experts_implementation": "eager"},
    "stock-bf16": {"dtype": "bfloat16"},
    "nf4": {"dtype": "bfloat16", "options": {"expert_format": "nf4"}},
    "float": {"dtype": "bfloat16", "options": {}},
}


def measure(side, batch, length, steps):
    batches = [{"input_ids": ids, "labels": ids} for ids in text_batches(steps + 1, batch, length)]
    return batch * length / step_seconds(build_model(GRANITE, **SIDES[side]), batches), peak_gb()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=list(SIDES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    args = parser.parse_args()
    for batch in args.batches:
        print(f"{batch} x {args.length} tokens")
        best_stock = None
        for side in args.sides:
            result = apart(measure, side, batch, args.length, args.steps)
            if isinstance(result, str):
                print(f"  {side:18}{result}", flush=True)
                continue
            speed, peak = result
            line = f"  {side:18}{speed:7.1f} tok/s {peak:6.2f} GB"
            if side.startswith("stock"):
                best_stock = max(best_stock or (0, 0), (speed, peak))
            elif best_stock:
                line += f"  {speed / best_stock[0]:.2f}x the speed, {peak / best_stock[1]:.2f}x the memory"
            print(line, flush=True)


if __name__ == "__main__":
    main()
