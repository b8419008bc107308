import copy
import json
import logging
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaConfig, Qwen3MoeForCausalLM, pipeline

from hf_moe_shard import MoeShardConfig, load_tokenizer
from hf_moe_shard.adapters import SavedAdapter
from hf_moe_shard.models.structure import experts_of
from tests import sweep
from tests.families import FAMILIES, adapt, batch, load, load_stock, logits_of, tiny_config, tiny_tokenizer
from tests.ranks import on_ranks, peak_growth_of

ALL_NF4 = {"expert_format": "nf4", "dense_format": "nf4", "nf4_double_quant": True}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_four_bit_load_packs_the_experts_and_says_so(checkpoint, family, caplog):
    def expert_bytes(model):
        return sum(p.nbytes for experts in experts_of(model).values() for p in experts.parameters())

    with caplog.at_level(logging.INFO):
        packed = load(checkpoint(family), torch.bfloat16, expert_format="nf4")
    assert expert_bytes(packed) <= 0.3 * expert_bytes(load(checkpoint(family), torch.bfloat16))
    assert "4 expert weights as nf4" in caplog.text


def peak_growth(path):
    def load_packed():
        return load(path, torch.bfloat16, expert_format="nf4")

    load_packed()
    growth, model = peak_growth_of(load_packed)
    return growth, sum(p.nbytes for p in model.parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_load_peaks_at_the_packed_model_plus_one_layer(checkpoint):
    path = checkpoint(hidden_size=256, moe_intermediate_size=512, num_experts=32, num_hidden_layers=6)
    growth, packed = on_ranks(1, peak_growth, path)[0]
    assert growth <= packed + Path(path, "model.safetensors").stat().st_size / 6


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_model_saves_and_reloads(checkpoint, tmp_path, family):
    model = load(checkpoint(family), **ALL_NF4)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    for again in (load(tmp_path), load(tmp_path, **ALL_NF4)):
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(logits_of(again), logits_of(model))
        assert again.base_id == family
    with pytest.raises(ValueError, match="MoeShardConfig"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    unpacked = load(tmp_path, expert_format="float", dense_format="float")
    torch.testing.assert_close(logits_of(unpacked), logits_of(model))
    with pytest.raises(ValueError, match="quantizing twice"):
        load(tmp_path, expert_format="nf4", nf4_block_size=32)


def test_without_this_package_a_packed_model_fails_loudly_and_a_float_one_loads(checkpoint, tmp_path):
    load(checkpoint(), expert_format="nf4").save_pretrained(tmp_path / "packed")
    load(checkpoint()).save_pretrained(tmp_path / "float")
    script = """
import sys, torch
from transformers import AutoModelForCausalLM
ids = torch.arange(9)[None]
before = AutoModelForCausalLM.from_pretrained("float")
try:
    AutoModelForCausalLM.from_pretrained("packed")
    sys.exit("it loaded")
except ValueError as error:
    assert "hf_moe_shard.MoeShardConfig" in str(error)
from hf_moe_shard import MoeShardConfig
MoeShardConfig.from_pretrained("float")
after = AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert type(after) is type(before) and torch.equal(after(ids).logits, before(ids).logits)
"""
    subprocess.run([sys.executable, "-c", script, checkpoint()], cwd=tmp_path, check=True)


def test_saving_over_a_model_leaves_none_of_its_weights(checkpoint, tmp_path):
    load(checkpoint()).save_pretrained(tmp_path)
    model = load(checkpoint(), expert_format="nf4")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert torch.equal(logits_of(load(tmp_path)), logits_of(model))


def test_pipeline_and_hidden_states(checkpoint):
    ours = load(checkpoint(), expert_format="nf4")
    stock = load_stock(checkpoint(), like=ours)
    texts = [
        pipeline("text-generation", m, tokenizer=checkpoint())("Hi", max_new_tokens=5, do_sample=False)
        for m in (ours, stock)
    ]
    assert texts[0] == texts[1]
    ids, backbone = batch()["input_ids"], load(checkpoint(), auto=AutoModel, expert_format="nf4")
    torch.testing.assert_close(backbone(ids).last_hidden_state, stock.model(ids).last_hidden_state)


def test_copies_and_pickles(checkpoint):
    model = adapt(load(checkpoint(), expert_format="nf4"))
    assert torch.equal(logits_of(copy.deepcopy(model)), logits_of(model))
    base = load(checkpoint(), expert_format="nf4")
    assert torch.equal(logits_of(pickle.loads(pickle.dumps(base))), logits_of(base))


def test_from_config_packs_fresh_weights():
    model = AutoModelForCausalLM.from_config(MoeShardConfig.from_config(tiny_config("olmoe"), expert_format="nf4"))
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.uint8
    assert logits_of(model).isfinite().all()


def test_a_cast_leaves_packed_scales_alone(checkpoint):
    model = load(checkpoint(), expert_format="nf4")
    experts = model.model.layers[0].mlp.experts
    before = experts.stored("down_proj").decode()
    model.to(torch.bfloat16)
    assert torch.equal(experts.stored("down_proj").decode(), before)


EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop(EXPERT), r"layers\.1\.mlp\.experts\.gate_up_proj is missing experts\.3\.up_proj"),
        (lambda w: w.pop("model.norm.weight"), r"1 missing: model\.norm\.weight"),
        (lambda w: w.pop("lm_head.weight"), r"1 missing: lm_head\.weight"),
        (lambda w: w.update(stray=torch.zeros(1)), "1 surplus: stray"),
        (lambda w: w.update({EXPERT: w[EXPERT][:5]}), "expert 3 has the shapes"),
        (lambda w: w.update({EXPERT: w[EXPERT].to(torch.int8)}), "expert 3 has"),
        (lambda w: w.update({"model.norm.weight": torch.ones(3)}), r"model\.norm\.weight is \(3,\), not \(64,\)"),
        (lambda w: [w.pop(key) for key in list(w) if ".experts.5." in key], r"is \(5, 64, 64\), not \(6, 64, 64\)"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused_by_name(checkpoint, tmp_path, change, message):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load(folder, expert_format="nf4")


def test_truncated_pickled_and_newer_files_are_refused(checkpoint, tmp_path):
    load(checkpoint(), expert_format="nf4").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    weights = tmp_path / "model.safetensors"
    config["quantization_config"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format version 2"):
        load(tmp_path)
    config["quantization_config"]["version"] = 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert_format": "int3"}, "expert_format must be .* not 'int3'"),
        ({"expert_fromat": "nf4"}, "Unknown option expert_fromat"),
        ({"expert_format": "nf4", "nf4_block_size": 48}, "block_size must be one of"),
        ({"nf4_block_size": 32}, "need expert_format='nf4'"),
        ({"expert_format": "nf4", "nf4_block_size": 128}, "gate_up_proj .* 128 does not divide its width 64"),
        ({"expert_parallel_size": 2}, "does not divide the world size 1"),
        ({"mlp_only_layers": [0, 1]}, "dense model"),
        ({"num_experts_per_tok": 7}, "each token to 7 experts, and a layer has 6"),
        ({"num_experts_per_tok": 0}, "each token to 0 experts"),
        ({"hidden_size": 1 << 31}, "hidden_size is 2,147,483,648, and the limit"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1,000,000,000, and the limit"),
    ],
)
def test_bad_options(checkpoint, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load(checkpoint(), **options)


def test_a_dense_family_is_refused(tmp_path):
    LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'llama' is not a Mixture-of-Experts"):
        MoeShardConfig.from_pretrained(tmp_path)


def test_the_config_is_the_familys_own(checkpoint):
    config, stock = (
        MoeShardConfig.from_pretrained(checkpoint(), expert_format="nf4"),
        AutoConfig.from_pretrained(checkpoint()),
    )
    assert isinstance(config, MoeShardConfig) and isinstance(config, type(stock))
    assert config.to_dict() == stock.to_dict()


def test_changing_mapped_weights_reaches_neither_the_file_nor_another_model(checkpoint, tmp_path):
    shutil.copytree(checkpoint("granitemoe"), tmp_path, dirs_exist_ok=True)
    changed, other = load(tmp_path), load(tmp_path)
    before = logits_of(other)
    for parameter in changed.parameters():
        parameter.data *= 2
    assert torch.equal(logits_of(load(tmp_path)), before)
    changed.save_pretrained(tmp_path)
    assert torch.equal(logits_of(other), before)
    assert torch.equal(logits_of(load(tmp_path)), logits_of(changed))


@pytest.mark.parametrize(
    ("stage", "module", "weight"),
    [
        ("layer", "model.layers.1.mlp.experts", "down_proj"),
        ("layer", "model.layers.0.self_attn.k_proj", "weight"),
        ("head", "lm_head", "weight"),
    ],
)
def test_an_error_while_running_names_its_stage_and_layer(checkpoint, stage, module, weight):
    model = load(checkpoint())
    broken = model.get_parameter(f"{module}.{weight}")
    broken.data = broken.data[..., 1:]
    with pytest.raises(ValueError, match=f"{stage}: this was raised in {module}$"):
        model.train()(**batch())


def test_a_snapshots_commit_is_recorded_beside_the_hub_id(checkpoint, tmp_path):
    snapshot = shutil.copytree(checkpoint(), tmp_path / "models--team--model/snapshots" / ("c" * 40))
    adapt(load(snapshot)).save_pretrained(tmp_path / "adapter")
    contract = SavedAdapter.read(tmp_path / "adapter").contract
    assert (contract["base_id"], contract["base_revision"]) == ("team/model", "c" * 40)
    with pytest.raises(ValueError, match="base_id must not be empty"):
        load(snapshot, base_id=" ")


def test_a_multimodal_checkpoint_loads_as_its_text_model():
    assert sweep.check("dots3_note")[0] == "matches stock"


def test_a_familys_own_class_cannot_ignore_the_options(checkpoint):
    config = MoeShardConfig.from_pretrained(checkpoint(), expert_format="nf4")
    with pytest.raises(ValueError, match="load with an Auto class"):
        Qwen3MoeForCausalLM.from_pretrained(checkpoint(), config=config)


def test_load_tokenizer_takes_auto_tokenizers_arguments(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path, trust_remote_code=False).get_vocab() == tiny_tokenizer().get_vocab()
