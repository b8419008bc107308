import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from hf_moe_shard import MoeTrainer
from hf_moe_shard.parallel import collecting
from tests.ranks import on_ranks
from tests.runs import Run, assert_same_run, read_weights, train

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


def placed(run, output, experts, engine, **changes):
    return replace(
        run, output=output, options=run.options | {"expert_parallel_size": experts, "engine": engine}, **changes
    )


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
def test_a_run_moves_between_layouts(checkpoint, tmp_path, lora):
    """One step each on one process, ZeRO-3 with an uneven split, FSDP2, and one process again."""
    options = {} if lora is None else {"expert_format": "nf4"}
    run = Run(checkpoint(), tmp_path / "whole", options, lora, SAVING | {"save_steps": 1})
    expected = train(run)
    first = placed(run, tmp_path / "a", 4, "zero3", resume=str(tmp_path / "whole/checkpoint-1"))
    second = placed(run, tmp_path / "b", 2, "fsdp2", resume=str(tmp_path / "a/checkpoint-2"))
    third = replace(run, output=tmp_path / "c", resume=str(tmp_path / "b/checkpoint-3"))
    assert_same_run(on_ranks(4, train, first)[0], first.output, expected, run.output)
    assert_same_run(on_ranks(2, train, second)[0], second.output, expected, run.output)
    assert_same_run(train(third, MoeTrainer if lora is None else Trainer), third.output, expected, run.output)
    if lora is not None:
        assert all("lora_" in key for key in read_weights(tmp_path / "a/checkpoint-2"))


class DiesWhileSaving(MoeTrainer):
    def _save_rng_state(self, output_dir):
        if self.state.global_step == 4:
            os._exit(9)
        super()._save_rng_state(output_dir)


def test_a_kill_during_a_save_leaves_the_last_checkpoint(checkpoint, tmp_path):
    """Full fine-tuning in bf16 with dropout, so the fp32 master weights and the random state must come back too."""
    options = {"dtype": torch.bfloat16}
    run = Run(checkpoint(attention_dropout=0.1), "", options, None, SAVING | {"save_total_limit": 1})
    whole, broken = (placed(run, tmp_path / name, 2, "zero3") for name in ("whole", "broken"))
    expected = on_ranks(2, train, whole)[0]

    assert on_ranks(2, train, broken, DiesWhileSaving, may_fail=True) == [None, None]
    assert [path.name for path in broken.output.glob("checkpoint-*")] == ["checkpoint-2"]
    logs = on_ranks(2, train, replace(broken, resume=True))[0]
    assert_same_run(logs, broken.output, expected, whole.output, tolerance=0)
    assert sorted(path.name for path in broken.output.iterdir() if path.is_dir()) == ["checkpoint-4", "final"]


class ExpertsOnly(Run):
    def model(self):
        model = super().model()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("experts" in name)
        return model


def test_frozen_weights_stay_out_of_checkpoints(checkpoint, tmp_path):
    run = ExpertsOnly(checkpoint(), tmp_path / "whole", lora=None, args=SAVING)
    expected = train(run)
    assert all("experts" in key for key in load_file(tmp_path / "whole/checkpoint-2/trained.safetensors"))
    resumed = replace(run, output=tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    assert_same_run(train(resumed), resumed.output, expected, run.output, tolerance=0)


def test_a_resume_that_would_not_be_exact_is_refused(checkpoint, tmp_path):
    run = Run(checkpoint(), tmp_path, args=SAVING)
    train(run)
    shutil.rmtree(tmp_path / "checkpoint-4")
    with pytest.raises(ValueError, match=r"examples per step \(8, now 4\)"):
        train(replace(run, resume=True, args=SAVING | {"gradient_accumulation_steps": 1}))
    for change, message in (
        ({"seed": 1}, r"seed \(42, now 1\)"),
        ({"optim": "sgd"}, "not of 'sgd'"),
        ({"train_sampling_strategy": "sequential"}, r"train_sampling_strategy \(random, now sequential\)"),
        ({"dataloader_drop_last": True}, "dataloader_drop_last"),
    ):
        with pytest.raises(ValueError, match=message):
            train(replace(run, resume=True, args=SAVING | change))
    with pytest.raises(ValueError, match=r"scale of .* the adapter has 2\.0, the model has 4\.0"):
        train(replace(run, resume=True, lora={"lora_alpha": 16}))
    (tmp_path / "checkpoint-2/optimizer.pt").unlink()
    with pytest.raises(ValueError, match=r"no optimizer\.pt"):
        train(replace(run, resume=True))


@pytest.mark.parametrize("world", [1, 2])
def test_a_resumed_run_follows_its_own_rate_and_keeps_the_steps_it_abandons(checkpoint, tmp_path, world):
    run = Run(checkpoint(), tmp_path, args=SAVING)
    train(run)
    changes = {"learning_rate": 1e-4, "weight_decay": 0.3, "max_steps": 3}
    again = placed(run, tmp_path, world, "auto", resume=str(tmp_path / "checkpoint-2"), args=SAVING | changes)
    assert on_ranks(world, train, again)[0][-1]["learning_rate"] == pytest.approx(1e-4 / 3)
    assert torch.load(tmp_path / "checkpoint-3/optimizer.pt")["param_groups"][0]["weight_decay"] == 0.3
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert (tmp_path / "_earlier-run-1/checkpoint-4").is_dir()


@pytest.mark.parametrize(("world", "engine"), [(1, "auto"), (2, "zero3"), (2, "fsdp2")])
def test_a_run_that_diverges_stops_with_a_finite_checkpoint(checkpoint, tmp_path, world, engine):
    args = SAVING | {"save_steps": 1, "save_total_limit": 1, "learning_rate": 1e30}
    errors = on_ranks(world, train, placed(Run(checkpoint(), "", args=args), tmp_path, world, engine), may_fail=True)
    assert all("are not finite" in str(error) for error in errors)
    (kept,) = tmp_path.glob("checkpoint-*")
    assert all(tensor.isfinite().all() for tensor in read_weights(kept).values())


def save_onto_a_full_disk(run):
    def full(*_):
        raise OSError(28, "No space left on device")

    collecting.IN_MEMORY_BYTES, os.posix_fallocate = 0, full
    run.model().save_pretrained(run.output)


def test_a_full_disk_while_gathering_fails_on_every_rank(checkpoint, tmp_path):
    run = placed(Run(checkpoint(), ""), tmp_path, 2, "auto")
    assert all("No space" in str(error) for error in on_ranks(2, save_onto_a_full_disk, run, may_fail=True, timeout=60))


class OneCycle(MoeTrainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, self.args.learning_rate, 8)


def test_a_scheduler_that_cycles_the_betas_and_a_best_checkpoint_that_moves(checkpoint, tmp_path):
    args = SAVING | {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "greater_is_better": True,
    }
    run = Run(checkpoint(), tmp_path / "run", args=args)
    expected, final = train(run, OneCycle), shutil.copytree(run.output / "final", tmp_path / "first/final")
    again = replace(run, resume=str(shutil.copytree(run.output / "checkpoint-2", tmp_path / "copy")))
    assert_same_run(train(again, OneCycle), run.output, expected, final.parent, tolerance=0)
    with pytest.raises(ValueError, match="OneCycleLR can resume only"):
        train(replace(again, args=args | {"learning_rate": 1e-5}), OneCycle)
