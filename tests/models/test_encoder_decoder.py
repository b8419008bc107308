import math
import os
from collections import Counter
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, Seq2SeqTrainer, Seq2SeqTrainingArguments
from transformers import AutoModelForSeq2SeqLM as Seq2Seq

from hf_moe_shard import Candidates, MoeTrainerMixin, load_adapter
from hf_moe_shard.cli import main
from hf_moe_shard.models.encoder_decoder import switch_losses
from tests.families import VOCABULARY, adapt, batch, load
from tests.ranks import on_ranks
from tests.runs import Run, arguments, assert_same_run, examples, pad

COMMON = {
    "vocab_size": VOCABULARY,
    "d_model": 64,
    "num_experts": 4,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    "eos_token_id": 2,
}
CONFIGS = {
    "switch_transformers": {
        "d_kv": 16,
        "num_heads": 4,
        "d_ff": 64,
        "dropout_rate": 0.0,
        "router_jitter_noise": 0.0,
        "expert_capacity": 64,
    }
    | dict.fromkeys(["num_layers", "num_decoder_layers"], 2)
    | dict.fromkeys(["num_sparse_encoder_layers", "num_sparse_decoder_layers"], 1),
    "nllb-moe": {
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_token_dropout": 0.0,
        "expert_capacity": 999,
        "init_std": 0.2,
    }
    | {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 64, "sparse_step": 2, "layerdrop": 0.0}.items()
    },
}
SOURCE = {key: value for key, value in batch().items() if key != "labels"}
LABELS = batch(length=7, seed=1)["labels"].abs().clamp(max=99)


@pytest.fixture
def saved(tmp_path):
    def write(family, **changes):
        model = Seq2Seq.from_config(AutoConfig.for_model(family, **COMMON | CONFIGS[family] | changes))
        for name, parameter in model.named_parameters():
            parameter.data += 0.1 * torch.randn_like(parameter) * name.endswith("bias")
        model.save_pretrained(tmp_path / family)
        return tmp_path / family

    return write


def plain_nllb_block(block, hidden, mask=None):
    """The paper's definition: each token's two likeliest experts, weighted by their renormalised probabilities."""
    out = []
    for token in hidden.flatten(0, 1):
        weights, chosen = block.router.classifier(token).softmax(-1).topk(2)
        out.append(
            sum(
                w * block.experts[f"expert_{e}"](token)
                for w, e in zip(weights / weights.sum(), chosen.tolist(), strict=True)
            )
        )
    return torch.stack(out).view_as(hidden) * (1 - block.experts.moe_token_dropout)


def oracle(path):
    model = Seq2Seq.from_pretrained(path)
    for block in (module for module in model.modules() if type(module).__name__ == "NllbMoeSparseMLP"):
        block.forward = plain_nllb_block.__get__(block)
    return model


@pytest.mark.parametrize(
    ("family", "changes"), [("switch_transformers", {"expert_capacity": 2}), ("nllb-moe", {"moe_token_dropout": 0.2})]
)
def test_logits_loss_and_tokens_with_an_adapter(saved, tmp_path, family, changes):
    """Switch drops tokens past a capacity of two here."""
    path = saved(family, **changes)
    ours = adapt(load(path, auto=Seq2Seq), expert_r=3, target_router=True).eval()
    ours.save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "merged")])
    expected = ours(**SOURCE, labels=LABELS, skip_logits=True)
    stock = PeftModel.from_pretrained(oracle(path), tmp_path / "adapter", strict_adapter_check="error")
    for other in (
        stock,
        oracle(tmp_path / "merged"),
        load_adapter(load(path, auto=Seq2Seq), tmp_path / "adapter", is_trainable=True).eval(),
    ):
        out = other(**SOURCE, labels=LABELS)
        torch.testing.assert_close((out.loss, out.logits), (expected.loss, expected.logits), rtol=1e-4, atol=1e-4)
    for beams in (1, 3):
        assert torch.equal(*(model.generate(**SOURCE, max_new_tokens=5, num_beams=beams) for model in (ours, stock)))


@pytest.mark.parametrize("family", CONFIGS)
def test_packed_and_cached_with_the_source_read_once(saved, tmp_path, family):
    model, calls = load(saved(family), auto=Seq2Seq, expert_format="nf4", dense_format="nf4"), Counter()
    uncached = model.generate(**SOURCE, max_new_tokens=6, min_new_tokens=6, use_cache=False)
    for name, module in model.named_modules():
        if name.endswith(
            ("encoder", "EncDecAttention.k", "EncDecAttention.v", "cross_attention.k_proj", "cross_attention.v_proj")
        ):
            module.register_forward_hook(lambda *_, name=name: calls.update([name]))
    assert torch.equal(model.generate(**SOURCE, max_new_tokens=6, min_new_tokens=6), uncached)
    candidates = Candidates(model, *SOURCE.values())
    tops = [candidates.advance(uncached[:, step, None], 3) for step in range(4)]
    assert list(calls.values()) == [2] * 5
    expected = model(**SOURCE, decoder_input_ids=uncached[:, :4]).logits.log_softmax(-1).topk(3)
    torch.testing.assert_close(torch.stack([top.log_probs for top in tops], 1), expected.values, rtol=1e-4, atol=1e-4)
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(
        load(tmp_path / "packed", auto=Seq2Seq).generate(**SOURCE, max_new_tokens=6, min_new_tokens=6), uncached
    )


def test_switchs_router_losses(saved):
    logits = torch.tensor([[[math.log(3), 0], [math.log(3), 0], [50, 9]]])
    balance, z = switch_losses((logits,), torch.tensor([[1, 1, 0]]))
    assert (float(balance), float(z)) == pytest.approx((2 * 0.75, math.log(4) ** 2))
    path, unpadded = (
        saved("switch_transformers"),
        {"input_ids": SOURCE["input_ids"], "labels": LABELS, "output_router_logits": True},
    )
    torch.testing.assert_close(load(path, auto=Seq2Seq)(**unpadded).loss, oracle(path)(**unpadded).loss)


class Mixed(MoeTrainerMixin, Seq2SeqTrainer):
    pass


def train_and_generate(run):
    args = arguments(
        run.output,
        Seq2SeqTrainingArguments,
        predict_with_generate=True,
        generation_max_length=5,
        generation_num_beams=2,
    )
    trainer = Mixed(run.model(), args, pad, train_dataset=examples())
    trainer.train()
    trainer.save_model(f"{run.output}/final")
    predictions = trainer.predict(examples(8)).predictions
    top = Candidates(trainer.model, *SOURCE.values()).advance(torch.ones(3, 1).long(), 2)
    return (
        [entry for entry in trainer.state.log_history if "loss" in entry],
        predictions.tolist(),
        top.token_ids.tolist(),
    )


@pytest.mark.parametrize(("family", "lora"), [("switch_transformers", None), ("nllb-moe", {})])
def test_sharded_equals_one_process(saved, tmp_path, family, lora):
    options = {"auto": Seq2Seq} | ({} if lora is None else {"expert_format": "nf4"})
    one = Run(saved(family), tmp_path / "one", options, lora)
    two = replace(one, output=tmp_path / "two", options=options | {"expert_parallel_size": 2})
    expected, found = train_and_generate(one), on_ranks(2, train_and_generate, two)[0]
    assert_same_run(found[0], two.output, expected[0], one.output, tolerance=1e-4)
    assert found[1:] == expected[1:]


def top_tokens(path, experts, rank=None):
    ids, mask = (batch(seed=int(os.environ.get("RANK", rank)))[key] for key in ("input_ids", "attention_mask"))
    model = load(path, expert_parallel_size=experts)
    candidates, live = Candidates(model), torch.tensor([1, 0, 1])
    candidates.advance(ids[:, :8], 4, mask.flip(1)[:, :8])

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_pre_hook(interrupt, prepend=True), pytest.raises(KeyboardInterrupt):
        candidates.advance(ids[:, 8:], 4)
    candidates.advance(ids[:, 8:10], 4)
    return candidates.advance(ids[:, 10:], 4, row_mask=live), model(ids[2:, 4:]).logits[0, -1].log_softmax(-1).topk(
        4
    ).values.detach()


def test_decoder_only_candidates_after_an_interrupt_and_sharded(checkpoint):
    top, expected = top_tokens(checkpoint(), 1, rank=1)
    torch.testing.assert_close(top.log_probs[2], expected)
    assert top.token_ids[1].tolist() == [-1] * 4 and top.log_probs[1].isneginf().all()
    torch.testing.assert_close(on_ranks(2, top_tokens, checkpoint(), 2)[1][0], top)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_values_in_both_runs(saved, reentrant):
    model = adapt(load(saved("switch_transformers", dropout_rate=0.2, d_ff=128), auto=Seq2Seq)).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    weight, labels = (
        next(p for name, p in model.named_parameters() if "lora_B" in name and "decoder" in name),
        SOURCE["input_ids"],
    )

    def loss():
        torch.manual_seed(1)
        return model(**SOURCE, labels=labels, use_cache=False).loss

    loss().backward()
    step, values = 1e-3 * weight.grad / weight.grad.norm(), []
    for change in (step, -2 * step):
        weight.data += change
        values.append(loss().item())
    assert (values[0] - values[1]) / 2e-3 == pytest.approx(weight.grad.norm().item(), rel=0.05)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize(
    "lora",
    [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [5, 50]}],
    ids=str,
)
def test_a_merge_that_unties_the_head_keeps_the_logits(saved, tmp_path, family, lora):
    def logits(model):
        return model.eval()(**SOURCE, labels=LABELS).logits

    model = adapt(load(saved(family), auto=Seq2Seq), **lora)
    expected = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "by command")])
    model.merge_and_unload().save_pretrained(tmp_path / "in memory")
    for name in ("by command", "in memory"):
        torch.testing.assert_close(logits(load(tmp_path / name, auto=Seq2Seq)), expected, rtol=1e-4, atol=1e-4)
