"""Write a release's saved files: `python -m tests.released.write tests/released/VERSION`, on that release."""

import os
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification

from tests.families import adapt, batch, load, logits_of, write_checkpoint
from tests.runs import Run, train

TINY = {"num_hidden_layers": 1, "hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 3, "head_dim": 8}


def run_on(base, output, **changes):
    args = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    return Run(base, output, lora={"r": 1, "target_modules": ["q_proj"]}, args=args, **changes)


def classifier_on(base):
    return load(base, auto=AutoModelForSequenceClassification, pooling="mean", num_labels=3)


@torch.no_grad()
def scores_of(classifier):
    return classifier.eval()(**batch() | {"labels": None}).logits


def write(scratch):
    """Into the current folder, so that the files name no other."""
    base = write_checkpoint(scratch / "base", "qwen3_moe", **TINY)
    load(base, expert_format="nf4", dense_format="nf4", nf4_block_size=32).save_pretrained("packed")
    classifier = adapt(classifier_on("packed"), r=1)
    classifier.save_pretrained("classifier")
    train(run_on("packed", scratch / "run"))
    os.renames(scratch / "run/checkpoint-2", "checkpoint-2")
    os.renames(scratch / "run/final", "adapter")
    save_file(
        {"logits": logits_of(load("packed"))[0, :4].clone(), "scores": scores_of(classifier)}, "outputs.safetensors"
    )
    for pattern in ("*/README.md", "*/routing.svg", "*/training_args.bin", "*/rng_state.pth"):
        for path in Path().glob(pattern):
            path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write(Path(folder))
