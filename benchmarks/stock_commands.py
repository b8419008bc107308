"""What someone without this package would run in place of `chat` and `merge`."""

import sys

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

command, base, adapter, last = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
merged = PeftModel.from_pretrained(model, adapter).merge_and_unload()
if command == "merge":
    merged.save_pretrained(last)
    tokenizer.save_pretrained(last)
else:
    messages = [{"role": "user", "content": "Hello"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    print(tokenizer.decode(merged.generate(**inputs, max_new_tokens=int(last), use_cache=True)[0]))
