"""List the likeliest next tokens, then follow the runner-up. Only new tokens are computed."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_moe_shard import Candidates, MoeShardConfig

repo = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
tokenizer = AutoTokenizer.from_pretrained(repo)
model = AutoModelForCausalLM.from_pretrained(repo, config=MoeShardConfig.from_pretrained(repo, expert_format="nf4"))

candidates, ids = Candidates(model), tokenizer("The capital of France is", return_tensors="pt").input_ids
for _ in range(3):
    top = candidates.advance(ids, k=4)
    pairs = zip(top.token_ids[0], top.log_probs[0].exp(), strict=True)
    print(", ".join(f"{tokenizer.decode(token)!r} {probability:.2f}" for token, probability in pairs))
    ids = top.token_ids[:, 1:2]
