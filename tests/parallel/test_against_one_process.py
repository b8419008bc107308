"""Training on real ranks gives what stock Trainer gives on one process."""

import os
from dataclasses import replace

import pytest
import torch
from transformers import Trainer

from hf_moe_shard.parallel import zero3
from tests.ranks import on_ranks
from tests.runs import Run, assert_same_run, read_weights, train

NF4 = {"expert_format": "nf4", "dense_format": "nf4"}
# One step of plain descent at rate one saves the raw gradient, as the change in each weight.
RAW_GRADIENT = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1, "max_grad_norm": 0, "weight_decay": 0}


def compare(tmp_path, run, world, args=None, **placement):
    expected = train(replace(run, output=tmp_path / "one"), Trainer)
    spread = replace(run, output=tmp_path / "many", options=run.options | placement, args=run.args | (args or {}))
    for logs in on_ranks(world, train, spread):
        assert_same_run(logs, spread.output, expected, tmp_path / "one")
    return logs


LAYOUTS = [("zero3", 2, 1), ("zero3", 1, 2), ("zero3", 2, 2), ("zero3", 4, 1), ("fsdp2", 2, 2), ("fsdp2", 2, 1)]


@pytest.mark.parametrize(("engine", "experts", "data"), LAYOUTS)
@pytest.mark.parametrize("args", [{"gradient_checkpointing": True}, RAW_GRADIENT], ids=["adamw", "raw-gradient"])
def test_lora(checkpoint, tmp_path, engine, experts, data, args):
    """Six experts do not split evenly over four ranks, and the model has a dense layer and shared experts."""
    run = Run(checkpoint("qwen2_moe"), "", NF4, {"target_modules": "all-linear", "target_router": True}, args)
    logs = compare(tmp_path, run, experts * data, expert_parallel_size=experts, engine=engine)
    assert logs[0]["grad_norm"] > 0.5, "clipping never acted"


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_full_fine_tuning(checkpoint, tmp_path, engine, family):
    """Granite ties its embeddings; gpt-oss has transposed experts with biases."""
    compare(tmp_path, Run(checkpoint(family), "", lora=None), 4, expert_parallel_size=2, engine=engine)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_a_whole_layer_and_an_adapted_head(checkpoint, tmp_path, engine):
    lora = {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}
    run = Run(checkpoint(), "", NF4, lora, {"gradient_checkpointing": True})
    compare(tmp_path, run, 2, expert_parallel_size=2, engine=engine, whole_layers=[0])


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_experts_only_with_ranks_that_have_no_labels(checkpoint, tmp_path, engine):
    run = Run(checkpoint(), "", NF4, {"target_modules": []}, {"train_sampling_strategy": "sequential"})
    compare(tmp_path, replace(run, unlabelled=(2, 3, 4, 5, 6, 7)), 2, expert_parallel_size=2, engine=engine)


def test_zero3_with_the_reduce_scatter_that_gpus_take(checkpoint, tmp_path):
    config = zero3.default_config()
    config["zero_optimization"]["reduce_scatter"] = True
    run = Run(checkpoint(), "", NF4, args=RAW_GRADIENT)
    compare(tmp_path, run, 4, args={"deepspeed": config}, expert_parallel_size=2)


def test_deepspeed_is_told_the_card_that_a_rank_can_see(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr("deepspeed.init_distributed", lambda *args, **options: None)
    zero3.start(torch.device("cuda", 0))
    assert os.environ["LOCAL_RANK"] == "0"


def test_plain_ddp(checkpoint, tmp_path):
    compare(tmp_path, Run(checkpoint(), "", NF4), 2)


def save_from_the_first_rank(run):
    trainer = run.trainer()
    if trainer.is_world_process_zero():
        trainer.save_model()


def test_under_ddp_one_rank_can_save_alone(checkpoint, tmp_path):
    on_ranks(2, save_from_the_first_rank, Run(checkpoint(), tmp_path), timeout=60)
    assert read_weights(tmp_path)


@pytest.mark.parametrize(
    "args",
    [
        {
            "deepspeed": {
                "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
                "train_batch_size": "auto",
                "train_micro_batch_size_per_gpu": "auto",
                "gradient_accumulation_steps": "auto",
            }
        },
        {"fsdp": True},
    ],
    ids=["deepspeed", "fsdp"],
)
@pytest.mark.parametrize("experts", [1, 2])
def test_an_engine_named_in_the_arguments_after_loading(checkpoint, tmp_path, args, experts):
    compare(tmp_path, Run(checkpoint(), "", NF4), 2, args=args, expert_parallel_size=experts)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_bf16_keeps_adapters_in_fp32(checkpoint, tmp_path, engine):
    """Each tensor's gradient is one process's, but for bf16's rounding of sums that are taken in another order."""
    run = Run(checkpoint(num_experts_per_tok=6), tmp_path / "one", NF4 | {"dtype": torch.bfloat16}, args=RAW_GRADIENT)
    run.model().save_pretrained(tmp_path / "start")
    train(run, Trainer)
    options = run.options | {"expert_parallel_size": 2, "engine": engine}
    on_ranks(2, train, replace(run, output=tmp_path / "many", options=options))
    start, one, many = (read_weights(tmp_path / name) for name in ("start", "one/final", "many/final"))
    assert max((many[name] - one[name]).norm() / (one[name] - start[name]).norm() for name in start) < 0.05
    for weight in many.values():
        assert weight.dtype == torch.float32
        assert not torch.equal(weight, weight.bfloat16().float())
