"""Image and text pairs on ranks of which one has no image, against one process."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, Trainer

from hf_moe_shard import MoeTrainer
from tests import sweep
from tests.families import adapt, load, load_stock
from tests.ranks import on_ranks
from tests.runs import arguments, assert_same_run, examples, pad

IMAGE_TOKEN = 2


def collator(config):
    """The example with the image has one token for it, made of a 2 × 2 grid of patches."""
    vision, generator = config.vision_config, torch.Generator().manual_seed(0)
    if config.model_type == "gemma4":
        side = vision.pooling_kernel_size
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]
        pixels = torch.rand(1, side * side, 3 * vision.patch_size**2, generator=generator)
        image = {"pixel_values": pixels, "image_position_ids": places}
    else:
        pixels = torch.randn(4, 3 * vision.temporal_patch_size * vision.patch_size**2, generator=generator)
        image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 2, 2]])}

    def collate(rows):
        batch = pad(rows)
        is_image = batch["input_ids"] == IMAGE_TOKEN
        return batch | {"mm_token_type_ids": is_image.long()} | (image if is_image.any() else {})

    return collate


def train(path, output, lora, options=None):
    """Without `options`, by stock Trainer, and for a full fine-tune on the stock model."""
    model = (load if lora or options else load_stock)(path, auto=AutoModelForImageTextToText, **options or {})
    model.config.image_token_id, data = IMAGE_TOKEN, examples(4)
    data[1] = {"input_ids": [5, IMAGE_TOKEN, 6, 7, 8], "labels": [-100, -100, 6, 7, 8]}
    torch.manual_seed(0)
    model = adapt(model, target_parameters=[]) if lora else model
    batch = {"per_device_train_batch_size": 2 if options else 4, "gradient_accumulation_steps": 1}
    # The shrunk model leaves some mergers unused. ZeRO-3 decays those too, and one process does not.
    optimizer = {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.0}
    args = arguments(output, max_steps=2, gradient_checkpointing=True, **optimizer, **batch)
    trainer = (MoeTrainer if options else Trainer)(model, args, collator(model.config), train_dataset=data)
    trainer.train()
    model.save_pretrained(f"{output}/final")
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("repo", "engine", "lora"),
    [
        ("Qwen/Qwen3.5-35B-A3B", "zero3", True),
        ("Qwen/Qwen3-VL-30B-A3B-Instruct", "zero3", False),
        ("Qwen/Qwen3-VL-30B-A3B-Instruct", "fsdp2", False),
        ("google/gemma-4-26B-A4B", "fsdp2", False),
    ],
)
def test_one_image_among_two_ranks(tmp_path, repo, engine, lora):
    sweep.write_stock(repo, path := tmp_path / "model")
    expected = train(path, tmp_path / "one", lora)
    for logs in on_ranks(
        2, train, path, tmp_path / "two", lora, {"expert_parallel_size": 2, "engine": engine}, timeout=60
    ):
        assert_same_run(logs, tmp_path / "two", expected, tmp_path / "one")
