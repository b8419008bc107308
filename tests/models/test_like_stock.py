"""What a stock model does besides a plain forward."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from transformers import AutoModelForImageTextToText

from hf_moe_shard import MoeShardConfig
from tests import sweep
from tests.families import batch, load, load_stock


def test_the_attention_keeps_its_name_and_can_be_switched(checkpoint):
    ours, stock = load(checkpoint()), load_stock(checkpoint())
    assert ours.config._attn_implementation == stock.config._attn_implementation == "sdpa"
    for model in (ours, stock):
        model.set_attn_implementation("eager")
    torch.testing.assert_close(*(model(**batch(), output_attentions=True).attentions for model in (ours, stock)))


@torch.inference_mode()
def test_a_mask_edited_in_place(checkpoint):
    ours, ids, mask = load(checkpoint()), batch()["input_ids"], torch.ones(3, 1, 11, 11, dtype=torch.bool).tril()
    ours(ids, attention_mask=mask)
    mask[..., 6:, :6] = False
    torch.testing.assert_close(*(model(ids, attention_mask=mask).logits for model in (ours, load_stock(checkpoint()))))


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_del_frees_the_weights_at_once(checkpoint, duplicate):
    model = duplicate(load(checkpoint(), expert_format="nf4"))
    model.train()(**batch()).loss.backward()
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_printing_says_whose_code_runs(checkpoint):
    shown = repr(load(checkpoint()))
    assert "run by hf_moe_shard" in shown and "MoeShardQwen3MoeExperts" in shown


def test_a_configs_changes_are_found_however_they_were_made(checkpoint):
    model = load(checkpoint(), attention_dropout=0.25, output_router_logits=True)
    model.config.rope_parameters["rope_theta"], model.config.use_cache = 5.0, False
    changes = model.config.changes()
    assert changes == {"attention_dropout": 0.25, "rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}

    fresh = MoeShardConfig.from_pretrained(checkpoint())
    fresh.apply_changes(changes | {"_attn_implementation": "some/kernel", "gguf_file": "x", "to_dict": 1})
    assert fresh.changes() == changes and fresh._attn_implementation is None and fresh.gguf_file is None


def test_a_multimodal_checkpoint_loads_whole_or_as_a_text_model_that_refuses_pixels(tmp_path):
    sweep.write_stock("qwen3_5_moe", tmp_path)
    whole, text = load(tmp_path, auto=AutoModelForImageTextToText), load(tmp_path)
    stock = load_stock(tmp_path, auto=AutoModelForImageTextToText)
    torch.testing.assert_close(whole.state_dict(), stock.state_dict())
    torch.testing.assert_close(text(**batch()).loss, stock(**batch()).loss)
    assert text.num_parameters() == stock.num_parameters() - stock.model.visual.num_parameters()
    with pytest.raises(ValueError, match="would ignore pixel_values"):
        text(**batch(), pixel_values=torch.zeros(4, 8))
