import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, JambaConfig

from hf_moe_shard import MoeShardConfig
from tests.families import adapt, load
from tests.models.test_against_stock import gradients
from tests.ranks import on_ranks
from tests.runs import Run, examples, read_weights

DOCUMENTS = examples(5)
flatten = DataCollatorWithFlattening()


def assert_as_one_by_one(model, device="cpu", **extra):
    packed = flatten(DOCUMENTS) | extra
    # Unlike this collator, a user's own may leave the first label of each document in.
    packed["labels"] = packed["input_ids"]
    results = []
    for batches in ([packed], [flatten([document]) for document in DOCUMENTS]):
        model.to(device).train().zero_grad()
        outputs = [
            model(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs.items()}) for inputs in batches
        ]
        (total := sum(out.loss_sum for out in outputs)).backward()
        results.append((total, sum(out.num_tokens for out in outputs), gradients(model)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "mixtral", "olmoe", "gpt_oss"])
def test_a_pack_equals_its_documents_whatever_the_cache_and_mask(checkpoint, family):
    ones = torch.ones_like(flatten(DOCUMENTS)["input_ids"])
    assert_as_one_by_one(adapt(load(checkpoint(family), expert_format="nf4")), use_cache=True, attention_mask=ones)


def test_on_each_backend_and_with_a_window(checkpoint, backend, device):
    assert_as_one_by_one(adapt(load(checkpoint(num_hidden_layers=1)), target_parameters=[]), device)
    if backend.name == "numba":
        assert_as_one_by_one(adapt(load(checkpoint("mixtral", sliding_window=6))))


def test_one_document_changes_no_other_and_padding_changes_none(checkpoint):
    model, packed = load(checkpoint()), flatten(DOCUMENTS)
    ids, positions = packed["input_ids"], packed["position_ids"]
    before = model(ids, position_ids=positions).logits
    after = model(ids.index_fill(1, torch.arange(4, 13), 7), position_ids=positions).logits
    assert ((before - after).abs() > 1e-5).any(-1)[0].tolist() == [4 <= at < 13 for at in range(ids.shape[1])]
    padded = [torch.nn.functional.pad(x, (2, 3)) for x in (ids, torch.ones_like(ids), positions)]
    torch.testing.assert_close(model(*padded).logits[:, 2:-3], before)


def test_nothing_grows_with_the_square_of_the_pack(checkpoint):
    ids = torch.ones(1, 4096, dtype=torch.long)
    with torch.profiler.profile(profile_memory=True) as profile:
        load(checkpoint(num_hidden_layers=1)).model(ids, position_ids=torch.arange(4096)[None] % 64)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4096**2 / 2


def test_a_recurrent_family_refuses():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 131,
    }
    config = JambaConfig(**sizes, num_key_value_heads=2, num_experts=2, attn_layer_period=2, attn_layer_offset=1)
    with pytest.raises(ValueError, match="jamba cannot keep packed documents apart"):
        AutoModelForCausalLM.from_config(MoeShardConfig.from_config(config))(**flatten(DOCUMENTS))


def train_on_packs(run, packs):
    def collate(rows):
        documents = [DOCUMENTS[index] for row in rows for index in row["input_ids"]]
        return (
            flatten(documents)
            if documents
            else dict.fromkeys(["input_ids", "labels", "position_ids"], torch.zeros(1, 0).long())
        )

    trainer = run.trainer()
    trainer.data_collator, trainer.train_dataset = collate, [{"input_ids": pack} for pack in packs]
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history[0]["loss"]


def test_four_ranks_of_which_one_has_an_empty_batch(checkpoint, tmp_path):
    args = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1, "max_grad_norm": 0, "per_device_train_batch_size": 1}
    one = Run(checkpoint(), tmp_path / "one", args=args | {"gradient_accumulation_steps": 5})
    four = Run(
        checkpoint(), tmp_path / "four", {"expert_parallel_size": 2}, args=args | {"gradient_accumulation_steps": 1}
    )
    expected = train_on_packs(one, [[index] for index in range(5)])
    assert on_ranks(4, train_on_packs, four, [[0, 1], [], [2], [3, 4]])[0] == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(read_weights(four.output), read_weights(one.output), rtol=0, atol=1e-5)


def test_a_device_map_moves_the_pack_between_layers(checkpoint):
    model = adapt(load(checkpoint()))
    # To torch this is another device, so Accelerate's hook copies the layer's inputs as it would between GPUs.
    add_hook_to_module(model.get_base_model().model.layers[1], AlignDevicesHook())._hf_hook.execution_device = "cpu:1"
    assert_as_one_by_one(model)


def test_flash_attention_refuses_a_pack_of_several_rows(checkpoint):
    model, packed = load(checkpoint()), flatten(DOCUMENTS)
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="one row only"):
        model(**{name: value.repeat(2, 1) for name, value in packed.items()})
