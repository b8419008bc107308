"""Compare every family that uses Transformers' experts interface with stock Transformers + PEFT, on a tiny model.

    python -m tests.sweep [REPO | MODEL_TYPE ...]

A family passes if each of `CALLS` gives stock's result, with float and with NF4 experts, and packed documents are
kept apart or refused. CI runs the published configs; the command adds the default config of every other family.
"""

import logging
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from peft import get_peft_model
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    ContinuousBatchingConfig,
    GenerationConfig,
)
from transformers.models.auto.configuration_auto import model_type_to_module_name

from hf_moe_shard.adapters import SavedAdapter
from hf_moe_shard.adapters.multimodal import for_model
from tests.families import adapt, batch, load, load_stock
from tests.models.test_against_stock import gradients, packed_names
from tests.small_configs import HEAD_SWITCHES, PER_FAMILY, published_config, shrink, small_config

__all__ = ["PER_FAMILY", "shrink"]

PUBLISHED = [
    "Qwen/Qwen3.5-35B-A3B",
    "Qwen/Qwen3-30B-A3B",
    "Qwen/Qwen3-VL-30B-A3B-Instruct",
    "google/gemma-4-26B-A4B",
    "openai/gpt-oss-20b",
    "MiniMaxAI/MiniMax-M2.7",
    "nvidia/MiniMax-M3-NVFP4",
    "zai-org/GLM-5.2",
    "deepseek-ai/DeepSeek-V3",
    "deepseek-ai/DeepSeek-V3.2",
    "deepseek-ai/DeepSeek-V4-Flash",
    "moonshotai/Kimi-K2.5",
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "XiaomiMiMo/MiMo-V2-Flash",
    "mistralai/Mixtral-8x7B-v0.1",
]
FORMATS = {"float": {}, "nf4": {"expert_format": "nf4", "nf4_block_size": 32}}
# Longer than every shrunk window, and than the 64 tokens that linear attention takes at a time.
BATCH = batch(rows=2, length=70)
for ids in (BATCH["input_ids"], BATCH["labels"]):
    ids.clamp_(max=HEAD_SWITCHES["unpadded_vocab_size"] - 1)
IDS = BATCH["input_ids"]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def write_stock(name, folder):
    """Returns the Auto class that loads it."""
    config = small_config(name)
    heads = [
        auto for auto in (AutoModelForCausalLM, AutoModelForImageTextToText) if type(config) in auto._model_mapping
    ]
    with torch.device("meta"):
        if heads[-1].from_config(config).num_parameters() > 3e8:
            raise ValueError("its config did not shrink")
    torch.manual_seed(0)
    model = heads[-1].from_config(config)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):  # DeepSeek-V4's table of each token's experts
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif tensor.is_floating_point() and ("bias" in key or (tensor == tensor.flatten()[:1]).all()):
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return heads[0]


def adapted_pair(folder, auto, format):
    """(ours, stock), with the same adapter."""
    ours = load(folder, auto=auto, **FORMATS[format])
    assert bool(packed_names(ours)) == (format == "nf4")
    stock = load_stock(folder, like=ours, auto=auto)
    ours = adapt(ours)
    ours.save_pretrained(f"{folder}-adapter")
    # Not from_pretrained: for a few multimodal families, stock PEFT misnames the keys even of its own adapters.
    saved = for_model(SavedAdapter.read(f"{folder}-adapter"), ours.get_base_model())
    saved.config.inference_mode = False
    stock = get_peft_model(stock, saved.config)
    for name, parameter in stock.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(saved.tensors.pop(name.replace(".default", "")))
    assert not saved.tensors
    return ours, stock


@torch.enable_grad()
def padded_step(model, **options):
    torch.manual_seed(0)
    model.zero_grad()
    output = model.train()(**BATCH, use_cache=False, **options)
    # Granite divides its logits, which would leave gradients too small for the tolerance to judge.
    (output.loss * max(1, getattr(model.config, "logits_scaling", 1))).backward()
    grads = gradients(model)
    assert any("experts" in name and grad.abs().max() > 10 * CLOSE["atol"] for name, grad in grads.items())
    return {"loss": output.loss, "logits": output.logits[BATCH["attention_mask"].bool()], **grads}


def router_loss(model):
    return padded_step(model, output_router_logits=True)


def checkpointed_step(model):
    model.activation_checkpointing_enable()
    try:
        return padded_step(model)
    finally:
        model.activation_checkpointing_disable()


def logits_to_keep(model):
    return [model(input_ids=IDS[:1], logits_to_keep=keep).logits for keep in (0, 3, torch.tensor([2, 40]))]


def cached_decoding(model):
    """A short prompt that grows past the windows, then a long, left-padded batch."""
    greedy = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    outputs = [
        model.generate(input_ids=IDS[:1, :6], max_new_tokens=7, **greedy),
        model.generate(input_ids=IDS, attention_mask=BATCH["attention_mask"].flip(1), max_new_tokens=3, **greedy),
    ]
    return [(output.sequences, output.logits) for output in outputs]


def generate_batch(model):
    greedy = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    pages = ContinuousBatchingConfig(page_size=4, num_blocks=128, max_batch_tokens=32)
    replies = model.generate_batch([IDS[0, :20].tolist(), IDS[1, :5].tolist()], greedy, pages, warmup=False)
    if errors := [reply.error for reply in replies.values() if reply.error]:
        raise RuntimeError(errors[0])
    return torch.tensor([reply.generated_tokens for _, reply in sorted(replies.items())]).view(2, 3)


# Stock cannot make these for every family: `generate_batch`, for one, knows neither linear nor indexed attention.
OPTIONAL = [router_loss, checkpointed_step, generate_batch]
CALLS = [padded_step, logits_to_keep, cached_decoding, *OPTIONAL]


@torch.no_grad()
def compare(call, ours, stock):
    """Returns False for an optional call that stock cannot make."""
    try:
        expected = call(stock.eval())
    except Exception:
        if call not in OPTIONAL:
            raise
        return False
    torch.testing.assert_close(call(ours.eval()), expected, **CLOSE)
    return True


@torch.no_grad()
def packing(ours, stock):
    """Packs of documents within the windows, and of one past them, against stock on each document alone."""
    for lengths in ([5, 6], [7, 30]):
        ids, positions = IDS[:1, : sum(lengths)], torch.cat([torch.arange(n) for n in lengths])[None]
        try:
            packed = ours.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), position_ids=positions).logits
        except (ValueError, NotImplementedError) as error:
            assert "pack" in str(error), error
            return "refused"
        apart = [stock.eval()(input_ids=document).logits for document in ids.split(lengths, dim=1)]
        torch.testing.assert_close(packed, torch.cat(apart, dim=1), **CLOSE)
    return "isolated"


def check(name):
    """The verdict, then its details."""
    with tempfile.TemporaryDirectory() as parent:
        step, notes = "not tried", {}
        try:
            auto = write_stock(name, folder := f"{parent}/model")
            for format in FORMATS:
                step = f"fails to load as {format}"
                pair = adapted_pair(folder, auto, format)
                step = f"fails on packed documents with {format}"
                notes["packing"] = f"packing {packing(*pair)}"
                for call in CALLS:
                    step = f"fails {call.__name__} with {format}"
                    if not compare(call, *pair):
                        notes[call] = f"stock cannot run {call.__name__}"
        except Exception as error:
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            return "refused" if "that hf_moe_shard supports" in reason else step, reason
    return "matches stock", *notes.values()


def unpublished():
    """The model types that generate text through the experts interface, and that no config in `PUBLISHED` has."""
    root = Path(transformers.__file__).parent / "models"
    using = {
        path.parent.name for path in root.glob("*/modeling_*.py") if "@use_experts_implementation" in path.read_text()
    }
    covered = {published_config(repo)["model_type"] for repo in PUBLISHED}
    types = [name for name in CONFIG_MAPPING if model_type_to_module_name(name) in using and name not in covered]
    heads = AutoModelForCausalLM, AutoModelForImageTextToText
    return sorted(name for name in types if any(CONFIG_MAPPING[name] in auto._model_mapping for auto in heads))


def main(*names):
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()
    failed = False
    for name in names or PUBLISHED + unpublished():
        verdict, *details = check(name)
        print(f"{name}: {verdict}", *details, sep="; ", flush=True)
        failed |= verdict.startswith("fails")
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
