"""Tiny seeded checkpoints, written by stock Transformers, and the two ways to load them."""

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig

VOCABULARY, EXPERTS = 131, 6
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "router_aux_loss_coef": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 64, "head_dim": 16, "norm_topk_prob": True},
    "granitemoe": {"num_local_experts": EXPERTS, "logits_scaling": 3.0, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": EXPERTS},
    "olmoe": {"num_experts": EXPERTS},
}
_OTHERS = {
    "qwen2_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "glm4_moe": {"n_routed_experts": EXPERTS, "moe_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16, "sliding_window": 8},
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERT_MATRICES = ["experts.gate_up_proj", "experts.down_proj"]


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **_COMMON | (FAMILIES | _OTHERS)[family] | changes)


def write_checkpoint(folder, family, **changes):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(tiny_config(family, **changes))
        for name, parameter in model.named_parameters():
            if "norm" in name or "bias" in name:
                parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def load(path, dtype=torch.float32, auto=AutoModelForCausalLM, **options):
    return auto.from_pretrained(path, config=MoeShardConfig.from_pretrained(path, **options), dtype=dtype)


def load_stock(path, like=None, dtype=torch.float32, auto=AutoModelForCausalLM, **options):
    """`like` is a model of ours. The matrices that it holds in NF4 are rounded by bitsandbytes: no value is its own."""
    model = auto.from_pretrained(path, dtype=dtype, experts_implementation="eager", **options)
    for prefix, module in like.named_modules() if like else ():
        for name in filter(module.is_packed, module.layouts) if hasattr(module, "layouts") else ():
            format, owner = module.layouts[name][0], model.get_submodule(prefix)
            assert format.name == "nf4", "for another format, load what its own packer decodes"
            weight = getattr(owner, name).data
            weight = weight.mT if getattr(owner, "is_transposed", False) else weight
            for matrix in weight if weight.dim() == 3 else [weight]:
                matrix.copy_(rounded_to_nf4(matrix, format.block_size, format.double_quant))
    return model


def rounded_to_nf4(matrix, block_size, double_quant):
    import bitsandbytes.functional as bnb  # Slow to import, and the ranks of distributed tests seldom need it.

    codes, state = bnb.quantize_4bit(matrix.float().contiguous(), blocksize=block_size, quant_type="nf4")
    if double_quant:
        # QLoRA's second step, with bitsandbytes' levels. Its own CPU kernel sometimes misses the nearest one.
        levels, mean = bnb.create_dynamic_map(), state.absmax.mean()
        for scales in state.absmax.split(256):
            candidates = levels * (scales - mean).abs().max() + mean
            scales.copy_(candidates[(scales[:, None] - candidates).abs().argmin(1)])
    return bnb.dequantize_4bit(codes, state)


def adapt(model, **options):
    """Attach an adapter with non-zero B, and a rank unlike the number of experts."""
    model = get_peft_model(model, ExpertLoraConfig(**{"r": 4, "lora_alpha": 8} | options))
    return randomize(model)


def adapt_stock(model, **options):
    targets = {"target_modules": ATTENTION, "target_parameters": EXPERT_MATRICES}
    return randomize(get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8} | targets | options)))


def randomize(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    return model


def batch(rows=3, length=11, seed=0):
    """Right-padded, with a prompt left out of the loss."""
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(length) < length - 2 * torch.arange(rows)[:, None] % length).long()
    labels = ids.masked_fill(mask == 0, -100)
    labels[0, :3] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@torch.no_grad()
def logits_of(model):
    return model.eval()(batch()["input_ids"]).logits


def tiny_tokenizer():
    """One token for each ASCII character."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *map(chr, range(128))])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<pad>"))
    backend.decoder = decoders.Fuse()
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}a:{% endif %}"
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)
