import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import AutoTokenizer, DataCollatorWithFlattening, Qwen3MoeForSequenceClassification
from trl import RewardConfig, RewardTrainer

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig, MoeTrainer, MoeTrainerMixin, load_adapter
from hf_moe_shard.cli import main
from hf_moe_shard.models.classifier import POOLINGS, pool
from tests.families import adapt, batch, load, load_stock, logits_of, tiny_tokenizer
from tests.ranks import on_ranks
from tests.runs import Run, arguments, assert_same_run, examples, pad, train

PLAIN = {"first": lambda x: x[0], "last": lambda x: x[-1], "mean": lambda x: x.mean(0), "max": lambda x: x.amax(0)}


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooling_reads_visible_tokens_only(pooling):
    visible = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]]).bool()
    hidden = (torch.randn(3, 4, 5) - 3).masked_fill(~visible[..., None], torch.nan).requires_grad_()
    pooled = pool(hidden, visible, torch.arange(4).expand(3, 4) == 0, pooling)
    expected = [
        PLAIN[pooling](row[seen]) if seen.any() else torch.zeros(5) for row, seen in zip(hidden, visible, strict=True)
    ]
    torch.testing.assert_close(pooled, torch.stack(expected))
    assert not torch.autograd.grad(pooled.sum(), hidden)[0][~visible].any()


@pytest.mark.parametrize("pooling", POOLINGS)
def test_padded_and_packed_agree_and_the_head_is_saved(checkpoint, tmp_path, pooling):
    def base():
        return load(checkpoint("granitemoe"), auto=Classifier, expert_format="nf4", pooling=pooling, num_labels=3)

    names = {0: "red", 1: "green", 2: "blue"}
    model, padded, packed = adapt(base()).eval(), pad(examples(4)), DataCollatorWithFlattening()(examples(4))
    logits = [model(**inputs | {"labels": None}).logits for inputs in (padded, packed)]
    torch.testing.assert_close(*logits)
    model.config.id2label = names
    model.save_pretrained(tmp_path)
    assert load_adapter(base(), tmp_path).config.id2label == names
    assert torch.equal(load_adapter(base(), tmp_path)(**padded | {"labels": None}).logits, logits[0])
    with pytest.raises(ValueError, match="pooling"):
        load_adapter(
            load(
                checkpoint("granitemoe"), auto=Classifier, num_labels=3, pooling="max" if pooling != "max" else "last"
            ),
            tmp_path,
        )


@pytest.mark.parametrize(
    "labels", [torch.tensor([0, 2, 1]), torch.tensor([0.5, -1, 2]), torch.eye(3)], ids=["single", "regression", "multi"]
)
def test_against_the_stock_classifier_and_merged(checkpoint, tmp_path, labels):
    count = 1 if labels.is_floating_point() and labels.dim() == 1 else 3
    ours = adapt(
        Classifier.from_pretrained(checkpoint(), config=MoeShardConfig.from_pretrained(checkpoint()), num_labels=count)
    )
    ours.save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "merged")])
    stock = PeftModel.from_pretrained(load_stock(checkpoint(), auto=Classifier, num_labels=count), tmp_path / "adapter")
    inputs = batch() | {"labels": labels}
    # Stock finds a row's end by its pad token, not by the mask.
    inputs["input_ids"] *= inputs["attention_mask"]
    outputs = [model(**inputs) for model in (ours, stock, load_stock(tmp_path / "merged", auto=Classifier))]
    for other in outputs[1:]:
        torch.testing.assert_close((outputs[0].loss, outputs[0].logits), (other.loss, other.logits))


class Regression(Run):
    def model(self):
        torch.manual_seed(0)
        return super().model()

    def trainer(self, kind=MoeTrainer):
        def collate(rows):
            return pad(rows) | {"labels": torch.tensor([len(row["input_ids"]) / 9 for row in rows])}

        return kind(self.model(), arguments(self.output, **self.args), collate, train_dataset=examples())


def test_regression_on_two_ranks(checkpoint, tmp_path):
    options = {"auto": Classifier, "pooling": "mean", "num_labels": 1, "expert_format": "nf4"}
    one, two = (
        Regression(checkpoint(), tmp_path / "one", options),
        Regression(checkpoint(), tmp_path / "two", options | {"expert_parallel_size": 2}),
    )
    assert_same_run(on_ranks(2, train, two)[0], two.output, train(one), one.output, tolerance=5e-5)


def test_reward_training(checkpoint, tmp_path):
    data = Dataset.from_list([{"chosen": f"{n} yes", "rejected": f"{n} no"} for n in range(16)])
    kind = type("Mixed", (MoeTrainerMixin, RewardTrainer), {})
    model, args = (
        load(checkpoint(), auto=Classifier, expert_format="nf4", num_labels=1),
        arguments(tmp_path, RewardConfig, max_steps=8),
    )
    trainer = kind(
        model,
        args,
        train_dataset=data,
        processing_class=tiny_tokenizer(),
        peft_config=ExpertLoraConfig(task_type="SEQ_CLS"),
    )
    trainer.train()
    assert trainer.state.log_history[-2]["accuracy"] == 1


@pytest.mark.parametrize("expert_format", ["auto", "nf4"])
def test_stock_code_refuses_a_head_that_it_would_pool_wrongly(checkpoint, tmp_path, expert_format):
    ours = adapt(load(checkpoint(), auto=Classifier, pooling="mean", num_labels=3, expert_format=expert_format)).eval()
    inputs, adapter = batch() | {"labels": None}, tmp_path / "adapter"
    expected = ours(**inputs).logits
    ours.save_pretrained(adapter)
    main(["merge", str(adapter), "--output", str(tmp_path / "command"), "--expert_format", expert_format])
    ours.merge_and_unload().save_pretrained(tmp_path / "python")

    reason = "with mean pooling, which needs hf_moe_shard"
    with pytest.raises(ValueError, match=reason):
        PeftModel.from_pretrained(load_stock(checkpoint(), auto=Classifier, num_labels=3), adapter)
    for merged in (tmp_path / "command", tmp_path / "python"):
        for stock in (Classifier, Qwen3MoeForSequenceClassification):
            with pytest.raises(ValueError, match=reason):
                stock.from_pretrained(merged)
        torch.testing.assert_close(load(merged, auto=Classifier)(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "command").eos_token == "</s>"


def test_a_language_model_that_shares_a_classifiers_config_saves_an_ordinary_adapter(checkpoint, tmp_path):
    model = adapt(load(checkpoint(), pooling="mean"), task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path)
    stock = PeftModel.from_pretrained(load_stock(checkpoint()), tmp_path)
    torch.testing.assert_close(logits_of(stock), logits_of(model))


def test_a_head_that_read_the_pad_token_is_not_left_for_stock_to_misread(checkpoint, tmp_path):
    model, inputs = adapt(load(checkpoint(), auto=Classifier)).train(), batch() | {"labels": None}
    inputs["input_ids"][0, -1] = model.config.pad_token_id
    with pytest.warns(UserWarning, match="ends in the pad token"):
        expected = model(**inputs).logits
    model.save_pretrained(tmp_path / "first")
    again = load_adapter(load(checkpoint(), auto=Classifier), tmp_path / "first")
    again.save_pretrained(tmp_path / "second")
    with pytest.raises(ValueError, match="with pad token pooling"):
        PeftModel.from_pretrained(load_stock(checkpoint(), auto=Classifier), tmp_path / "second")
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    with pytest.raises(ValueError, match="with pad token pooling"):
        load_stock(tmp_path / "merged", auto=Classifier)
    torch.testing.assert_close(load(tmp_path / "merged", auto=Classifier)(**inputs).logits, expected)
