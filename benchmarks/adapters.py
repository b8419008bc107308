"""Time saving and loading a rank-16 adapter on the real Granite, beside stock PEFT."""

import tempfile

from peft import PeftModel

from hf_moe_shard import load_adapter

from .features import typical
from .harness import GRANITE, build_model, seconds


def measure(options, load, root):
    model = load(build_model(GRANITE, 0, options), f"{root}/adapter")
    with tempfile.TemporaryDirectory() as output:
        saving = typical(lambda trial: seconds(model.save_pretrained, f"{output}/{trial}"))
    return saving, typical(lambda _: seconds(load, build_model(GRANITE, 0, options), f"{root}/adapter"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        build_model(GRANITE, options={}).save_pretrained(f"{root}/adapter")
        for side, options, load in (("ours", {}, load_adapter), ("stock", None, PeftModel.from_pretrained)):
            print("{}: save {:.2f} s, load {:.2f} s".format(side, *measure(options, load, root)))
