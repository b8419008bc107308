import math
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import Trainer, TrainerCallback
from transformers.loss.loss_utils import ForCausalLMLoss
from trl import SFTConfig, SFTTrainer

from hf_moe_shard import ExpertLoraConfig, MoeTrainer, MoeTrainerMixin
from tests.families import adapt, load, load_stock, tiny_tokenizer
from tests.runs import Run, arguments, assert_same_run, examples, first_routing, pad, train

NF4 = {"expert_format": "nf4"}
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


class OnStockModel(Run):
    def model(self):
        super().model().save_pretrained(f"{self.output}/start")
        stock = load_stock(self.path, like=load(self.path, **self.options))
        return PeftModel.from_pretrained(stock, f"{self.output}/start", is_trainable=True)


@pytest.mark.parametrize("kind", [Trainer, MoeTrainer])
@pytest.mark.parametrize("args", [{"gradient_checkpointing": True}, {"label_smoothing_factor": 0.1}], ids=str)
def test_a_run_matches_the_stock_stack(checkpoint, tmp_path, kind, args):
    stock = OnStockModel(checkpoint("granitemoe"), tmp_path / "stock", NF4, args=args)
    ours = Run(stock.path, tmp_path / "ours", NF4, args=args)
    assert_same_run(train(ours, kind), ours.output, train(stock, Trainer), stock.output)


@pytest.mark.parametrize("kind", [Trainer, MoeTrainer])
@pytest.mark.parametrize(
    ("family", "options", "lora"),
    [("qwen3_moe", NF4, {"lora_dropout": 0.2}), ("mixtral", {}, None), ("granitemoe", {}, None)],
)
def test_resume_is_exact(checkpoint, tmp_path, kind, family, options, lora):
    run = Run(checkpoint(family), tmp_path / "whole", options, lora, SAVING)
    expected = train(run, kind)
    resumed = replace(run, output=tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    assert_same_run(train(resumed, kind), resumed.output, expected, run.output, tolerance=0)


@pytest.mark.parametrize("kind", [Trainer, MoeTrainer])
def test_evaluation_gives_metrics_the_logits(checkpoint, tmp_path, kind):
    def metrics(prediction):
        return {"mean_logit": prediction.predictions.mean()}

    ours = Run(checkpoint(), tmp_path, NF4).trainer(kind, compute_metrics=metrics).evaluate()
    stock = OnStockModel(checkpoint(), tmp_path, NF4).trainer(Trainer, compute_metrics=metrics).evaluate()
    for key in ("eval_loss", "eval_mean_logit"):
        assert ours[key] == pytest.approx(stock[key], abs=1e-5)


class MixedSFT(MoeTrainerMixin, SFTTrainer):
    pass


@pytest.mark.parametrize("bf16", [False, True])
def test_sft_trainer_takes_the_config_and_the_mixin_changes_no_result(checkpoint, tmp_path, bf16):
    data, losses = Dataset.from_list([{"input_ids": row["input_ids"]} for row in examples()]), []
    for kind in (SFTTrainer, MixedSFT):
        args = arguments(
            tmp_path, SFTConfig, bf16=bf16, gradient_accumulation_steps=1, num_train_epochs=2, max_steps=-1
        )
        setup = {"processing_class": tiny_tokenizer(), "peft_config": ExpertLoraConfig(r=4), "eval_dataset": data}
        trainer = kind(load(checkpoint(), **NF4), args, train_dataset=data, **setup)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < before - 0.1
        losses.append(trainer.model(**pad(examples())).loss.item())
    assert losses[0] == pytest.approx(losses[1], abs=0.05 if bf16 else 1e-4)


def test_one_process_takes_one_of_several_gpus(checkpoint, tmp_path):
    args = arguments(tmp_path)
    args._n_gpu = 2
    assert MoeTrainer(adapt(load(checkpoint())), args).args.train_batch_size == args.per_device_train_batch_size


def test_offloaded_layers_are_refused(checkpoint, tmp_path):
    model = load(checkpoint())
    model.hf_device_map = {"model": 0, "lm_head": "cpu"}
    with pytest.raises(RuntimeError, match="offloaded layers"):
        adapt(model).train()(**pad(examples(2)))


def test_a_packed_model_without_an_adapter_is_refused(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="attach trainable adapters"):
        Run(checkpoint(), tmp_path, NF4, lora=None).trainer()


def test_a_base_that_is_not_frozen_is_refused_before_the_first_step(checkpoint, tmp_path):
    trainer = Run(checkpoint(), tmp_path, NF4).trainer()
    trainer.model.get_base_model().model.norm.weight.requires_grad_()
    with pytest.raises(ValueError, match=r"not frozen: model\.norm\.weight"):
        trainer.train()


def test_routing_counts_each_real_token_once(checkpoint, tmp_path):
    args = {"gradient_checkpointing": True, "train_sampling_strategy": "sequential"}
    run = Run(checkpoint(), tmp_path, args=args)
    log, counts = train(run)[0], first_routing(run)
    assert log["expert_load"] == counts.sum(0).tolist()
    assert log["expert_imbalance"] == pytest.approx((counts.amax(1) / counts.mean(1)).mean().item(), abs=1e-3)


def test_a_frozen_adapter_is_refused(checkpoint, tmp_path):
    model = adapt(load(checkpoint())).requires_grad_(False)
    with pytest.raises(ValueError, match="is_trainable=True"):
        MoeTrainer(model, arguments(tmp_path), pad, train_dataset=examples()).train()


def test_an_fp16_models_gradients_do_not_underflow_in_a_large_batch(checkpoint, tmp_path):
    trainer, found = MoeTrainer(adapt(load(checkpoint(), torch.float16)), arguments(tmp_path)), []
    trainer.current_gradient_accumulation_steps = 1
    for tokens in (2**5, 2**20):
        trainer.model.zero_grad()
        trainer.training_step(trainer.model, pad(examples(4)), torch.tensor(tokens))
        found.append(tokens * torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.requires_grad]))
    assert (found[1] - found[0]).norm() < 0.01 * found[0].norm()


def test_a_mixin_that_is_not_listed_first_is_refused():
    with pytest.raises(TypeError, match="List MoeTrainerMixin first"):
        type("Wrong", (SFTTrainer, MoeTrainerMixin), {})


def test_a_metric_that_a_callback_adds_is_returned(checkpoint, tmp_path):
    """SFTTrainer adds its token accuracy in the same way, and `metric_for_best_model` may name either."""

    class Perplexity(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logs["eval_perplexity"] = math.exp(logs["eval_loss"])

    run = Run(checkpoint(), tmp_path)
    ours, stock = (run.trainer(kind, callbacks=[Perplexity()]).evaluate() for kind in (MoeTrainer, Trainer))
    assert ours.keys() == stock.keys() >= {"eval_perplexity"}


def test_ignore_keys_leaves_the_logits_alone_as_predictions(checkpoint, tmp_path):
    predictions = Run(checkpoint(), tmp_path).trainer().predict(examples(2), ignore_keys=["cache"]).predictions
    assert predictions.shape[:2] == pad(examples(2))["labels"].shape


def test_a_models_own_loss_function_keeps_smoothing_and_ignore_index(checkpoint, tmp_path):
    found, inputs = [], pad(examples(4))
    for kind, model in ((MoeTrainer, load(checkpoint())), (Trainer, load_stock(checkpoint()))):
        model.loss_function = ForCausalLMLoss
        smoothed = kind(model, arguments(tmp_path, label_smoothing_factor=0.3)).compute_loss(model, dict(inputs))
        found.append((smoothed, model(**inputs | {"labels": inputs["input_ids"]}, ignore_index=0).loss))
    torch.testing.assert_close(*found)
