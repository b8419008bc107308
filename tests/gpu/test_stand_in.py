"""A user's whole job on a second device, and what it costs in launches and waits."""

import functools
import itertools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM

from hf_moe_shard import MoeShardConfig, Session, load_adapter
from hf_moe_shard.decoding import graph
from tests import stand_in
from tests.families import ATTENTION, adapt, batch, load, load_stock, randomize, tiny_config
from tests.stand_in import DEVICE

LAUNCHES_PER_LAYER = 90


def load_there(folder, dtype=torch.float32, **options):
    config = MoeShardConfig.from_pretrained(folder, **options)
    return AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype, device_map={"": DEVICE})


def there(inputs):
    return {name: value.to(DEVICE) for name, value in inputs.items()}


def _plays_by_cudas_rules():
    before, x = stand_in.held_bytes(), torch.arange(256.0).to(DEVICE)
    assert stand_in.held_bytes() == before + 1024
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(256)
    with stand_in.recording() as log:
        assert (x[2:] * 2)[1].item() == 6
    assert log.launches == ["mul", "_local_scalar_dense"]
    assert len(log.waits) == 1
    del x
    assert stand_in.held_bytes() == before


def test_the_stand_in_plays_by_cudas_rules():
    stand_in.run(_plays_by_cudas_rules)


def batches():
    """Labels leave out whatever padding predicts, since only the padding's own outputs may differ from stock's."""
    right, ids = batch(), batch()["input_ids"]
    left = {name: value.flip(1) for name, value in right.items()}
    left["labels"] = left["labels"].masked_fill(left["attention_mask"].cumsum(1) < 2, -100)
    positions = torch.stack([torch.arange(11) % length for length in (4, 11, 7)])
    packed = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    holed = right | {"attention_mask": right["attention_mask"].index_fill(1, torch.tensor(1), 0)}
    return {"plain": {"input_ids": ids, "labels": ids}, "right": right, "left": left, "packed": packed, "holed": holed}


def gradients(model, inputs):
    model.zero_grad()
    (loss := model(**inputs, use_cache=False).loss).backward()
    return {"loss": loss.detach().cpu()} | {n: p.grad.cpu() for n, p in model.named_parameters() if p.requires_grad}


def assert_near(found, expected, share):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).norm() <= share * value.norm(), name


def _against_stock(folder, dtype, share):
    stock = randomize(get_peft_model(load_stock(folder), LoraConfig(r=4, target_modules=ATTENTION))).train()
    ours = get_peft_model(load_there(folder, dtype), LoraConfig(r=4, target_modules=ATTENTION)).train()
    ours.load_state_dict({name: x for name, x in stock.state_dict().items() if "lora" in name}, strict=False)
    ours.gradient_checkpointing_enable()
    launches = {}
    for kind, inputs in batches().items():
        with stand_in.recording() as log:
            assert_near(gradients(ours, there(inputs)), gradients(stock, inputs), share)
        launches[kind] = log.launches
    return launches


def _for_each(function, cases):
    """One process for all, since starting one takes longer than a case."""
    return [function(*case) for case in cases]


def test_each_kind_of_batch_gives_stocks_gradients(checkpoint):
    families = "qwen3_moe", "granitemoe", "mixtral", "qwen2_moe", "olmoe"
    found = stand_in.run(_for_each, _against_stock, [(checkpoint(name), torch.float32, 1e-4) for name in families])
    for family, launches in zip(families, found, strict=True):
        assert ("_rotate" in launches["plain"]) == (family != "olmoe")
        assert [kind for kind in launches if "masked_attention" in launches[kind]] == ["holed"]


def test_documents_take_one_call_of_flash_attention(checkpoint):
    """Every expert is chosen, so that rounding cannot change the choice."""
    launches = stand_in.run(_against_stock, checkpoint(num_experts_per_tok=6), torch.float16, 1e-2)
    assert [launches[kind].count("flash_attention_backward") for kind in ("left", "packed")] == [2, 2]


def _costs(folders):
    costs = {}
    for folder in folders:
        model = adapt(load_there(folder, torch.bfloat16, expert_format="nf4")).train()
        model.gradient_checkpointing_enable()
        model(**there(batch()))  # copies the decoder's table to the device, once
        for kind, inputs in batches().items():
            inputs = there(inputs)
            model.zero_grad()
            with stand_in.recording() as log:
                model(**inputs, use_cache=False).loss.backward()
            costs.setdefault(kind, []).append((len(log.launches), len(log.waits)))
    return costs


def test_a_layer_keeps_to_its_budget(checkpoint):
    costs = stand_in.run(_costs, [checkpoint(), checkpoint(num_hidden_layers=3)])
    for kind in ("plain", "right", "left", "packed"):
        (launches, waits), (more_launches, more_waits) = costs[kind]
        assert more_launches - launches <= LAUNCHES_PER_LAYER, kind
        assert more_waits == waits <= 2, kind


def _hooked(folder):
    model, seen = adapt(load_there(folder)), []
    for name, module in model.named_modules():
        if name.endswith(("0.self_attn.q_norm", "1.self_attn.v_proj.base_layer")):
            module.register_forward_hook(lambda *_, name=name: seen.append(name))
    model(**there(batch()))
    return seen


def test_a_hook_inside_attention_still_runs(checkpoint):
    assert len(stand_in.run(_hooked, checkpoint())) == 2


def _job(folder, output):
    model = adapt(load_there(folder, expert_format="nf4"), target_router=True).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    gradients(model, there(batch()))
    optimizer.step()
    model.save_pretrained(output)
    twin = load_adapter(load(folder, expert_format="nf4"), output, is_trainable=True).train()
    assert_near(gradients(model, there(batch())), gradients(twin, batch()), 1e-4)
    prompt, options = batch(2)["input_ids"], {"max_new_tokens": 4, "do_sample": False}
    replies = [x.eval().generate(prompt.to(x.device), **options).tolist() for x in (model, twin)]
    assert replies[0] == replies[1]

    floats = load_adapter(load_there(folder), output)
    before = floats(prompt.to(DEVICE)).logits.cpu()
    floats.merge_and_unload().save_pretrained(f"{output}/merged")
    torch.testing.assert_close(load_stock(f"{output}/merged")(prompt).logits, before, rtol=1e-4, atol=1e-4)


def test_a_job_gives_the_cpus_results(checkpoint, tmp_path):
    stand_in.run(_job, checkpoint(), str(tmp_path))


class Tape(TorchDispatchMode):
    """What a CUDA graph would freeze: each operator, its shapes, and every argument that is not a device's tensor."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(getattr(x, "device", None) == torch.device(DEVICE) for x in args):
            frozen = tree_map_only(torch.Tensor, lambda x: x.tolist() if x.is_cpu else x.shape, (args, kwargs))
            self.calls.append((operator, frozen))
        return operator(*args, **(kwargs or {}))


def _capture(replays, step, device):
    def taped():
        with stand_in.recording() as log, Tape() as tape:
            result = step()
        assert not log.waits
        return result, tape.calls

    def replay():
        result, calls = taped()
        assert calls == captured
        replays.append(captured)
        return result

    captured = taped()[1]
    return replay


def _decodes(family, folder):
    AutoModelForCausalLM.from_config(tiny_config(family, num_hidden_layers=2)).save_pretrained(folder)
    replays, prompt = [], batch(1)["input_ids"]
    graph.capture, graph.SPARE_TOKENS = functools.partial(_capture, replays), 2
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
    expected, model = load_stock(folder).generate(prompt, **options)[0].tolist(), load_there(folder)
    if family == "qwen3_moe":
        assert model.generate(prompt.to(DEVICE), **options)[0].tolist() == expected
        assert len(replays) == 29  # two more tokens were captures, as the room doubled
    session, stock = Session(model), Session(load(folder), compiled=False)
    for tokens in (expected[:3], expected[:2] + expected[:2]):
        replies = [x.generate(tokens, 5, stop_token_ids=[]).token_ids for x in (session, stock)]
        assert replies[0] == replies[1]
    assert session.forward == "graph"
    assert replays


def test_a_graph_decodes_as_stock_does(tmp_path):
    stand_in.run(_for_each, _decodes, [(family, str(tmp_path / family)) for family in graph.FAMILIES])


def _spoiled_graphs(folder):
    def stale(step, device):
        return itertools.repeat(step()).__next__

    def failing(step, device):
        raise RuntimeError("called a synchronizing CUDA operation")

    expected = Session(load(folder), compiled=False).generate([5, 6, 7], 6).token_ids
    for graph.capture in (stale, failing):
        session = Session(load_there(folder))
        assert (session.generate([5, 6, 7], 6).token_ids, session.forward) == (expected, "transformers")


def test_a_graph_that_is_wrong_or_fails_is_not_used(checkpoint):
    stand_in.run(_spoiled_graphs, checkpoint())
