"""Teach a small Switch Transformer, from scratch, to reverse four tokens. A checkpoint loads with from_pretrained."""

import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    SwitchTransformersConfig,
    set_seed,
)

from hf_moe_shard import MoeShardConfig, MoeTrainerMixin


class Trainer(MoeTrainerMixin, Seq2SeqTrainer):
    pass


set_seed(0)
widths = {"vocab_size": 16, "d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 64, "num_experts": 4}
depths = {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
stock = SwitchTransformersConfig(**widths, **depths, dropout_rate=0.0, decoder_start_token_id=0)
model = AutoModelForSeq2SeqLM.from_config(MoeShardConfig.from_config(stock))

sources = torch.randint(2, 16, (20_000, 4)).unique(dim=0)
held_out, training = sources[torch.randperm(len(sources))].tensor_split([100])
args = Seq2SeqTrainingArguments("reverser", per_device_train_batch_size=32, learning_rate=3e-3, max_steps=900)
Trainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids.flip(0)} for ids in training]).train()

answers = model.eval().generate(held_out.to(model.device), max_new_tokens=4, num_beams=2, use_cache=True)[:, 1:].cpu()
right = int((answers == held_out.flip(1)).all(1).sum())
print(f"{right} of {len(held_out)} unseen sequences reversed")
