"""Sort support requests among three teams, with a pooled head that is saved in the adapter."""

import sys

from demo import HELD_OUT, REPO, TEAMS, TRAINING
from peft import get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments, set_seed

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig, MoeTrainer, load_adapter

set_seed(0)
repo = sys.argv[1] if len(sys.argv) > 1 else REPO
tokenizer = AutoTokenizer.from_pretrained(repo)


def load_base():
    config = MoeShardConfig.from_pretrained(repo, expert_format="nf4", pooling="mean", num_labels=len(TEAMS))
    return AutoModelForSequenceClassification.from_pretrained(repo, config=config)


def encode(tickets):
    return [dict(tokenizer(text), label=[team in form for team in TEAMS].index(True)) for text, form in tickets]


model = get_peft_model(load_base(), ExpertLoraConfig(r=8, lora_alpha=16, task_type="SEQ_CLS"))
args = TrainingArguments("classifier", per_device_train_batch_size=8, learning_rate=3e-4, num_train_epochs=1)
MoeTrainer(model, args, train_dataset=encode(TRAINING), processing_class=tokenizer).train()
model.save_pretrained("classifier")

inputs = tokenizer([text for text, _ in HELD_OUT], padding=True, return_tensors="pt")
trained = model.eval()(**inputs.to(model.device)).logits
reloaded = load_adapter(load_base().to(model.device), "classifier")(**inputs).logits
right = sum(guess == row["label"] for guess, row in zip(reloaded.argmax(-1).tolist(), encode(HELD_OUT), strict=True))
print(f"{right} of {len(HELD_OUT)} held-out requests right; the reloaded adapter agrees: {trained.allclose(reloaded)}")
