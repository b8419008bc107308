import gc
import json
import os
import shutil
import sys

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, NllbMoeConfig

from hf_moe_shard import load_adapter
from hf_moe_shard.adapters import SavedAdapter
from hf_moe_shard.cli import main
from tests.families import EXPERTS, FAMILIES, adapt, load, load_stock, logits_of, tiny_tokenizer
from tests.gguf_files import wide, write_gguf
from tests.ranks import on_ranks, peak_growth_of
from tests.runs import read_weights

NLLB_SIDE = {"layers": 1, "ffn_dim": 32, "attention_heads": 2, "sparse_step": 1}


def run(command, adapter, output, *flags):
    main([command, str(adapter), "--output", str(output), *flags])


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((family, {"target_router": True}) for family in [*FAMILIES, "gpt_oss"]),
        ("granitemoe", {"target_modules": ["lm_head"]}),
        ("qwen2_moe", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    ],
    ids=str,
)
def test_both_merges_give_a_stock_checkpoint(checkpoint, tmp_path, family, lora, caplog):
    model = adapt(load(checkpoint(family), expert_format="nf4"), **lora)
    expected = logits_of(model)
    model.save_pretrained(tmp_path / "adapter")
    run("merge", tmp_path / "adapter", tmp_path / "streamed", "--expert_format", "nf4")
    assert "packed as nf4" in caplog.text and "torch.float32" in caplog.text
    model.merge_and_unload().save_pretrained(tmp_path / "in-memory")
    for name in ("streamed", "in-memory"):
        stock, report = load_stock(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(logits_of(stock), expected, rtol=0, atol=5e-5)
    assert AutoTokenizer.from_pretrained(tmp_path / "streamed").chat_template


def test_the_sum_is_rounded_once(checkpoint, tmp_path):
    adapt(load(checkpoint(), torch.bfloat16)).save_pretrained(tmp_path / "adapter")
    run("merge", tmp_path / "adapter", tmp_path / "merged", "--dtype", "bfloat16")
    factors, name = SavedAdapter.read(tmp_path / "adapter").tensors, "model.layers.0.self_attn.q_proj"
    a, b = (factors[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    base = read_weights(checkpoint())[f"{name}.weight"].bfloat16()
    assert (
        read_weights(tmp_path / "merged")[f"{name}.weight"] == (base.float() + 2 * b @ a).bfloat16()
    ).float().mean() > 0.999


def test_merging_over_a_gguf_base(checkpoint, tmp_path):
    write_gguf(checkpoint("granitemoe", **wide("granitemoe"), attention_multiplier=0.02), tmp_path / "base")
    model = adapt(load(tmp_path / "base", gguf_file="model.gguf"))
    model.save_pretrained(tmp_path / "adapter")
    run("merge", tmp_path / "adapter", tmp_path / "merged")
    torch.testing.assert_close(logits_of(load_stock(tmp_path / "merged")), logits_of(model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_vllm_export_reads_back_exactly(checkpoint, tmp_path, family):
    model = adapt(load(checkpoint(family)))
    model.save_pretrained(tmp_path / "adapter")
    run("export", tmp_path / "adapter", tmp_path / "vllm")
    names = {"mixtral": "block_sparse_moe.experts.5.w3", "granitemoe": "block_sparse_moe.experts.5.up_proj"}
    name = names.get(family, "mlp.experts.5.up_proj")
    assert load_file(tmp_path / "vllm/adapter_model.safetensors")[
        f"base_model.model.model.layers.1.{name}.lora_A.weight"
    ].shape == (4, 64)
    again = load_adapter(load(checkpoint(family)), tmp_path / "vllm")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_vllm_export_folds_ranks_and_scales_into_one(checkpoint, tmp_path):
    model = adapt(load(checkpoint()), expert_r=2, use_rslora=True, target_router=True)
    model.save_pretrained(tmp_path / "adapter")
    run("export", tmp_path / "adapter", tmp_path / "vllm")
    assert not SavedAdapter.read(tmp_path / "vllm").config.rank_pattern
    torch.testing.assert_close(logits_of(load_adapter(load(checkpoint()), tmp_path / "vllm")), logits_of(model))


def test_the_gguf_export_holds_each_update_as_llama_cpp_applies_it(checkpoint, tmp_path):
    adapt(load(checkpoint("mixtral")), expert_r=2, use_rslora=True).save_pretrained(tmp_path / "adapter")
    run("export", tmp_path / "adapter", tmp_path / "lora.gguf")
    run("merge", tmp_path / "adapter", tmp_path / "merged")
    reader = gguf.GGUFReader(tmp_path / "lora.gguf")
    assert [reader.fields[key].contents() for key in ("general.architecture", "general.type")] == ["llama", "adapter"]
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    base, merged = read_weights(checkpoint("mixtral")), read_weights(tmp_path / "merged")

    def update(name):
        a, b = (tensors[f"blk.1.{name}.weight.lora_{side}"] for side in "ab")
        return b @ a * reader.fields["adapter.lora.alpha"].contents() / b.shape[-1]

    def change(name):
        return merged[f"model.layers.1.{name}.weight"] - base[f"model.layers.1.{name}.weight"]

    for ours, theirs in (("w1", "gate"), ("w3", "up"), ("w2", "down")):
        stack = torch.stack([change(f"block_sparse_moe.experts.{expert}.{ours}") for expert in range(EXPERTS)])
        torch.testing.assert_close(update(f"ffn_{theirs}_exps"), stack)
    torch.testing.assert_close(
        update("attn_k"), change("self_attn.k_proj").view(2, 2, 8, 64).transpose(1, 2).reshape(32, 64)
    )


@pytest.mark.parametrize(("command", "name"), [("merge", "out"), ("export", "out"), ("export", "out.gguf")])
def test_an_output_is_never_overwritten_unasked(checkpoint, tmp_path, command, name):
    adapt(load(checkpoint())).save_pretrained(tmp_path / "adapter")
    run(command, tmp_path / "adapter", tmp_path / name)
    with pytest.raises(SystemExit, match="--overwrite"):
        run(command, tmp_path / "adapter", tmp_path / name)
    run(command, tmp_path / "adapter", tmp_path / name, "--overwrite")
    with pytest.raises(SystemExit, match="also an input"):
        run(command, tmp_path / "adapter", tmp_path / "adapter", "--overwrite")
    with pytest.raises(SystemExit, match="base_id"):
        run(command, tmp_path / "adapter", tmp_path / "other", "--model", checkpoint("olmoe"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", name]


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"], ids=["untied", "tied"])
@pytest.mark.parametrize("extra", [{"modules_to_save": ["lm_head", "norm"]}, {"trainable_token_indices": [5, 9]}])
def test_what_was_trained_beside_the_lora_is_merged_too(checkpoint, tmp_path, family, extra):
    model = adapt(load(checkpoint(family)), **extra)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    expected = logits_of(model)
    model.save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "merged")])
    for merged in (model.merge_and_unload(), load_stock(tmp_path / "merged")):
        torch.testing.assert_close(logits_of(merged), expected, atol=1e-4, rtol=1e-4)


def test_single_tokens_beside_a_whole_head_need_an_untied_model(checkpoint):
    both = {"modules_to_save": ["lm_head"], "trainable_token_indices": [5]}
    assert logits_of(adapt(load(checkpoint("qwen3_moe")), **both)).isfinite().all()
    with pytest.raises(ValueError, match="tied to the embeddings"):
        adapt(load(checkpoint("granitemoe")), **both)


def test_an_adapter_on_a_merged_model_is_not_taken_for_one_of_the_original(checkpoint, tmp_path):
    adapt(adapt(load(checkpoint())).merge_and_unload()).save_pretrained(tmp_path / "second")
    for flags, message in (([], "pass --model"), (["--model", checkpoint()], "qwen3_moe-merged")):
        with pytest.raises(SystemExit, match=message):
            main(["merge", str(tmp_path / "second"), "--output", str(tmp_path / "merged"), *flags])


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"], ids=["untied", "tied"])
def test_added_tokens_and_a_new_end_token(checkpoint, tmp_path, family):
    base, tokenizer = load(checkpoint(family)), tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    base.resize_token_embeddings(len(tokenizer))
    model = adapt(base)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "merged")])
    merged = load_stock(tmp_path / "merged")
    torch.testing.assert_close(logits_of(merged), logits_of(model), atol=1e-4, rtol=1e-4)
    assert merged.generation_config.eos_token_id == [2, tokenizer.eos_token_id]


def merge_growth(base, folder, by_command):
    def merge(name):
        if by_command:
            return main(["merge", str(folder / "adapter"), "--output", str(folder / name)])
        return load_adapter(load(base), folder / "adapter").merge_and_unload()

    merge("first")
    gc.collect()
    return peak_growth_of(lambda: merge("second"))[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("by_command", "layers"), [(True, 3), (False, 10)], ids=["command", "in-memory"])
def test_merging_holds_no_second_copy(checkpoint, tmp_path, by_command, layers):
    """Granite's experts are stored fused, so its eight layers are mapped."""
    base = checkpoint("granitemoe", hidden_size=256, intermediate_size=512, num_local_experts=16, num_hidden_layers=8)
    adapt(load(base)).save_pretrained(tmp_path / "adapter")
    layer = os.path.getsize(f"{base}/model.safetensors") / 8
    assert on_ranks(1, merge_growth, base, tmp_path, by_command)[0] <= layers * layer


def test_neither_the_base_nor_a_folder_with_an_adapter_takes_the_output(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint(), tmp_path / "base")
    model = adapt(load(str(base)))
    for name in ("run", "run/checkpoint"):
        model.save_pretrained(tmp_path / name)
    with pytest.raises(SystemExit, match="is also an input"):
        run("merge", tmp_path / "run", base, "--overwrite")
    with pytest.raises(SystemExit, match="is also an input"):
        run("export", tmp_path / "run", tmp_path / "m.gguf", "--model", str(tmp_path / "m.gguf"), "--overwrite")
    with pytest.raises(SystemExit, match="holds an adapter"):
        run("merge", tmp_path / "run/checkpoint", tmp_path / "run", "--overwrite")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        model.merge_and_unload().save_pretrained(tmp_path / "run")


def test_an_export_refuses_embeddings_only_if_they_have_changed(checkpoint, tmp_path):
    model = adapt(load(checkpoint()))
    model.save_pretrained(tmp_path / "same", save_embedding_layers=True)
    run("export", tmp_path / "same", tmp_path / "same.gguf")
    model.get_input_embeddings().weight.data[5] = 0
    model.save_pretrained(tmp_path / "changed", save_embedding_layers=True)
    with pytest.raises(SystemExit, match="changed embeddings"):
        run("export", tmp_path / "changed", tmp_path / "changed.gguf")


@pytest.mark.parametrize("lora", [{"layers_to_transform": [0]}, {"target_modules": r".*\.0\..*\.q_proj"}], ids=str)
def test_an_adapter_on_some_layers_stays_there_and_reads_back(checkpoint, tmp_path, lora):
    model = adapt(load(checkpoint()), **lora)
    assert not any(".1.self_attn" in name and "lora_" in name for name, _ in model.named_parameters())
    model.save_pretrained(tmp_path / "adapter")
    run("export", tmp_path / "adapter", tmp_path / "vllm")
    torch.testing.assert_close(logits_of(load_adapter(load(checkpoint()), tmp_path / "vllm")), logits_of(model))


def test_a_merge_keeps_the_config_that_the_adapter_was_trained_with(checkpoint, tmp_path):
    model = adapt(load(checkpoint(), num_experts_per_tok=3, output_router_logits=True))
    model.save_pretrained(tmp_path / "adapter")
    run("merge", tmp_path / "adapter", tmp_path / "merged")
    merged = load_stock(tmp_path / "merged")
    torch.testing.assert_close(logits_of(merged), logits_of(model))
    assert not merged.config.output_router_logits


def test_nllbs_merge_keeps_its_token_dropout_and_says_that_stock_differs(tmp_path, caplog):
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in NLLB_SIDE.items()}
    config = NllbMoeConfig(vocab_size=64, d_model=32, num_experts=4, **sizes)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path / "base")
    adapt(load(tmp_path / "base", auto=AutoModelForSeq2SeqLM, moe_token_dropout=0.05)).save_pretrained(tmp_path / "a")
    run("merge", tmp_path / "a", tmp_path / "merged")
    assert NllbMoeConfig.from_pretrained(tmp_path / "merged").moe_token_dropout == 0.05
    card = (tmp_path / "a/README.md").read_text()
    assert "wrong experts" in caplog.text and "wrong experts" in card and "PeftModel" not in card


def test_a_base_with_a_temperature_and_no_sampling_merges(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint(), tmp_path / "base")
    (base / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 9}')
    adapt(load(base)).save_pretrained(tmp_path / "adapter")
    run("merge", tmp_path / "adapter", tmp_path / "merged")
    saved = json.loads((tmp_path / "merged/generation_config.json").read_text())
    assert (saved["temperature"], set(saved["eos_token_id"])) == (0.6, {2, 9})


@pytest.mark.parametrize("command", ["merge", "export"])
def test_an_overwritten_output_keeps_no_template_of_the_old_one(checkpoint, tmp_path, command):
    model, tokenizer = adapt(load(checkpoint())), tiny_tokenizer()
    for name, template in (("first", tokenizer.chat_template), ("second", None)):
        tokenizer.chat_template = template
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / name)
        run(command, tmp_path / name, tmp_path / "out", "--overwrite")
        assert (tmp_path / "out/chat_template.jinja").exists() == bool(template)


def test_a_merge_does_not_leave_out_the_adapters_damaged_tokenizer(checkpoint, tmp_path):
    for part in (adapt(load(checkpoint())), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "adapter")
    os.truncate(tmp_path / "adapter/tokenizer.json", 100)
    with pytest.raises(SystemExit, match=r"tokenizer in .* cannot be read"):
        run("merge", tmp_path / "adapter", tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("changes", [{}, {"num_experts_per_tok": 3}], ids=str)
def test_an_export_names_the_config_changes_that_it_cannot_hold(checkpoint, tmp_path, caplog, changes):
    adapt(load(checkpoint(), **changes)).save_pretrained(tmp_path / "adapter")
    run("export", tmp_path / "adapter", tmp_path / "vllm")
    assert (f"Serve it so too: {changes}" in caplog.text) if changes else "Serve it" not in caplog.text
