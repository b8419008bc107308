"""The held-out loss is the mean over tokens, however they are batched."""

import pytest
import torch.nn.functional as F
from datasets import Dataset
from transformers import DataCollatorWithFlattening
from trl import SFTConfig

from hf_moe_shard import MoeTrainer
from tests.families import load, load_stock, tiny_tokenizer
from tests.ranks import on_ranks
from tests.runs import arguments, examples, pad
from tests.training.test_trainers import MixedSFT

DATA = examples(7)
LONGEST = max(DATA, key=lambda row: len(row["labels"]))


def held_out_losses(path, output, ranks):
    model = load(path, expert_parallel_size=ranks, output_router_logits=True)

    def evaluate(collate, size, data=DATA, metrics=None, **changes):
        args = arguments(output, per_device_eval_batch_size=size, label_smoothing_factor=0.1, **changes)
        return MoeTrainer(model, args, collate, compute_metrics=metrics).evaluate(data)

    def pad_to_one_width(rows):
        return {key: value[1:] for key, value in pad([LONGEST, *rows]).items()}

    results = [evaluate(pad, 1), evaluate(DataCollatorWithFlattening(), 3)]
    results.append(evaluate(pad_to_one_width, 3, Dataset.from_list(DATA).to_iterable_dataset()))
    results.append(
        evaluate(pad, 3, DATA, lambda p: {"rows": len(p.predictions)}, train_sampling_strategy="group_by_length")
    )
    assert results[-1]["eval_rows"] == len(DATA)
    return [result["eval_loss"] for result in results]


@pytest.mark.parametrize("world", [1, 2])
def test_it_is_stocks_cross_entropy_over_all_tokens(checkpoint, tmp_path, world):
    inputs = pad(DATA)
    logits = load_stock(checkpoint())(**inputs).logits
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten(), label_smoothing=0.1)
    for losses in on_ranks(world, held_out_losses, checkpoint(), tmp_path, world):
        assert losses == pytest.approx([expected.item()] * 4, abs=1e-5)


def held_out_loss_of_packs(path, output):
    data = Dataset.from_list([{"input_ids": row["input_ids"]} for row in DATA])
    args = arguments(output, SFTConfig, per_device_eval_batch_size=2, packing=True, padding_free=True, max_length=32)
    trainer = MixedSFT(load(path), args, train_dataset=data, eval_dataset=data, processing_class=tiny_tokenizer())
    return len(trainer.eval_dataset), trainer.evaluate()["eval_loss"]


def test_packs_that_do_not_fill_the_last_batch_count_once(checkpoint, tmp_path):
    expected = load_stock(checkpoint())(**pad(DATA)).loss.item()
    assert on_ranks(2, held_out_loss_of_packs, checkpoint(), tmp_path) == [(3, pytest.approx(expected, abs=1e-5))] * 2


def test_a_subclass_with_its_own_loss_is_evaluated_by_it(checkpoint, tmp_path):
    class Penalized(MoeTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, inputs, True, **options)
            return (loss + 10, outputs) if return_outputs else loss + 10

    expected = load_stock(checkpoint())(**pad(DATA)).loss.item() + 10
    trainer = Penalized(load(checkpoint()), arguments(tmp_path, per_device_eval_batch_size=len(DATA)), pad)
    assert trainer.evaluate(DATA)["eval_loss"] == pytest.approx(expected, abs=1e-5)
