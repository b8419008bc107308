import json
import re
import shutil

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig, MoeTrainerMixin, load_adapter
from hf_moe_shard.adapters import AdapterError, SavedAdapter
from hf_moe_shard.adapters.saving import file_keys
from hf_moe_shard.cli import main
from hf_moe_shard.models.base_id import default_base_id
from tests.families import EXPERTS, adapt, adapt_stock, load, load_stock, logits_of, tiny_tokenizer
from tests.gguf_files import wide, write_gguf
from tests.packers import quantize_checkpoint
from tests.runs import arguments

NF4 = {"expert_format": "nf4"}
DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def saved(checkpoint, tmp_path):
    model = adapt(load(checkpoint(), **NF4), lora_dropout=0.25)
    model.save_pretrained(tmp_path)
    return model


def test_the_contract_is_read_without_a_base(saved, tmp_path):
    adapter = SavedAdapter.read(tmp_path)
    assert all(".lora_" in key for key in adapter.tensors)
    assert [adapter.contract[key] for key in ("version", "base_id", "backends")] == [1, "qwen3_moe", ["numba"]]
    assert adapter.contract["targets"][DOWN] == {
        "shape": [EXPERTS, 64, 64],
        "format": {"name": "nf4", "block_size": 64, "double_quant": False},
        "rank": 4,
        "scale": 2.0,
        "dropout": 0.25,
        "dtypes": ["float32", "float32"],
        "trains": [True, True],
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_round_trip_is_exact_and_restores_how_it_trains(saved, checkpoint, tmp_path, dtype):
    for name, parameter in saved.named_parameters():
        if "lora_" in name:
            parameter.data, parameter.requires_grad = parameter.data.to(dtype), "lora_B" in name
    saved.save_pretrained(tmp_path)
    again = load_adapter(load(checkpoint(), **NF4), tmp_path, is_trainable=True)
    torch.testing.assert_close(again.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert [p.requires_grad for p in again.parameters()] == [p.requires_grad for p in saved.parameters()]
    assert {m.p for m in again.modules() if isinstance(m, torch.nn.Dropout)} == {0.25}


# field, another value, whether it may still be used, whether training may resume
CHANGES = [
    ("version", 2, False, False),
    ("base_id", "someone/else", False, False),
    ("shape", [EXPERTS, 64, 128], False, False),
    ("backends", ["triton"], True, True),
    ("format", {"name": "nf4", "block_size": 32, "double_quant": False}, True, False),
    ("format", {"name": "float", "dtype": "bfloat16"}, True, False),
    ("rank", 8, True, False),
    ("scale", 1.0, True, False),
    ("dropout", 0.5, True, False),
    ("dtypes", ["float32", "bfloat16"], True, False),
    ("trains", [False, True], True, False),
]


@pytest.mark.parametrize(("field", "value", "usable", "resumable"), CHANGES)
def test_each_field_changed_alone(saved, checkpoint, tmp_path, field, value, usable, resumable):
    adapter = SavedAdapter.read(tmp_path)
    holder = adapter.contract if field in adapter.contract else adapter.contract["targets"][DOWN]
    before, holder[field] = holder[field], value
    adapter.write(tmp_path)
    fresh, training = load(checkpoint(), **NF4), adapt(load(checkpoint(), **NF4), lora_dropout=0.25)
    for model, resume, accepted in ((fresh, False, usable), (training, True, resumable)):
        logits, trainable = logits_of(model), [p.requires_grad for p in model.parameters()]
        if accepted:
            assert torch.equal(logits_of(load_adapter(model, tmp_path, is_trainable=resume)), logits_of(saved))
            continue
        with pytest.raises(AdapterError, match=field) as refusal:
            load_adapter(model, tmp_path, is_trainable=resume)
        assert all(json.dumps(side).strip('"') in str(refusal.value) for side in (before, value))
        assert torch.equal(logits_of(model), logits)
        assert [p.requires_grad for p in model.parameters()] == trainable


def test_the_message_says_how_to_go_on(saved, checkpoint, tmp_path):
    other = load(checkpoint(), base_id="a-copy")
    with pytest.raises(AdapterError) as refusal:
        load_adapter(other, tmp_path, is_trainable=True)
    advice = re.search(r"with (base_id=.*)\.$", str(refusal.value))[1].replace(" and ", ", ")
    model = eval(f"load_adapter(other, tmp_path, is_trainable=True, {advice})")
    assert model.get_nb_trainable_parameters()[0] == saved.get_nb_trainable_parameters()[0]


def test_another_revision_warns_in_use_and_is_refused_in_training(saved, checkpoint, tmp_path):
    saved.config.base_revision = "a" * 40
    saved.save_pretrained(tmp_path)
    model = load(checkpoint(), **NF4)
    model.config.base_revision = "b" * 40
    with pytest.raises(AdapterError, match="base_revision"):
        load_adapter(model, tmp_path, is_trainable=True)
    with pytest.warns(UserWarning, match="another revision"):
        load_adapter(model, tmp_path)


@pytest.mark.parametrize("reopened", [False, True], ids=["original", "packed save"])
def test_models_in_one_repo_are_told_apart(checkpoint, tmp_path, reopened):
    repo, adapter = shutil.copytree(checkpoint(), tmp_path / "repo"), tmp_path / "adapter"
    second = load_stock(repo)
    second.lm_head.weight.data.neg_()
    second.save_pretrained(repo / "second")
    config = MoeShardConfig.from_pretrained(repo, subfolder="second", **NF4)
    base = AutoModelForCausalLM.from_pretrained(repo, config=config)
    assert base.lm_head.weight.equal(second.lm_head.weight)
    if reopened:
        base.save_pretrained(tmp_path / "packed")
        base = load(tmp_path / "packed")
    model = adapt(base)
    model.save_pretrained(adapter)
    assert "subfolder='second'" in (adapter / "README.md").read_text()

    with pytest.raises(AdapterError, match=r"(?s)base_subfolder: .*'second'.*with base_id='repo'\.$"):
        load_adapter(load(repo), adapter)
    merge = ["merge", str(adapter), "--output", str(tmp_path / "merged")]
    with pytest.raises(SystemExit, match="subfolder second of its base"):
        main(merge)
    main([*merge, "--model", str(repo / "second"), "--base_id", "repo"])
    for base, named in ((load(repo, subfolder="second/", **NF4), None), (load(repo / "second", **NF4), "repo")):
        torch.testing.assert_close(logits_of(load_adapter(base, adapter, base_id=named)), logits_of(model))


def rewrite(change):
    def damage(folder):
        adapter = SavedAdapter.read(folder)
        change(adapter)
        adapter.write(folder)

    return damage


KEY, WEIGHTS = "base_model.model.model.layers.0.mlp.experts.lora_B.weight", "adapter_model.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]),
            "adapter_model.safetensors is truncated",
        ),
        (lambda f: (f / WEIGHTS).rename(f / "adapter_model.bin"), "Pickled adapters"),
        (lambda f: (f / "adapter_config.json").write_text("{"), "adapter_config.json is not a LoRA config"),
        (rewrite(lambda a: a.tensors.pop(KEY)), "experts.lora_B.weight is missing"),
        (rewrite(lambda a: a.tensors.update(stray=torch.zeros(1))), "stray has no place"),
        (rewrite(lambda a: a.tensors[KEY][0].fill_(torch.nan)), "lora_B.weight holds NaN"),
        (rewrite(lambda a: setattr(a.config, "r", 2)), r"has the shape \["),
        (rewrite(lambda a: a.contract["targets"][DOWN].pop("rank")), "corrupt contract"),
    ],
)
def test_a_damaged_adapter_is_refused_by_name(saved, checkpoint, tmp_path, damage, message):
    damage(tmp_path)
    model = load(checkpoint())
    with pytest.raises(AdapterError, match=message):
        load_adapter(model, tmp_path)
    assert not any("lora" in name for name in model.state_dict())


def test_stock_pefts_adapter_is_checked_by_what_it_states(checkpoint, tmp_path):
    stock = adapt_stock(load_stock(checkpoint()), rank_pattern={"down_proj": 2})
    stock.save_pretrained(tmp_path)
    torch.testing.assert_close(logits_of(load_adapter(load(checkpoint()), tmp_path)), logits_of(stock))
    with pytest.raises(AdapterError, match="base_id"):
        load_adapter(load(checkpoint("olmoe")), tmp_path)
    with pytest.raises(AdapterError, match="has the shape"):
        load_adapter(load(checkpoint(num_experts=8)), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("rslora", [False, True])
def test_a_per_expert_adapter_from_transformers_4(checkpoint, tmp_path, family, rslora):
    """Against the checkpoint's own per-expert weights, with each update added by hand."""
    from safetensors.torch import load_file

    from tests.packers import write_pair

    weights, tensors = load_file(f"{checkpoint(family)}/model.safetensors"), {}
    for name, weight in weights.items():
        if re.search(r"experts\.\d|q_proj|\.gate\.", name):
            a, b = torch.randn(3, weight.shape[1]) / 9, torch.randn(len(weight), 3) / 9
            weight += b @ a * 2 / (3**0.5 if rslora else 3)
            tensors |= {f"base_model.model.{name[:-7]}.lora_{side}.weight": x for side, x in (("A", a), ("B", b))}
    save_file(tensors, tmp_path / WEIGHTS)
    targets = sorted({key.split(".")[-3] for key in tensors})
    config = {
        "peft_type": "LORA",
        "r": 3,
        "lora_alpha": 2,
        "use_rslora": rslora,
        "target_modules": targets,
        "lora_dropout": 0.1,
    }
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": f"/data/{family}"}))
    expected = logits_of(load_stock(write_pair(checkpoint(family), tmp_path, {}, weights, {})[1]))
    torch.testing.assert_close(logits_of(load_adapter(load(checkpoint(family)), tmp_path)), expected, rtol=0, atol=5e-5)


def test_named_adapters_switch_disable_and_save(saved, checkpoint, tmp_path):
    second = adapt(load(checkpoint(), **NF4), r=2)
    second.save_pretrained(tmp_path / "second")
    model = load_adapter(load_adapter(load(checkpoint(), **NF4), tmp_path), tmp_path / "second", adapter_name="other")
    assert torch.equal(logits_of(model), logits_of(saved))
    model.set_adapter("other")
    assert torch.equal(logits_of(model), logits_of(second))
    with model.disable_adapter():
        assert torch.equal(logits_of(model), logits_of(load(checkpoint(), **NF4)))
    model.save_pretrained(tmp_path / "both")
    assert torch.equal(
        logits_of(PeftModel.from_pretrained(load(checkpoint(), **NF4), tmp_path / "both/other")), logits_of(second)
    )


@pytest.mark.parametrize("fresh", [True, False])
def test_dpo_takes_its_start_as_the_reference(checkpoint, tmp_path, fresh):
    model = get_peft_model(load(checkpoint(), **NF4), ExpertLoraConfig()) if fresh else adapt(load(checkpoint(), **NF4))
    data = Dataset.from_list([{"prompt": f"{n}?", "chosen": " yes", "rejected": " no"} for n in range(8)])
    kind = type("Mixed", (MoeTrainerMixin, DPOTrainer), {})
    trainer = kind(
        model,
        args=arguments(tmp_path, DPOConfig, router_aux_loss_coef=0.0),
        train_dataset=data,
        processing_class=tiny_tokenizer(),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(0.6931, abs=1e-3) and losses[-1] < 0.65


def test_grpo_measures_its_distance_from_the_base(checkpoint, tmp_path):
    args = arguments(tmp_path, GRPOConfig, num_generations=4, max_completion_length=4, beta=0.1, learning_rate=1e-2)
    trainer = GRPOTrainer(
        load(checkpoint(), **NF4),
        lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
        args,
        Dataset.from_list([{"prompt": f"{n}?"} for n in range(8)]),
        processing_class=tiny_tokenizer(),
        peft_config=ExpertLoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()
    distances = [entry["kl"] for entry in trainer.state.log_history if "kl" in entry]
    assert distances[0] == pytest.approx(0, abs=1e-6) and distances[-1] > 1e-4


def test_default_base_ids(tmp_path):
    snapshot = tmp_path / "models--team--model/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    assert default_base_id("team/model") == default_base_id(str(snapshot)) == "team/model"
    for file in ("Base-7B-Q4_K_M.gguf", "Base-7B.IQ4_XS.gguf", "Base-7B-bf16-00001-of-00002.gguf", "Base-7B.gguf"):
        assert default_base_id(str(tmp_path), file) == "Base-7B"
    for file in ("model.gguf", "ggml-model-f16.gguf", "q8_0.gguf"):
        assert default_base_id(str(tmp_path), file) == tmp_path.name


def test_transformers_own_way_to_load_an_adapter_names_ours(checkpoint):
    with pytest.raises(ValueError, match=r"hf_moe_shard\.load_adapter"):
        load(checkpoint()).load_adapter("anything")


def test_the_contract_records_each_formats_parameters(checkpoint, tmp_path):
    write_gguf(checkpoint(**wide("qwen3_moe")), tmp_path, {"ffn_down_exps": "Q6_K"})
    bases = [
        (load(checkpoint(), torch.bfloat16), {"name": "float", "dtype": "bfloat16"}),
        (
            load(quantize_checkpoint(checkpoint(), tmp_path / "awq", "awq")[0]),
            {"name": "int4", "group_size": 32, "scale_dtype": "float16", "ordered_rows": 0},
        ),
        (load(tmp_path, gguf_file="model.gguf"), {"name": "gguf", "type": "Q6_K"}),
    ]
    for base, expected in bases:
        adapt(base).save_pretrained(tmp_path / "adapter")
        assert SavedAdapter.read(tmp_path / "adapter").contract["targets"][DOWN]["format"] == expected


def test_a_base_whose_bias_trains_is_refused_and_packed_scales_cannot_train(checkpoint, tmp_path):
    model = adapt(load(checkpoint("gpt_oss"), **NF4))
    experts = model.get_base_model().model.layers[0].mlp.experts.get_base_layer()
    with pytest.raises(RuntimeError, match="floating point"):
        experts.down_proj.requires_grad_()
    experts.down_proj_bias.requires_grad_()
    with pytest.raises(AdapterError, match=r"not frozen: .*down_proj_bias"):
        model.save_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize("name", ["default", "second"])
def test_the_files_keys_are_the_ones_that_peft_gives(checkpoint, name):
    model = get_peft_model(load(checkpoint()), ExpertLoraConfig(target_router=True), name)
    model.add_adapter("other", ExpertLoraConfig(target_router=True))
    names = {key: key for key in model.state_dict()}
    assert file_keys(model, name) == get_peft_model_state_dict(model, names, name, save_embedding_layers=False)


def another_run(start, folder, change):
    model = load_stock(start)
    change(model)
    model.save_pretrained(folder / "qwen3_moe")
    return folder / "qwen3_moe"


def nudge_experts(model):
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data += 1e-3 * torch.randn_like(layer.mlp.experts.down_proj)


@pytest.mark.parametrize("change", [nudge_experts, lambda m: m.model.embed_tokens.weight.data.normal_(std=0.1)])
def test_two_bases_with_one_folder_name_are_told_apart(checkpoint, tmp_path, change):
    adapt(load(checkpoint(), **NF4)).save_pretrained(tmp_path / "adapter")
    other = another_run(checkpoint(), tmp_path, change)
    with pytest.raises(AdapterError, match=r"(?s)another model named 'qwen3_moe'.*base_id='qwen3_moe'"):
        load_adapter(load(other, **NF4), tmp_path / "adapter")
    with pytest.raises(SystemExit, match="another model named"):
        main(["merge", str(tmp_path / "adapter"), "--model", str(other), "--output", str(tmp_path / "merged")])
    assert "default" in load_adapter(load(other), tmp_path / "adapter", base_id="qwen3_moe").peft_config


def test_each_format_of_a_base_is_that_base_and_no_other(checkpoint, tmp_path):
    def unround(model):
        """Two-bit types are this far from the weights that they were made from."""
        weight = model.model.embed_tokens.weight.data
        weight += 0.35 * weight.std() * torch.randn_like(weight)

    decoded = write_gguf(checkpoint(**wide("qwen3_moe")), tmp_path / "qwen3_moe")
    own = another_run(decoded, tmp_path / "own", unround)
    other = another_run(own, tmp_path / "other", lambda model: model.model.embed_tokens.weight.data.normal_(std=0.1))
    for name, base in (("own", own), ("other", other)):
        adapt(load(base)).save_pretrained(tmp_path / name / "adapter")
    load(own, **NF4).save_pretrained(tmp_path / "packed")
    awq = shutil.move(quantize_checkpoint(own, tmp_path / "awq", "awq")[0], tmp_path / "awq/qwen3_moe")
    narrow = another_run(own, tmp_path / "bf16", lambda model: model.bfloat16())
    for base in (
        load(tmp_path / "qwen3_moe", gguf_file="model.gguf"),
        *map(load, (tmp_path / "packed", awq, narrow)),
    ):
        with pytest.raises(AdapterError, match="base_sample"):
            load_adapter(base, tmp_path / "other/adapter")
        assert "default" in load_adapter(base, tmp_path / "own/adapter").peft_config


def test_a_changed_config_must_be_changed_again(checkpoint, tmp_path):
    config = MoeShardConfig.from_pretrained(checkpoint())
    config.rope_parameters["rope_theta"], config.attention_dropout = 50.0, 0.1
    model = adapt(AutoModelForCausalLM.from_pretrained(checkpoint(), config=config))
    model.config.pad_token_id, model.config.use_cache = 7, False
    model.save_pretrained(tmp_path)
    with pytest.raises(AdapterError, match=r"config: the adapter has rope_parameters=.*50") as refusal:
        load_adapter(load(checkpoint()), tmp_path)
    config = MoeShardConfig.from_pretrained(checkpoint())
    exec(re.search(r"Call (.*) before", str(refusal.value))[1])
    again = load_adapter(AutoModelForCausalLM.from_pretrained(checkpoint(), config=config), tmp_path)
    assert torch.equal(logits_of(again), logits_of(model)) and again.config.pad_token_id == 7
    unchanged = load_adapter(load(checkpoint()), tmp_path, allow_changed=["config"])
    assert not torch.allclose(logits_of(unchanged), logits_of(model))


def test_a_change_that_only_the_model_has_is_refused_in_training_alone(saved, checkpoint, tmp_path):
    model = load(checkpoint(), num_experts_per_tok=3, **NF4)
    with pytest.raises(AdapterError, match="num_experts_per_tok=2, the model has 3"):
        load_adapter(model, tmp_path, is_trainable=True)
    assert load_adapter(model, tmp_path).config.num_experts_per_tok == 3


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_each_expert_keeps_its_own_alpha_and_its_familys_order_of_rows(checkpoint, tmp_path, family):
    stock, tensors = load_stock(checkpoint(family)), {}
    block, old = stock.model.layers[0].mlp, "block_sparse_moe" if family == "mixtral" else "mlp"
    first = block.experts.gate_up_proj.data
    gate, up = first.chunk(2, dim=1) if family == "mixtral" else (first.mT[:, 0::2], first.mT[:, 1::2])
    weights = {f"experts.{e}.{name}": w[e] for name, w in (("w1", gate), ("w3", up)) for e in range(EXPERTS)}
    weights |= {"gate": block.gate.weight.data} if family == "mixtral" else {}
    alphas = {f"{old}.experts.1.w1": 9, f"{old}.experts.2.w3": 6, f"{old}.gate": 12}
    for name, weight in weights.items():
        a, b = torch.randn(3, weight.shape[1]) / 9, torch.randn(len(weight), 3) / 9
        weight += b @ a * alphas.get(f"{old}.{name}", 2) / 3
        key = f"base_model.model.model.layers.0.{old}.{name}"
        tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    save_file(tensors, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 2, "alpha_pattern": alphas, "target_modules": ["w1", "w3"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    model = load_adapter(load(checkpoint(family)), tmp_path)
    torch.testing.assert_close(logits_of(model), logits_of(stock), rtol=0, atol=5e-5)
