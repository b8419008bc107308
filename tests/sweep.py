"""Try every family that uses Transformers' experts interface on a tiny seeded model, and write the support table.

    python -m tests.sweep docs/families.md [FAMILY ...]

A family passes if, with float and with NF4 experts, its logits, loss and adapter gradients match stock Transformers +
PEFT, and its greedy tokens are the same.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from peft import get_peft_model
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.configuration_auto import model_type_to_module_name

from hf_moe_shard.adapters import SavedAdapter
from hf_moe_shard.models.structure import experts_of
from tests.families import VOCABULARY, adapt, batch, load, load_stock
from tests.models.test_against_stock import gradients

LAYERS = 4
SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model out_hidden_size intermediate_size moe_intermediate_size shared_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size ffn_hidden_size "
    "moe_hidden_size shared_experts_intermediate_size n_mel_bins mel_vocab_size text_hidden_size adapter_in_dim "
    "adapter_out_dim adapter_input_size downsample_hidden_size d_ff embed_dim "
    "intermediate_size_mlp dense_intermediate_size share_expert_dim "
    "expert_intermediate_size projection_dim",
    32: "kv_lora_rank q_lora_rank o_lora_rank moe_latent_size",
    16: "head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim "
    "qk_nope_head_dim qk_rope_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim "
    "mamba_d_state ssm_state_size mamba_head_dim mamba_chunk_size "
    "chunk_size hidden_size_per_layer_input",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    LAYERS: "num_hidden_layers num_layers "
    "num_attention_heads num_key_value_heads num_heads swa_num_attention_heads swa_num_key_value_heads mamba_n_heads "
    "mamba_num_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts n_group o_groups",
    1: "topk_group first_k_dense_replace num_dense_layers n_groups depth pad_token_id bos_token_id",
    0: "num_nextn_predict_layers num_kv_shared_layers",
}
SIZES = {name: value for value, names in SMALL.items() for name in names.split()}
PER_FAMILY = {
    "gemma4_text": {"enable_moe_block": True},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bailing_hybrid": {"num_expert_group": 2, "layer_types": ["linear_attention", "full_attention"] * 2},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    },
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 130},
    "qwen3_omni_moe_audio_encoder": {"encoder_attention_heads": 4, "encoder_layers": 1, "encoder_ffn_dim": 64},
    "muse_spark": {"projector_hidden_size": 64},
    "inkling_vision": {"patch_size": 4},
    "dots3_note_text": {"head_dim": 32},
    "dots1": {"n_shared_experts": 1},
    "glm4v_moe_text": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
        }
    },
    "hunyuan_v1_moe": {"head_dim": 16},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mistral4": {"head_dim": 32},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
        "ngram_vocab_size_base": 64,
        "ple_embed_dim": 64,
        "split_ngram_parts": 1,
    },
    "step3p5": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def families():
    root = Path(transformers.__file__).parent / "models"
    using = {
        path.parent.name for path in root.glob("*/modeling_*.py") if "@use_experts_implementation" in path.read_text()
    }
    return sorted(using), [name for name in CONFIG_MAPPING if model_type_to_module_name(name) in using]


def shrink(config):
    fields = {key: value for key, value in config.to_dict().items() if not key.startswith("_")}
    layers, changes = fields.get("num_hidden_layers"), {}
    for key, value in fields.items():
        if isinstance(
            inner := getattr(config, key, None) if key in config.sub_configs else None, transformers.PreTrainedConfig
        ):
            changes[key] = shrink(inner).to_dict()
        elif key in SIZES and (
            value or SIZES[key] == 0 or "expert" in key or key in ("n_group", "topk_group", "moe_intermediate_size")
        ):
            changes[key] = (
                [SIZES[key]] * (LAYERS if len(value) == layers else len(value))
                if isinstance(value, list)
                else SIZES[key]
            )
        elif isinstance(value, list) and layers and len(value) >= layers > LAYERS:
            changes[key] = value[:LAYERS]
        elif key == "eos_token_id":
            changes[key] = 2
        elif key == "rope_parameters" and "mrope_section" in (value or ()):
            half = int(8 * value.get("partial_rotary_factor", 1))
            changes[key] = value | {"mrope_section": [half - 2 * (half // 3), half // 3, half // 3]}
    changes |= {
        key: [n for n in value if n < LAYERS]
        for key, value in fields.items()
        if key.endswith(("_layers", "layer_ids", "_idxs", "layers_enum"))
        and isinstance(value, list)
        and len(value) != layers
        and all(isinstance(n, int) for n in value)
    }
    for derived in ("qk_head_dim", "per_layer_config", "mamba_d_head"):
        fields.pop(derived, None)
    return type(config)(**fields | changes | {"initializer_range": 0.1} | PER_FAMILY.get(config.model_type, {}))


def write_stock(family, folder):
    config = shrink(CONFIG_MAPPING[family]())
    auto = (
        AutoModelForImageTextToText
        if type(config) in AutoModelForImageTextToText._model_mapping
        else AutoModelForCausalLM
    )
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > 3e8:
            raise ValueError("its config did not shrink")
    model = auto.from_config(config)
    for name, parameter in model.named_parameters():
        if "bias" in name or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)
    model(**batch(), use_cache=False)
    model.generate(batch()["input_ids"][:1], max_new_tokens=2)
    model.save_pretrained(folder)
    return AutoModelForCausalLM if type(config) in AutoModelForCausalLM._model_mapping else auto


def compare(folder, auto, options):
    ours = load(folder, **options)
    stock, layer = load_stock(folder, like=ours, auto=auto), next(iter(experts_of(ours).values()))
    ours = adapt(ours)
    ours.save_pretrained(f"{folder}-adapter")
    # Not from_pretrained: for a few multimodal families, stock PEFT misnames the keys even of its own adapters.
    saved = SavedAdapter.read(f"{folder}-adapter")
    saved.config.inference_mode = False
    stock = get_peft_model(stock, saved.config)
    for name, parameter in stock.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(saved.tensors.pop(name.replace(".default", "")))
    assert not saved.tensors
    results = []
    for model in (ours, stock):
        torch.manual_seed(0)
        out = model.train()(**batch(), use_cache=False)
        out.loss.backward()
        tokens = model.eval().generate(batch()["input_ids"][:1], max_new_tokens=3, do_sample=False)
        real = batch()["attention_mask"].bool()
        results.append({"loss": out.loss, "logits": out.logits[real], "tokens": tokens, **gradients(model)})
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    packing = _packing(ours)
    variants = {
        "transposed": layer.is_transposed,
        "biased": layer.has_bias,
        "interleaved": not layer.is_concatenated,
        "ungated": not layer.has_gate,
        "own gate": layer.has_gate and not layer.is_swiglu,
        "post-expert norm": layer.has_post_expert_norm,
    }
    return ", ".join(name for name, present in variants.items() if present) or "SwiGLU", packing


@torch.no_grad()
def _packing(model):
    ids = batch()["input_ids"][:1]
    try:
        packed = model(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            position_ids=torch.cat([torch.arange(5), torch.arange(6)])[None],
        ).logits
    except (ValueError, NotImplementedError) as error:
        assert "pack" in str(error), error
        return "refused"
    torch.testing.assert_close(
        packed[:, 5:], model(ids[:, 5:]).logits, rtol=1e-3, atol=1e-4, msg="documents see each other"
    )
    return "isolated"


def check(family):
    """(verdict, detail)"""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as parent:
        try:
            auto = write_stock(family, folder := f"{parent}/{family}")
        except Exception as error:
            return "not tried", _first_line(error), ""
        try:
            return "matches stock", *[
                compare(folder, auto, o) for o in ({}, {"expert_format": "nf4", "nf4_block_size": 32})
            ][-1]
        except Exception as error:
            return "refused" if "that hf_moe_shard supports" in str(error) else "fails", _first_line(error), ""


def _first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:170]}".replace("|", "/")


def main(page, *only):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    modules, types = families()
    heads = (AutoModelForCausalLM, AutoModelForImageTextToText)
    types = [name for name in types if any(CONFIG_MAPPING[name] in auto._model_mapping for auto in heads)]
    rows = []
    for family in only or sorted(types):
        rows.append((family, *check(family)))
        print(*rows[-1], flush=True)
    headless = sorted(set(modules) - set(map(model_type_to_module_name, types)))
    lines = [
        "# Families\n",
        f"`python -m tests.sweep docs/families.md` wrote this page, with Transformers {transformers.__version__}.",
        "It shrinks each family's default config to a tiny seeded model. "
        "*Matches stock* means that logits, loss, adapter",
        "gradients and greedy tokens equal those of stock Transformers + PEFT, "
        "with float and with NF4 experts. *Not tried*",
        "means that the script could not build a tiny stock model. Multimodal families are given text only.\n",
        "| Model type | Result | Experts, or the reason | Packed documents |\n| --- | --- | --- | --- |",
        *(f"| `{family}` | {verdict} | {detail} | {packing} |" for family, verdict, detail, packing in rows),
        f"\nThese use the experts interface but have no text-generation class, "
        f"and cannot be loaded for it: {', '.join(headless)}.",
        "\nLlama 4, DBRX and JetMoE are outside the interface, and are refused.",
    ]
    if not only:
        Path(page).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
