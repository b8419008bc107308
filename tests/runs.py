"""One short training run, the same on any number of ranks."""

import os
from dataclasses import dataclass, field

import torch
from transformers import TrainerCallback, TrainingArguments

from hf_moe_shard import MoeTrainer
from hf_moe_shard.parallel import Whole
from tests.families import VOCABULARY, adapt, load

EXAMPLES_PER_STEP = 8


def examples(count=32, unlabelled=()):
    generator = torch.Generator().manual_seed(2)
    rows = [torch.randint(3, VOCABULARY, (4 + index * 5 % 13,), generator=generator).tolist() for index in range(count)]
    return [{"input_ids": ids, "labels": [-100] * len(ids) if i in unlabelled else ids} for i, ids in enumerate(rows)]


def pad(rows):
    width = max(len(row["input_ids"]) for row in rows)

    def padded(values, fill):
        return torch.tensor([value + [fill] * (width - len(value)) for value in values])

    ids = [row["input_ids"] for row in rows]
    labels, mask = padded([row["labels"] for row in rows], -100), padded([[1] * len(row) for row in ids], 0)
    return {"input_ids": padded(ids, 0), "attention_mask": mask, "labels": labels}


def arguments(output, kind=TrainingArguments, **changes):
    world = int(os.environ.get("WORLD_SIZE", 1))
    settings = {
        "per_device_train_batch_size": EXAMPLES_PER_STEP // 2 // world,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "learning_rate": 3e-3,
        # With Adam's usual epsilon, rounding in a gradient near zero decides a whole step.
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return kind(str(output), **settings | changes)


@dataclass
class Run:
    path: str
    output: str
    options: dict = field(default_factory=dict)
    lora: dict | None = field(default_factory=dict)
    args: dict = field(default_factory=dict)
    resume: str | bool | None = None
    unlabelled: tuple = ()

    def model(self):
        model = load(self.path, **self.options)
        if self.lora is None:
            return model
        torch.manual_seed(0)
        model = adapt(model, **self.lora)
        # The same start, whichever experts this rank holds.
        whole = Whole(model)
        for name in whole.tensors:
            if "lora_B" in name:
                whole.write(
                    name, 0.05 * torch.randn(whole.read(name).shape, generator=torch.Generator().manual_seed(3))
                )
        return model

    def trainer(self, kind=MoeTrainer, **extra):
        data = examples(unlabelled=self.unlabelled)
        args = arguments(self.output, **self.args)
        return kind(self.model(), args, pad, train_dataset=data, eval_dataset=data[:8], **extra)


def train(run, kind=MoeTrainer):
    """The logs; the trained weights are saved in `final`."""
    trainer = run.trainer(kind)
    trainer.train(run.resume)
    trainer.model.save_pretrained(f"{run.output}/final")
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def first_routing(run):
    """`[layers, E]` choices in the first step of a sequential run, from the routers' own logits."""
    inputs, model = pad(examples()[:EXAMPLES_PER_STEP]), run.model()
    logits = torch.stack(model(**inputs, output_router_logits=True).router_logits)
    choices = logits[:, inputs["attention_mask"].flatten() == 1].topk(model.config.num_experts_per_tok).indices
    return torch.nn.functional.one_hot(choices, logits.shape[-1]).sum((1, 2)).double()


def read_weights(folder):
    from safetensors.torch import load_file

    return {
        k: v
        for name in os.listdir(folder)
        if name.endswith(".safetensors")
        for k, v in load_file(f"{folder}/{name}").items()
    }


def assert_same_run(logs, folder, expected_logs, expected_folder, tolerance=1e-5):
    for key in ("loss", "grad_norm"):
        ours, theirs = (torch.tensor([entry[key] for entry in entries]) for entries in (logs, expected_logs))
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    weights = [read_weights(f"{place}/final") for place in (folder, expected_folder)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


class OnStep(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        self.action(state.global_step)
