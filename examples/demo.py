"""Teach Granite, with its experts in NF4, to file support requests in a fixed form that it has never seen."""

import argparse
import itertools
import random

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, TrainingArguments, set_seed

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig, MoeTrainer

REPO = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Each kind of problem goes to a desk whose name cannot be guessed.
DESKS = {
    "heron": ["arrived broken", "came with a crack", "was damaged in the box", "has a big dent"],
    "otter": ["never arrived", "is two weeks late", "is still not here", "got lost in the post"],
    "lynx": ["was charged twice", "cost more than the listed price", "is on my bill twice", "was billed wrongly"],
}
ITEMS = [
    "lamp",
    "kettle",
    "chair",
    "monitor",
    "toaster",
    "bicycle",
    "printer",
    "mirror",
    "guitar",
    "camera",
    "fan",
    "desk",
]
SYSTEM = {"role": "system", "content": "File the request."}


def tickets(items):
    """(request, answer) for every item and problem."""
    problems = [(desk, problem) for desk, listed in DESKS.items() for problem in listed]
    pairs = itertools.product(items, problems)
    return [(f"My {item} {problem}.", f"desk={desk}; item={item.upper()}") for item, (desk, problem) in pairs]


TRAINING, HELD_OUT = tickets(ITEMS[:-2]), tickets(ITEMS[-2:])


def prompt_ids(tokenizer, request):
    messages = [SYSTEM, {"role": "user", "content": request}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def encode(tokenizer, pairs):
    rows = []
    for request, reply in pairs:
        prompt, target = prompt_ids(tokenizer, request), tokenizer(reply + tokenizer.eos_token).input_ids
        rows.append({"input_ids": prompt + target, "labels": [-100] * len(prompt) + target})
    return rows


def answer(model, tokenizer, request):
    prompt = torch.tensor([prompt_ids(tokenizer, request)], device=model.device)
    tokens = model.eval().generate(prompt, max_new_tokens=20, do_sample=False, use_cache=True)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="demo-adapter")
    parser.add_argument("--steps", type=int, default=64)
    options = parser.parse_args()
    set_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(REPO)
    config = MoeShardConfig.from_pretrained(REPO, expert_format="nf4")
    model = AutoModelForCausalLM.from_pretrained(REPO, config=config)
    model = get_peft_model(model, ExpertLoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM"))
    model.print_trainable_parameters()

    args = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=8,
        learning_rate=5e-4,
        warmup_steps=3,
        logging_steps=10,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    data = {"train_dataset": encode(tokenizer, TRAINING), "eval_dataset": encode(tokenizer, HELD_OUT)}
    trainer = MoeTrainer(model, args, DataCollatorForSeq2Seq(tokenizer), **data)
    request, expected = random.choice(HELD_OUT)
    before = trainer.evaluate()["eval_loss"], answer(model, tokenizer, request)
    trainer.train()
    after = trainer.evaluate()["eval_loss"], answer(model, tokenizer, request)
    model.save_pretrained(options.output)

    print(f"\nRequest:  {request}\nWanted:   {expected}")
    for name, (loss, text) in (("Before", before), ("After", after)):
        print(f"{name + ':':10}held-out loss {loss:.3f}, answer {text!r}")
    print(f"The adapter is in {options.output}/")


if __name__ == "__main__":
    main()
