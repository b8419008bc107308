"""Weights that train in 16 bits."""

from dataclasses import replace

import pytest
import torch
from transformers import Trainer

from hf_moe_shard import MoeTrainer
from tests.ranks import on_ranks
from tests.runs import OnStep, Run, assert_same_run, read_weights, train

BF16 = {"dtype": torch.bfloat16}
# A norm's weight is near 1, where bf16 has steps of 0.004 or more.
SMALL_STEPS = {"learning_rate": 4e-4, "lr_scheduler_type": "constant", "max_steps": 24, "weight_decay": 0}
NORM = "model.norm.weight"


class OwnOptimizer(MoeTrainer):
    def create_optimizer(self, *_):
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.args.learning_rate, weight_decay=0)
        return self.optimizer


@pytest.mark.parametrize("ours", [MoeTrainer, OwnOptimizer])
def test_small_steps_add_up_as_in_fp32(checkpoint, tmp_path, ours):
    start, changes = read_weights(checkpoint())[NORM], {}
    for name, options, kind in (("fp32", {}, Trainer), ("stock", BF16, Trainer), ("ours", BF16, ours)):
        train(Run(checkpoint(), tmp_path / name, options, None, SMALL_STEPS), kind)
        final = read_weights(tmp_path / name / "final")[NORM]
        changes[name] = final.float() - start.to(final.dtype)
    assert final.dtype == torch.bfloat16
    assert not changes["stock"].any()
    assert torch.cosine_similarity(changes["ours"], changes["fp32"], dim=0) > 0.85


@pytest.mark.parametrize("world", [1, 2])
def test_resuming_is_exact(checkpoint, tmp_path, world):
    options = BF16 | ({"expert_parallel_size": 2, "engine": "fsdp2"} if world > 1 else {})
    run = Run(
        checkpoint(), tmp_path / "whole", options, None, {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    )
    resumed = replace(run, output=tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    expected = on_ranks(world, train, run)[0]
    assert_same_run(on_ranks(world, train, resumed)[0], resumed.output, expected, run.output, tolerance=0)
    state = torch.load(tmp_path / "whole/checkpoint-2/optimizer.pt")["state"]
    assert all(own["master"].dtype == torch.float32 for own in state.values())


def test_a_weight_that_a_callback_changes_stays_changed(checkpoint, tmp_path):
    trainer = Run(checkpoint(), tmp_path, BF16, None).trainer()
    weight = trainer.model.get_parameter(NORM)
    trainer.add_callback(OnStep(lambda step: step == 1 and weight.data.fill_(3)))
    trainer.train()
    assert (weight > 2.9).all()


def test_an_old_copy_does_not_roll_back_what_trained_since_in_fp32(checkpoint, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 4}
    train(Run(checkpoint(), tmp_path / "narrow", BF16, None, saving))
    wide = Run(checkpoint(), tmp_path / "wide", {}, None, saving, str(tmp_path / "narrow/checkpoint-1"))
    expected = train(wide)
    sharded = Run(
        checkpoint(),
        tmp_path / "sharded",
        {"expert_parallel_size": 2},
        None,
        saving,
        str(tmp_path / "wide/checkpoint-3"),
    )
    assert_same_run(on_ranks(2, train, sharded)[0], sharded.output, expected, wide.output)
