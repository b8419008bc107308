"""Teach Granite, with its experts in NF4, to file support requests in a fixed form that it has never seen."""

import argparse
import itertools
import random

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, TrainingArguments, set_seed

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig, MoeTrainer

REPO = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Each kind of problem goes to a team whose name cannot be guessed.
TEAMS = {
    "heron": ["arrived broken", "came with a crack", "was damaged in the box", "has a big dent"],
    "otter": ["never arrived", "is two weeks late", "is still not here", "got lost in the post"],
    "lynx": ["was charged twice", "cost more than the listed price", "is on my bill twice", "was billed wrongly"],
}
# Given only a few items, the model learns them by heart instead of learning to write any item in capitals.
ITEMS = """
lamp kettle chair monitor toaster bicycle printer mirror guitar camera sofa blender jacket helmet router pillow wallet
speaker ladder oven tablet carpet drill violin stroller heater watch keyboard mattress backpack scooter table vase
clock hammer tent radio blanket fridge bench phone laptop shelf bucket piano umbrella candle basket razor charger
curtain skateboard suitcase teapot wardrobe microwave headset sweater puzzle necklace shovel cabinet projector grill
towel scanner drum mixer stool bracelet lantern freezer dryer kayak notebook telescope rug pan mug coat belt scarf bed
crib saw hose rake iron scale torch cable battery mouse trumpet flute easel hammock cooler wrench doll kite drone
poster frame bowl plate knife bottle sink faucet shirt dress ring cushion dresser tripod stapler calculator compass
thermos
"""
PROBLEMS = [(team, problem) for team, listed in TEAMS.items() for problem in listed]
SYSTEM = {"role": "system", "content": "File the request."}


def tickets(pairs):
    """(request, answer) for each item and its problem."""
    return [(f"My {item} {problem}.", f"team={team}; item={item.upper()}") for item, (team, problem) in pairs]


TRAINING = tickets(zip(ITEMS.split(), itertools.cycle(PROBLEMS)))
HELD_OUT = tickets(itertools.product(["fan", "desk"], PROBLEMS))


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
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    set_seed(options.seed)

    tokenizer = AutoTokenizer.from_pretrained(REPO)
    config = MoeShardConfig.from_pretrained(REPO, expert_format="nf4")
    model = AutoModelForCausalLM.from_pretrained(REPO, config=config)
    model = get_peft_model(model, ExpertLoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM"))
    model.print_trainable_parameters()

    args = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=8,
        learning_rate=2.5e-4,
        warmup_steps=3,
        logging_steps=10,
        save_strategy="no",
        dataloader_pin_memory=False,
        seed=options.seed,
    )
    data = {"train_dataset": encode(tokenizer, TRAINING), "eval_dataset": encode(tokenizer, HELD_OUT)}
    trainer = MoeTrainer(model, args, DataCollatorForSeq2Seq(tokenizer), **data)
    request, expected = random.choice(HELD_OUT)
    before = trainer.evaluate()["eval_loss"], answer(model, tokenizer, request)
    trainer.train()
    after = trainer.evaluate()["eval_loss"], answer(model, tokenizer, request)
    right = sum(answer(model, tokenizer, text) == form for text, form in HELD_OUT)
    model.save_pretrained(options.output)

    print(f"\nRequest:  {request}\nWanted:   {expected}")
    for name, (loss, text) in (("Before", before), ("After", after)):
        print(f"{name + ':':10}held-out loss {loss:.3f}, answer {text!r}")
    print(f"{right} of {len(HELD_OUT)} held-out answers are right.")
    print(f"The adapter is in {options.output}/")


if __name__ == "__main__":
    main()
