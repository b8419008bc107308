"""Memory, inference, awkward routing and refusals, on real ranks."""

import ctypes
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer
from trl import SFTConfig, SFTTrainer

from hf_moe_shard import MoeTrainer, MoeTrainerMixin, load_adapter
from hf_moe_shard.models.checkpoints import entries
from hf_moe_shard.models.structure import experts_of, layers_of
from hf_moe_shard.parallel import collecting, local_shape, resident
from tests.families import adapt, batch, load, logits_of, tiny_tokenizer
from tests.ranks import RankError, on_ranks, peak_growth_of
from tests.runs import OnStep, Run, arguments, assert_same_run, examples, first_routing, train

NF4 = {"expert_format": "nf4"}
M_MMAP_THRESHOLD = -3


def resident_bytes(model):
    return sum(resident(parameter).nbytes for parameter in model.parameters())


def measure_memory(run):
    read, reader = [], entries._read
    entries._read = lambda *where: read.append(reader(*where)) or read[-1]
    collectives, gather = [], dist.all_gather_into_tensor
    dist.all_gather_into_tensor = lambda *args, **kwargs: collectives.append(1) or gather(*args, **kwargs)
    # A base without a name has one expert read again by each rank, as its sample.
    model = load(run.path, base_id="user/base", **run.options)
    figures = {"read": sum(tensor.nbytes for tensor in read), "loaded": resident_bytes(model)}
    adapt(model)
    figures["gathers"] = len(collectives)

    trainer, whole_at_once = run.trainer(), []
    layers = list(layers_of(trainer.model).values())

    def count_whole(choices):
        # Under ZeRO-3, reaching for a parameter by name would gather it.
        weights = [list(layer.mlp.experts.get_base_layer().parameters())[-1] for layer in layers]
        whole_at_once.append(sum(type(w) is torch.nn.Parameter and w.shape == local_shape(w) for w in weights))

    for layer in layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: count_whole(inputs))
    logits_of(trainer.model)
    trainer.train()
    logits_of(trainer.model)
    count_whole(None)
    return figures | {"trained": resident_bytes(trainer.model), "whole": whole_at_once}


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_each_rank_holds_its_share_and_one_layer(checkpoint, tmp_path, engine):
    path = checkpoint(num_hidden_layers=6, num_experts=8)
    run = Run(path, tmp_path, NF4 | {"expert_parallel_size": 2, "engine": engine})
    base = load(path, **NF4)
    totals = {
        "read": resident_bytes(load(path)),
        "loaded": resident_bytes(base),
        "trained": resident_bytes(adapt(base)),
    }
    for figures in on_ranks(4, measure_memory, run):
        assert {key: figures[key] for key in totals} == pytest.approx({k: n / 4 for k, n in totals.items()}, rel=0.05)
        assert figures["gathers"] == 0
        assert 1 <= max(figures["whole"]) <= 2, str(figures["whole"])
        assert figures["whole"][-1] == 0


def peak_growth(warm_up, run):
    """From before loading to the end of training, in bytes. A tiny run first loads the libraries and kernels."""
    # Otherwise the allocator keeps what is freed, and the figure says little about the model.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    warm_up.trainer().train()
    return peak_growth_of(lambda: run.trainer().train())[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_a_ranks_peak_is_its_share_plus_a_few_layers(checkpoint, tmp_path, engine):
    layers = 24
    path = checkpoint(hidden_size=128, moe_intermediate_size=512, num_experts=16, num_hidden_layers=layers)
    options = {"expert_parallel_size": 2, "engine": engine}
    # ZeRO-3 starts to prefetch in the third step.
    args = {"gradient_checkpointing": True, "max_steps": 3, "gradient_accumulation_steps": 1}
    run = Run(path, tmp_path, options, {"r": 1}, args)
    total = Path(path, "model.safetensors").stat().st_size
    for growth in on_ranks(4, peak_growth, replace(run, path=checkpoint()), run):
        print(f"peak: a quarter of the model and {(growth - total / 4) / (total / layers):.1f} layers")
        assert total / 4 <= growth <= total / 4 + 5 * total / layers


def infer(run, adapter, rank=None):
    """Each rank has its own prompt and its own length."""
    model = load_adapter(load(run.path, **run.options), adapter)
    rank = dist.get_rank() if rank is None else rank
    prompt = batch(1, 4 + rank, seed=rank)["input_ids"]
    tokens = [model.generate(prompt, max_new_tokens=2 + 2 * rank, do_sample=False, use_cache=c) for c in (True, False)]
    return tokens, logits_of(model)


def test_generate_with_different_prompts_and_lengths(checkpoint, tmp_path):
    run = Run(checkpoint(), tmp_path, NF4)
    run.model().save_pretrained(tmp_path)
    for rank, result in enumerate(
        on_ranks(4, infer, replace(run, options=NF4 | {"expert_parallel_size": 2}), tmp_path)
    ):
        torch.testing.assert_close(result, infer(run, tmp_path, rank))


def evaluate_around_training(run):
    trainer = run.trainer()
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    prompt = batch(1, 5)["input_ids"]
    steps = 3 + (dist.get_rank() if dist.is_initialized() else 0)
    tokens = trainer.model.generate(prompt, max_new_tokens=steps, do_sample=False)[0, :8].tolist()
    return before, trainer.evaluate()["eval_loss"], tokens, trainer.state.log_history[0]


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_evaluation_and_routing_statistics(checkpoint, tmp_path, engine):
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best |= {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    best |= {"train_sampling_strategy": "sequential"}
    run = Run(checkpoint(), tmp_path / "one", NF4, args=best | {"per_device_eval_batch_size": 8})
    expected = evaluate_around_training(run)
    spread = Run(run.path, tmp_path / "two", NF4 | {"expert_parallel_size": 2, "engine": engine})
    spread.args = best | {"per_device_eval_batch_size": 4}
    by_rank = first_routing(run).view(-1, 2, 3).sum(2)
    for before, after, tokens, log in on_ranks(2, evaluate_around_training, spread):
        assert (before, after) == pytest.approx(expected[:2], abs=1e-5)
        assert tokens == expected[2]
        assert log["expert_load"] == expected[3]["expert_load"]
        assert log["rank_load"] == by_rank.sum(0).tolist()
        assert log["rank_imbalance"] == pytest.approx((by_rank.amax(1) / by_rank.mean(1)).mean().item(), abs=1e-3)


def exchange_gradients(path, experts, rank=None):
    """Rank 1 has no tokens, and no token chooses the experts of rank 2."""
    layer = next(iter(experts_of(load(path, expert_parallel_size=experts)).values()))
    torch.manual_seed(0)
    tokens, weights, choices = torch.randn(9, 64), torch.rand(9, 2), torch.rand(9, 4).topk(2).indices
    own = slice(None) if experts == 1 else [slice(0, 4), slice(0, 0), slice(4, 9)][dist.get_rank()]
    tokens, weights = tokens[own].requires_grad_(), weights[own].requires_grad_()
    out = layer(tokens, choices[own], weights)
    out.square().sum().backward()
    sent = layer.exchange.bytes_sent if layer.exchange else choices
    return out.detach(), tokens.grad, weights.grad, layer.down_proj.grad, sent


def test_an_empty_rank_and_a_rank_that_gets_nothing(checkpoint):
    *expected, choices = exchange_gradients(checkpoint(), 1)
    *parts, sent = zip(*on_ranks(3, exchange_gradients, checkpoint(), 3), strict=True)
    torch.testing.assert_close([torch.cat(part) for part in parts], expected)
    # A token is dispatched once to a rank, even for two of its experts: out with 2 ids and 2 weights, back, and again.
    homes = [0] * 4 + [2] * 5
    trips = sum(
        len({expert // 2 for expert in row} - {home}) for row, home in zip(choices.tolist(), homes, strict=True)
    )
    assert sum(sent) == trips * 4 * (4 * 64 + 2 + 2 + 2)


def train_on_poisoned_memory(run):
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    return train(run)


def test_fresh_buffers_full_of_nan(checkpoint, tmp_path):
    run = Run(checkpoint(), tmp_path, NF4 | {"expert_parallel_size": 2})
    logs = on_ranks(2, train_on_poisoned_memory, run)[0]
    assert torch.tensor([[entry["loss"], entry["grad_norm"]] for entry in logs]).isfinite().all()


class ShardedSFT(MoeTrainerMixin, SFTTrainer):
    pass


class KeepsOwnHead(ShardedSFT):
    use_chunked_loss = False


def train_sft(run, kind):
    from datasets import Dataset

    data = Dataset.from_list([{"input_ids": row["input_ids"]} for row in examples()])
    args = arguments(run.output, SFTConfig, router_aux_loss_coef=0.0, **run.args)
    trainer = kind(run.model(), args, train_dataset=data, processing_class=tiny_tokenizer())
    trainer.train()
    trainer.save_model(f"{run.output}/final")
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("kind", "engine"), [(ShardedSFT, "zero3"), (KeepsOwnHead, "zero3"), (KeepsOwnHead, "fsdp2")])
def test_sft_trainer(checkpoint, tmp_path, kind, engine):
    run = Run(checkpoint("granitemoe"), tmp_path / "one", NF4)
    spread = Run(run.path, tmp_path / "two", NF4 | {"expert_parallel_size": 2, "engine": engine})
    assert_same_run(on_ranks(2, train_sft, spread, kind)[0], spread.output, train_sft(run, SFTTrainer), run.output)


def attempts(path, output):
    sharded, offload = {"expert_parallel_size": 2}, {"stage": 3, "offload_param": {"device": "nvme"}}
    runs = {
        "does not divide the world size 2": (Run(path, output, {"expert_parallel_size": 3}), MoeTrainer),
        "whole_layers has [7]": (Run(path, output, sharded | {"whole_layers": [7]}), MoeTrainer),
        "Use hf_moe_shard.MoeTrainer": (Run(path, output, sharded), Trainer),
        "pass use_cpu=True": (Run(path, output, sharded, args={"use_cpu": False}), MoeTrainer),
        "each would train alone": (Run(path, output, args={"use_cpu": False}), Trainer),
        "offload_param.device='nvme'": (
            Run(path, output, sharded, args={"deepspeed": {"zero_optimization": offload}}),
            MoeTrainer,
        ),
        "stage 3": (Run(path, output, sharded, args={"deepspeed": {"zero_optimization": {"stage": 2}}}), MoeTrainer),
        "CPU offload": (
            Run(path, output, sharded, args={"fsdp": True, "fsdp_config": {"cpu_offload": True}}),
            MoeTrainer,
        ),
        "Adafactor cannot": (Run(path, output, sharded, args={"optim": "adafactor"}), MoeTrainer),
    }
    for message, (run, kind) in runs.items():
        with pytest.raises((ValueError, RuntimeError)) as refusal:
            run.trainer(kind, callbacks=[OnStep(lambda step: pytest.fail("it took a step"))]).train()
        assert message in str(refusal.value), refusal.value
    return len(runs)


def test_refusals(checkpoint, tmp_path):
    assert on_ranks(2, attempts, checkpoint(), tmp_path) == [9, 9]


def train_until_a_rank_dies(run):
    run.trainer(callbacks=[OnStep(lambda step: dist.get_rank() == 1 and os._exit(9))]).train()


def test_the_others_exit_when_a_rank_dies(checkpoint, tmp_path):
    run = Run(checkpoint(), tmp_path, {"expert_parallel_size": 2})
    survivor, dead = on_ranks(2, train_until_a_rank_dies, run, may_fail=True, timeout=60)
    assert isinstance(survivor, RankError) and "Connection" in str(survivor)
    assert dead is None


def save_base(path, folder):
    load(path, **NF4, expert_parallel_size=2).save_pretrained(folder)
    return logits_of(load(folder, expert_parallel_size=4))


def test_a_sharded_packed_model_saves_whole(checkpoint, tmp_path):
    expected = logits_of(load(checkpoint("granitemoe"), **NF4))
    torch.testing.assert_close(on_ranks(4, save_base, checkpoint("granitemoe"), tmp_path)[3], expected)
    assert torch.equal(logits_of(load(tmp_path)), expected)


def outlive_the_other_rank(path, experts):
    model = load(path, expert_parallel_size=experts, engine="fsdp2")
    layer, inputs = model.model.layers[1], (torch.randn(3, 64), torch.tensor([[0, 5]] * 3), torch.ones(3, 2))
    dist.barrier()
    if dist.get_rank():
        os._exit(1)
    layer.mlp.experts(*inputs) if experts > 1 else layer(inputs[0][None])


@pytest.mark.parametrize(
    ("experts", "message"), [(1, "gather: model.layers.1 "), (2, "exchange: model.layers.1.mlp.experts ")]
)
def test_a_failed_collective_names_its_stage_and_layer(checkpoint, experts, message):
    assert message in str(on_ranks(2, outlive_the_other_rank, checkpoint(), experts, may_fail=True, timeout=60)[0])


def gloo_threads_around_exit(path):
    def count():
        return sum("runloop" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

    load(path, expert_parallel_size=2)
    with collecting.together("A test"):
        before = count()
    collecting._join_control_threads()
    return before - count()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_control_groups_threads_end_before_python_does(checkpoint):
    assert all(ended > 0 for ended in on_ranks(2, gloo_threads_around_exit, checkpoint()))
