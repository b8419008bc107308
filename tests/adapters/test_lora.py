import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, LoraModel, PeftModel, get_peft_model, prepare_model_for_kbit_training
from peft.utils.hotswap import hotswap_adapter

from hf_moe_shard import ExpertLoraConfig, load_adapter
from hf_moe_shard.cli import main
from hf_moe_shard.experts.grouped_linear import Grouping, Lora, grouped_linear
from hf_moe_shard.experts.rowwise import drop
from hf_moe_shard.formats import float_weight
from hf_moe_shard.kernels import backend_for
from tests.families import EXPERTS, FAMILIES, adapt, adapt_stock, batch, load, load_stock, logits_of, randomize
from tests.runs import read_weights


def test_the_trainable_count_is_exact(checkpoint):
    model = adapt(load(checkpoint("granitemoe"), expert_format="nf4"), r=4, expert_r=2, target_router=True)
    attention, router = 4 * 2 * ((64 + 64) + (64 + 32)), 4 * (64 + EXPERTS)
    experts = EXPERTS * 2 * ((64 + 256) + (128 + 64))
    assert model.get_nb_trainable_parameters()[0] == 2 * (attention + experts + router)
    assert all(
        p.dtype == torch.float32 for p in adapt(load(checkpoint(), torch.bfloat16)).parameters() if p.requires_grad
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_peft_agrees_before_and_after_merging(checkpoint, tmp_path, family):
    ours = adapt(load(checkpoint(family)), lora_dropout=0.1, expert_r=5, expert_lora_alpha=3)
    ours.save_pretrained(tmp_path)
    stock = PeftModel.from_pretrained(load_stock(checkpoint(family)), tmp_path, strict_adapter_check="error")
    assert type(stock.base_model) is LoraModel
    assert (logits_of(ours) - logits_of(load(checkpoint(family)))).abs().max() > 0.1
    torch.testing.assert_close(logits_of(stock), logits_of(ours))
    torch.testing.assert_close(logits_of(stock.merge_and_unload()), logits_of(ours))
    expected = logits_of(ours)
    torch.testing.assert_close(logits_of(ours.merge_and_unload()), expected)


def test_a_plain_lora_config_works_over_packed_experts(checkpoint, tmp_path):
    base = load(checkpoint(), expert_format="nf4")
    stock = load_stock(checkpoint(), like=base)
    ours = adapt_stock(prepare_model_for_kbit_training(base))
    ours.save_pretrained(tmp_path)
    torch.testing.assert_close(logits_of(PeftModel.from_pretrained(stock, tmp_path)), logits_of(ours))
    again = PeftModel.from_pretrained(load(checkpoint(), expert_format="nf4"), tmp_path)
    assert torch.equal(logits_of(again), logits_of(ours))


def test_a_seed_gives_stock_pefts_start(checkpoint, tmp_path):
    logits = []
    for model, attach in ((load(checkpoint()), adapt), (load_stock(checkpoint()), adapt_stock)):
        torch.manual_seed(5)
        attach(model).save_pretrained(tmp_path)
        logits.append(load_adapter(load(checkpoint()), tmp_path).state_dict())
    for name in (name for name in logits[0] if "lora_A" in name):
        assert torch.equal(logits[0][name], logits[1][name])


def test_dropout_and_a_second_adapter_against_a_plain_loop():
    choices = torch.rand(9, 3).topk(2).indices
    shapes = (9, 16), (3, 8, 16), (3, 2, 16), (3, 8, 2), (3, 5, 16), (3, 8, 5)
    x, weight, a, b, other_a, other_b = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grouping = Grouping(backend_for(x.device).route(choices, 3), gather=True, combine=True)
    torch.manual_seed(1)
    out = grouped_linear(x, float_weight(weight), grouping, adapters=[Lora(a, b, 0.5, 0.3), Lora(other_a, other_b, 2)])
    torch.manual_seed(1)
    dropped = x * (drop(torch.ones_like(x), 0.3) != 0) / 0.7
    expected = torch.stack([
        sum((weight[e] + 2 * other_b[e] @ other_a[e]) @ x[t] + 0.5 * b[e] @ a[e] @ dropped[t] for e in choices[t])
        for t in range(9)
    ])  # fmt: skip
    grad = torch.randn_like(out)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (out, expected)), rtol=1e-4, atol=1e-4)


def test_dropout_acts_in_training_only(checkpoint):
    model, ids = adapt(load(checkpoint()), lora_dropout=0.5, target_modules=[]), batch()["input_ids"]
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)
    assert torch.equal(logits_of(model), logits_of(model))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ExpertLoraConfig(target_modules=["q_proj", "qq_proj"]), "'qq_proj' matches nothing"),
        (ExpertLoraConfig(target_parameters=["experts.up"]), "'experts.up' matches nothing"),
        (LoraConfig(target_modules=["q_proj", "gate_proj"]), "'gate_proj' matches nothing.*ExpertLoraConfig"),
        (LoraConfig(target_modules="all-linear"), "use ExpertLoraConfig"),
        (ExpertLoraConfig(use_dora=True), "use_dora is not supported on .*experts"),
        (ExpertLoraConfig(init_lora_weights="pissa"), "'pissa' is not supported"),
        (ExpertLoraConfig(bias="all"), "frozen base"),
    ],
)
def test_a_config_that_would_mislead_is_refused(checkpoint, config, message):
    model = load(checkpoint("granitemoe"), expert_format="nf4")
    with pytest.raises(ValueError, match=message):
        get_peft_model(model, config)
    assert not any("lora" in name for name in model.state_dict())


def test_a_stock_model_is_refused_by_naming_the_call(checkpoint):
    with pytest.raises(ValueError, match=r"MoeShardConfig\.from_pretrained"):
        get_peft_model(load_stock(checkpoint()), ExpertLoraConfig())


def test_factors_on_packed_weights_can_take_the_models_dtype(checkpoint):
    base = load(checkpoint(), torch.bfloat16, expert_format="nf4", dense_format="nf4")
    model = get_peft_model(base, ExpertLoraConfig(), autocast_adapter_dtype=False).train()
    model(**batch()).loss.backward()
    assert {p.grad.dtype for p in model.parameters() if p.requires_grad} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("options", "dense"),
    [
        ({"exclude_modules": ["k_proj"]}, {"q_proj", "v_proj", "o_proj"}),
        ({"target_modules": r".*\.(q_proj|down_proj)"}, {"q_proj"}),
    ],
)
def test_exclusions_and_patterns(checkpoint, options, dense):
    trained = [name for name, p in adapt(load(checkpoint("mixtral")), **options).named_parameters() if p.requires_grad]
    assert {name.split(".")[-4] for name in trained} == dense | {"experts", "base_layer"}


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_embedding_rows_that_an_adapter_brought_are_saved_again(checkpoint, tmp_path, target):
    base = load_stock(checkpoint())
    (base.lm_head if target == "lm_head" else base.model.embed_tokens).weight.data[40:60].normal_(std=0.1)
    stock = adapt_stock(base, target_modules=[target])
    stock.save_pretrained(tmp_path / "first")
    load_adapter(load(checkpoint()), tmp_path / "first").save_pretrained(tmp_path / "second")
    torch.testing.assert_close(logits_of(load_adapter(load(checkpoint()), tmp_path / "second")), logits_of(stock))


def test_a_given_state_dict_is_what_is_saved(checkpoint, tmp_path):
    model = adapt(load(checkpoint()))
    expected, snapshot = logits_of(model), {name: value.clone() for name, value in model.state_dict().items()}
    randomize(model).save_pretrained(tmp_path, state_dict=snapshot)
    torch.testing.assert_close(logits_of(load_adapter(load(checkpoint()), tmp_path)), expected)


def test_another_method_loads_back(checkpoint, tmp_path):
    config = IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False)
    model = get_peft_model(load(checkpoint()), config)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(PeftModel.from_pretrained(load(checkpoint()), tmp_path)), logits_of(model))


def test_a_refused_swap_or_merge_changes_nothing(checkpoint, tmp_path):
    adapt(load(checkpoint())).save_pretrained(tmp_path)
    model = adapt(load(checkpoint(), expert_format="nf4"))
    before = logits_of(model)
    with pytest.raises(NotImplementedError, match="load_adapter"):
        hotswap_adapter(model, str(tmp_path), "default")
    with pytest.raises(ValueError, match="packed"):
        model.merge_adapter()
    assert torch.equal(logits_of(model), before)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"], ids=["tied", "untied"])
def test_rows_set_by_hand_travel_and_unchanged_ones_do_not(checkpoint, tmp_path, family):
    model = adapt(load(checkpoint(family)), target_modules=["embed_tokens"])
    model.save_pretrained(tmp_path / "unchanged")
    assert all("lora_" in key for key in read_weights(tmp_path / "unchanged"))
    model.get_input_embeddings().base_layer.weight.data[3:60].normal_(std=0.1)
    model.add_adapter("second", ExpertLoraConfig())
    model.save_pretrained(tmp_path / "changed", save_embedding_layers="auto", selected_adapters=["default"])
    main(["merge", str(tmp_path / "changed"), "--output", str(tmp_path / "merged")])
    torch.testing.assert_close(logits_of(load_stock(tmp_path / "merged")), logits_of(model), rtol=1e-4, atol=1e-4)
    model.set_adapter("second")
    model.save_pretrained(tmp_path / "both", save_embedding_layers=True)
    torch.testing.assert_close(
        logits_of(load_adapter(load(checkpoint(family)), tmp_path / "both/second")), logits_of(model)
    )


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"], ids=["tied", "untied"])
@pytest.mark.parametrize("lora", [{}, {"trainable_token_indices": [5]}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_edited_row_travels_with_no_lora_on_it(checkpoint, tmp_path, family, lora):
    base = load(checkpoint(family))
    weight, model = base.get_input_embeddings().weight, adapt(base, **lora)
    model.save_pretrained(tmp_path / "unchanged")
    assert not any("embed_tokens" in key and key.endswith("weight") for key in read_weights(tmp_path / "unchanged"))
    weight.data[batch()["input_ids"][0, 0]] = 0.3
    copy.deepcopy(model).save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "merged")])
    reloaded = (PeftModel.from_pretrained(way(checkpoint(family)), tmp_path / "adapter") for way in (load, load_stock))
    for again in (*reloaded, load_stock(tmp_path / "merged")):
        torch.testing.assert_close(logits_of(again), logits_of(model), rtol=1e-4, atol=1e-4)


def test_a_head_untied_by_hand_stays_untied(checkpoint, tmp_path):
    base = load(checkpoint("granitemoe"))
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.detach().flip(0))
    model = adapt(base)
    model.save_pretrained(tmp_path / "adapter")
    main(["merge", str(tmp_path / "adapter"), "--output", str(tmp_path / "merged")])
    for again in (load_adapter(load(checkpoint("granitemoe")), tmp_path / "adapter"), load_stock(tmp_path / "merged")):
        torch.testing.assert_close(logits_of(again), logits_of(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("loaded", [torch.bfloat16, torch.float16])
def test_a_cast_is_no_change_to_the_embeddings(checkpoint, tmp_path, loaded):
    adapt(load(checkpoint(), loaded).float()).save_pretrained(tmp_path)
    assert all("lora_" in key for key in read_weights(tmp_path))
