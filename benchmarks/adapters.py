"""Time saving and loading a rank-16 adapter on the real Granite beside stock PEFT, and measure a merge's memory."""

import gc
import os
import statistics
import tempfile
from collections import defaultdict

from peft import PeftModel

from hf_moe_shard import load_adapter

from .harness import GRANITE, apart, build_model, peak_gb, seconds

SIDES = {"ours": ({}, load_adapter), "stock": (None, PeftModel.from_pretrained)}


def settled(function, *arguments):
    gc.collect()
    os.sync()
    return seconds(function, *arguments)


def times(root, trials=9):
    """The sides take turns, so that a busy host slows both."""
    adapter, found = f"{root}/adapter", defaultdict(list)
    build_model(GRANITE, options={}).save_pretrained(adapter)
    models = {side: load(build_model(GRANITE, 0, options), adapter) for side, (options, load) in SIDES.items()}
    for trial in range(trials):
        for side, (options, load) in SIDES.items():
            found[f"save, {side}"].append(settled(models[side].save_pretrained, f"{root}/{side}{trial}"))
            found[f"load, {side}"].append(settled(load, build_model(GRANITE, 0, options), adapter))
    return {name: statistics.median(values) for name, values in sorted(found.items())}


def merge_peak(root):
    before = peak_gb()
    load_adapter(build_model(GRANITE, 0, {}), f"{root}/adapter").merge_and_unload()
    return peak_gb() - before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for name, median in apart(times, root).items():
            print(f"{name:12}{median:.2f} s")
        print(f"merge_and_unload, loading included, adds {apart(merge_peak, root):.2f} GB to the imports")
