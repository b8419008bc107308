"""PEFT's own calls on our models: each argument works as in stock, or is refused by name."""

import pickle

import pytest
import torch
from peft import PeftModel

from hf_moe_shard import load_adapter
from hf_moe_shard.adapters import hooks
from tests.families import adapt, load, load_stock, logits_of


def factor_dtypes(model):
    return {parameter.dtype for name, parameter in model.named_parameters() if "lora_" in name}


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("saved", [torch.float32, torch.float16])
def test_autocast_adapter_dtype(checkpoint, tmp_path, autocast, saved):
    adapt(load(checkpoint())).to(saved).save_pretrained(tmp_path)
    found = []
    for base in (
        load_stock(checkpoint(), dtype=torch.bfloat16),
        load(checkpoint(), torch.bfloat16, expert_format="nf4"),
    ):
        model = PeftModel.from_pretrained(base, tmp_path, "first", False, None, autocast)
        report = model.load_adapter(tmp_path, "second", autocast_adapter_dtype=autocast, low_cpu_mem_usage=False)
        assert not report.missing_keys and logits_of(model).isfinite().all()
        found.append(factor_dtypes(model))
    assert found[0] == found[1] == {torch.float32 if autocast else torch.bfloat16}


@pytest.mark.parametrize(
    "argument",
    [{"key_mapping": {"a": "b"}}, {"ignore_mismatched_sizes": True}, {"strict_adapter_check": "ignore"}, {"typo": 1}],
    ids=str,
)
def test_what_loading_cannot_do_is_refused_by_name(checkpoint, tmp_path, argument):
    model, base = adapt(load(checkpoint())), load(checkpoint())
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=next(iter(argument))):
        PeftModel.from_pretrained(base, tmp_path, **argument)
    with pytest.raises(ValueError, match=next(iter(argument))):
        model.load_adapter(tmp_path, "other", **argument)
    assert list(model.peft_config) == ["default"] and not factor_dtypes(base)


def test_what_saving_cannot_do_is_refused_by_name(checkpoint, tmp_path):
    model = adapt(load(checkpoint()))
    refused = {"safe_serialization": False, "path_initial_model_for_weight_conversion": "x", "push_to_hub": True}
    for name, value in refused.items():
        with pytest.raises(ValueError, match=name):
            model.save_pretrained(tmp_path, **{name: value})
    assert not any(tmp_path.iterdir())


def test_installing_again_changes_nothing_and_an_adapted_model_pickles(checkpoint, tmp_path):
    before = PeftModel.__init__
    hooks.install()
    assert PeftModel.__init__ is before
    model = adapt(load(checkpoint()))
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert torch.equal(logits_of(load_adapter(load(checkpoint()), tmp_path, is_trainable=True)), logits_of(model))


def test_merging_no_adapter_gives_the_base(checkpoint):
    merged = adapt(load(checkpoint())).merge_and_unload(progressbar=True, safe_merge=True, adapter_names=[])
    torch.testing.assert_close(logits_of(merged), logits_of(load_stock(checkpoint())))


def holding(way, base, folder, *names):
    model = PeftModel.from_pretrained(way(base), folder / names[0], adapter_name=names[0])
    for name in names[1:]:
        model.load_adapter(folder / name, name)
    return model


@pytest.mark.parametrize("kind", ["cat", "linear", "svd", "ties"])
def test_a_weighted_adapter_on_attention_is_stocks(checkpoint, tmp_path, kind):
    for name in "ab":
        adapt(load(checkpoint()), target_parameters=[]).save_pretrained(tmp_path / name)
    models = [holding(way, checkpoint(), tmp_path, "a", "b") for way in (load, load_stock)]
    for model in models:
        model.add_weighted_adapter(["a", "b"], [0.7, -0.4], "sum", kind, density=0.5)
        model.set_adapter("sum")
    torch.testing.assert_close(*map(logits_of, models))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_cat_on_experts_is_the_weighted_sum(checkpoint, tmp_path, family):
    expected, weights = load_stock(checkpoint(family)), {"a": 0.7, "b": -0.4, "c": 1.5}
    configs = {"expert_r": 3}, {"r": 2, "use_rslora": True, "target_modules": ["q_proj"]}, {"target_parameters": []}
    for (name, weight), lora in zip(weights.items(), configs, strict=True):
        adapt(load(checkpoint(family)), target_router=name != "c", **lora).save_pretrained(tmp_path / name)
        base = load_stock(checkpoint(family)).state_dict()
        merged = holding(load_stock, checkpoint(family), tmp_path, name).merge_and_unload().state_dict()
        for key, value in expected.state_dict().items():
            value += weight * (merged[key] - base[key])
    model = holding(load, checkpoint(family), tmp_path, *weights)
    model.add_weighted_adapter(list(weights), list(weights.values()), "sum", combination_type="cat")
    model.set_adapter("sum")
    model.save_pretrained(tmp_path, selected_adapters=["sum"])
    for found in (model, *(holding(way, checkpoint(family), tmp_path, "sum") for way in (load, load_stock))):
        torch.testing.assert_close(logits_of(found), logits_of(expected), rtol=0, atol=1e-4)


def test_linear_on_experts_sums_the_factors_as_peft_defines_it(checkpoint, tmp_path):
    for name, lora in {"a": {}, "b": {}, "narrow": {"r": 2}, "whole": {"modules_to_save": ["lm_head"]}}.items():
        adapt(load(checkpoint()), **lora).save_pretrained(tmp_path / name)
    model = holding(load, checkpoint(), tmp_path, "a", "b", "narrow", "whole")
    for other, kind, named in (("b", "svd", "svd"), ("narrow", "linear", "one rank"), ("whole", "cat", "lm_head")):
        with pytest.raises(ValueError, match=named):
            model.add_weighted_adapter(["a", other], [1, 1], "sum", combination_type=kind)
    # The scale is 2, and each factor takes the root of weight times scale.
    model.add_weighted_adapter(["a", "b"], [2, -0.5], "sum", combination_type="linear")
    state = model.state_dict()
    for key in (key for key in state if ".sum." in key):
        a, b = (state[key.replace(".sum.", f".{name}.")] for name in "ab")
        torch.testing.assert_close(state[key], 2 * a + (-b if "lora_A" in key else b))
    assert model.get_base_model().model.layers[0].mlp.experts.scaling["sum"] == 1


def test_several_adapters_on_dense_mlps_beside_experts(checkpoint, tmp_path):
    base = checkpoint("qwen2_moe")
    one = adapt(load(base), target_modules="all-linear")
    for name in "ab":
        one.save_pretrained(tmp_path / name)
    model = holding(load, base, tmp_path, "a", "b")
    model.add_weighted_adapter(["a", "b"], [0.25, 0.75], "sum", combination_type="cat")
    model.save_pretrained(tmp_path, selected_adapters=["sum"])
    torch.testing.assert_close(logits_of(holding(load_stock, base, tmp_path, "sum")), logits_of(one), rtol=0, atol=1e-4)


def test_adapters_named_like_parts_of_the_model_combine(checkpoint, tmp_path):
    one, model = adapt(load(checkpoint())), load(checkpoint())
    one.save_pretrained(tmp_path)
    for name in ("experts", "1"):
        model = load_adapter(model, tmp_path, adapter_name=name)
    model.add_weighted_adapter(["experts", "1"], [0.25, 0.75], "sum", combination_type="cat")
    model.set_adapter("sum")
    torch.testing.assert_close(logits_of(model), logits_of(one), rtol=0, atol=1e-4)
