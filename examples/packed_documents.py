"""Train on documents of mixed length with no padding. Neither attention nor the loss crosses from one to the next."""

import sys

from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, TrainingArguments

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig, MoeTrainer

repo = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
tokenizer = AutoTokenizer.from_pretrained(repo)
model = AutoModelForCausalLM.from_pretrained(repo, config=MoeShardConfig.from_pretrained(repo, expert_format="nf4"))
model = get_peft_model(model, ExpertLoraConfig(r=16, lora_alpha=32))

documents = [tokenizer(f"Down from {n}: " + " ".join(map(str, range(n, 0, -1)))) for n in range(2, 18)]
args = TrainingArguments("packed-adapter", per_device_train_batch_size=4, learning_rate=5e-4, num_train_epochs=2)
trainer = MoeTrainer(model, args, DataCollatorWithFlattening(), train_dataset=documents, eval_dataset=documents)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
print(f"Loss {before:.3f} before, {after:.3f} after")
