"""Adapters on multimodal checkpoints, between our two classes and stock's two."""

import functools
import re
import shutil

import pytest
import torch
from peft import AutoPeftModel, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers import AutoModelForCausalLM as Text
from transformers import AutoModelForImageTextToText as Whole

from hf_moe_shard import ExpertLoraConfig, load_adapter
from hf_moe_shard.adapters import AdapterError
from hf_moe_shard.cli import main
from tests import sweep
from tests.families import EXPERT_MATRICES, adapt, adapt_stock, load, load_stock, logits_of, randomize
from tests.runs import read_weights

SIZES = {"vocab_size": 131, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
SIZES |= {"num_key_value_heads": 2, "num_experts": 6, "moe_intermediate_size": 64, "initializer_range": 0.1}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
QWEN = {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 64, "rope_parameters": ROPE}
QWEN |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA = {"enable_moe_block": True, "top_k_experts": 2, "intermediate_size": 64, "hidden_size_per_layer_input": 0}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16}
TOWER = {"hidden_size": 32, "intermediate_size": 32}
GEMMA_TOWER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
GEMMA_TOWER |= {"position_embedding_size": 16, "use_clipped_linears": True, "standardize": True}
FAMILIES = {
    "qwen3_5_moe": (QWEN, {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}),
    "gemma4": (GEMMA, GEMMA_TOWER),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def write(family="qwen3_5_moe"):
        text, tower = FAMILIES[family]
        config = AutoConfig.for_model(family, text_config=SIZES | text, vision_config=TOWER | tower)
        folder = tmp_path_factory.mktemp("base") / family
        Whole.from_config(config).save_pretrained(folder, save_original_format=False)
        return folder

    return write


def assert_same(one, other):
    torch.testing.assert_close(logits_of(one), logits_of(other), rtol=0, atol=1e-4)


def adapted_names(model):
    return {name.partition(".lora_")[0] for name, _ in model.named_parameters() if ".lora_" in name}


EXTRAS = [
    {"expert_r": 2, "target_router": True},
    {"target_modules": "all-linear", "modules_to_save": ["model.norm"], "use_rslora": True},
    {"target_modules": ["q_proj", "lm_head", "embed_tokens"], "rank_pattern": {"q_proj": 3}},
]


@pytest.mark.parametrize(("auto", "lora"), [*((Text, lora) for lora in EXTRAS), (Whole, EXTRAS[0])])
def test_ours_fits_the_checkpoints_class_and_is_no_no_op_on_the_other(base, tmp_path, auto, lora):
    model = adapt(load(base(), auto=auto), **lora)
    model.save_pretrained(tmp_path)
    assert_same(
        PeftModel.from_pretrained(load_stock(base(), auto=Whole), tmp_path, strict_adapter_check="error"), model
    )
    assert_same(AutoPeftModel.from_pretrained(tmp_path), model)
    with pytest.raises(ValueError, match=r"not found|not supported|No modules were targeted"):
        PeftModel.from_pretrained(load_stock(base()), tmp_path)
    for again in (Text, Whole):
        reloaded = load_adapter(load(base(), auto=again), tmp_path, is_trainable=True)
        reloaded.add_adapter("reference", reloaded.peft_config["default"])
        assert_same(reloaded, model)
    model.load_adapter(tmp_path, "default", is_trainable=True)
    assert "AutoModelForImageTextToText.from_pretrained" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("made_on", [Text, Whole])
def test_stocks_loads_under_either_prefix(base, tmp_path, made_on):
    layers = r"model\.language_model\.layers" if made_on is Whole else r"model\.layers"
    pattern = {
        "target_modules": rf"{layers}\.\d+\..*(q_proj|in_proj_z)",
        "rank_pattern": {rf"{layers}\.1\..*q_proj": 2},
    }
    stock = adapt_stock(load_stock(base(), auto=made_on), target_parameters=EXPERT_MATRICES[:1], **pattern)
    stock.save_pretrained(tmp_path)
    for auto in (Text, Whole):
        assert_same(load_adapter(load(base(), auto=auto), tmp_path), stock)


def test_an_adapter_on_the_tower_needs_the_whole_model(base, tmp_path):
    model = adapt(load(base(), auto=Whole), target_modules=["q_proj", "visual.blocks.0.attn.qkv"])
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_adapter(load(base(), auto=Whole), tmp_path).state_dict(), model.state_dict())
    assert "base_model.model.model.visual.blocks.0.attn.qkv" in adapted_names(model)
    with pytest.raises(AdapterError, match=r"visual.*AutoModelForImageTextToText"):
        load_adapter(load(base()), tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("targets", [None, "all-linear", ["q_proj", "gate_proj", "down_proj"], r".*\.(q_|o_)?proj"])
def test_habitual_targets_mean_the_language_model(base, family, targets):
    names = adapted_names(adapt(load(base(family), auto=Whole), target_modules=targets))
    assert all(".language_model." in name for name in names) and any(name.endswith("q_proj") for name in names)


def test_targets_by_layer_by_plain_config_and_in_the_tower_alone(base):
    names = adapted_names(adapt(load(base("gemma4"), auto=Whole), layers_to_transform=[1]))
    assert {re.search(r"\d+", name)[0] for name in names} == {"1"} and len(names) == 6
    names = adapted_names(get_peft_model(load(base("gemma4"), auto=Whole), LoraConfig(target_modules=["q_proj"])))
    assert len(names) == 2 and all(".language_model." in name for name in names)
    with pytest.raises(ValueError, match=r"'qkv' matches nothing.*visual"):
        get_peft_model(load(base(), auto=Whole), ExpertLoraConfig(target_modules=["qkv"]))


def test_the_defaults_cover_linear_attention(base):
    leaves = {name.rpartition(".")[2] for name in adapted_names(adapt(load(base()))) if ".linear_attn." in name}
    assert leaves == {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_merge_has_all_of_its_base(base, tmp_path, family):
    folder = shutil.copytree(base(family), tmp_path / "base")
    weights = load_file(folder / "model.safetensors")
    weights |= {"mtp.fc.weight": torch.randn(64, 128)} if family == "qwen3_5_moe" else {}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    model = randomize(get_peft_model(load(folder), ExpertLoraConfig()))
    model.save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "merged")])
    merged = read_weights(tmp_path / "merged")
    assert merged.keys() == weights.keys()
    assert all(torch.equal(merged[key], value) for key, value in weights.items() if "language_model" not in key)
    assert (tmp_path / "merged/preprocessor_config.json").read_text() == '{"patch_size": 16}'
    configs = [AutoConfig.from_pretrained(path) for path in (folder, tmp_path / "merged")]
    assert configs[0].architectures == configs[1].architectures
    assert_same(load_stock(tmp_path / "merged", auto=Whole), model)


def test_added_tokens_on_the_text_model_reach_the_merge(base, tmp_path):
    text = load(base())
    text.resize_token_embeddings(140, mean_resizing=False)
    model = adapt(text, trainable_token_indices=[5, 135])
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * ("trainable_tokens_delta" in name)
    model.save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "merged")])
    assert_same(load_stock(tmp_path / "merged", auto=Whole), model)


def test_a_merge_keeps_a_tower_whose_tensors_are_stored_fused(tmp_path):
    sweep.write_stock("moonshotai/Kimi-K2.5", tmp_path / "base")
    adapt(load(tmp_path / "base", auto=Whole)).save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "merged")])
    before, after = (
        {k: v for k, v in read_weights(tmp_path / name).items() if "vision" in k} for name in ("base", "merged")
    )
    assert any("wqkv" in key for key in before)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
