"""Offloaded experts give the resident model's results, and hold at most two layers where they compute."""

import copy
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_moe_shard import MoeShardConfig, Session
from hf_moe_shard.kernels.memory import page_in, page_out
from hf_moe_shard.models import loading
from hf_moe_shard.models.structure import experts_of
from tests import stand_in
from tests.families import adapt, batch, load, logits_of
from tests.gguf_files import wide, write_gguf
from tests.packers import quantize_checkpoint

LAYERS = 5
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def deep(checkpoint):
    return checkpoint(num_hidden_layers=LAYERS)


def matrices(model):
    return [[getattr(experts, name) for name in experts.layouts] for experts in experts_of(model).values()]


def job(model, recomputation=None, device="cpu"):
    """Two steps, an evaluation and a reply."""
    torch.manual_seed(0)
    model = adapt(model, lora_dropout=0.1).train()
    if recomputation:
        model.activation_checkpointing_enable(**recomputation)
    optimizer, results = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1), []
    for seed in range(2):
        inputs = {name: value.to(device) for name, value in batch(seed=seed).items()}
        # Two forwards in one graph, as preference training may have.
        loss = model(**inputs, use_cache=False).loss + model(inputs["input_ids"], use_cache=False).logits.mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        results.append(loss.detach())
    with torch.no_grad():
        results.append(model.eval()(inputs["input_ids"]).logits)
    results.append(model.generate(inputs["input_ids"][:1], max_new_tokens=3, do_sample=False))
    return [result.detach().cpu() for result in (*results, *optimizer.param_groups[0]["params"])]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "expert_format"), [("qwen3_moe", "nf4"), ("qwen2_moe", "auto"), ("gpt_oss", "auto"), ("gpt_oss", "nf4")]
)
def test_a_job_on_a_cpu_equals_the_resident_one(checkpoint, tmp_path, family, expert_format):
    path = checkpoint(family)
    offloaded = load(path, expert_format=expert_format, offload_experts=True, offload_folder=tmp_path)
    assert_same(job(copy.deepcopy(offloaded)), expected := job(load(path, expert_format=expert_format)))
    assert_same(job(offloaded, {"every_n_layers": 1}), expected)


def _as_stored(path, options, folder, device="cpu"):
    results = []
    for offload in ({}, {"offload_experts": True, "offload_folder": folder}):
        config = MoeShardConfig.from_pretrained(path, **options, **offload)
        model = AutoModelForCausalLM.from_pretrained(path, config=config, device_map={"": device})
        torch.manual_seed(0)
        model, ids = adapt(model), batch(1)["input_ids"].to(device)
        model(ids, labels=ids).loss.backward()
        grads = [p.grad.cpu() for p in model.parameters() if p.requires_grad]
        results.append([*grads, model.generate(ids, max_new_tokens=2, do_sample=False).cpu()])
    assert_same(*results)


def test_stored_formats_are_written_only_if_they_cannot_be_mapped(checkpoint, tmp_path):
    source, gguf = checkpoint(**wide("qwen3_moe")), {"gguf_file": "model.gguf"}
    write_gguf(source, tmp_path / "same")
    write_gguf(source, tmp_path / "mixed", {"ffn_up_exps": "Q3_K"})
    _as_stored(tmp_path / "same", gguf, tmp_path / "offload/same")
    stand_in.run(_as_stored, tmp_path / "same", gguf, tmp_path / "offload/same", stand_in.DEVICE)
    _as_stored(tmp_path / "mixed", gguf, tmp_path / "offload/mixed")
    _as_stored(quantize_checkpoint(checkpoint(), tmp_path, "awq")[0], {}, tmp_path / "offload/awq")
    assert sorted(os.listdir(tmp_path / "offload")) == ["awq", "mixed"]


def _on_a_device(path, recomputation):
    def loaded(**options):
        config = MoeShardConfig.from_pretrained(path, expert_format="nf4", **options)
        return AutoModelForCausalLM.from_pretrained(path, config=config, device_map={"": stand_in.DEVICE})

    model = loaded()
    layer = sum(matrix.nbytes for matrix in matrices(model)[0])
    with stand_in.recording() as resident:
        expected = job(model, recomputation, stand_in.DEVICE)
    del model
    left = stand_in.held_bytes()
    model = loaded(offload_experts=True).to(stand_in.DEVICE)
    with stand_in.recording() as offloaded:
        assert_same(job(model, recomputation, stand_in.DEVICE), expected)
    assert offloaded.peak_bytes - left <= resident.peak_bytes - (LAYERS - 2) * layer
    assert all(matrix.is_cpu for own in matrices(model) for matrix in own)

    ids, before = batch()["input_ids"].to(stand_in.DEVICE), stand_in.held_bytes()
    with stand_in.recording() as step:
        model.train()(ids, use_cache=False).logits.sum().backward()
    model.zero_grad()
    with stand_in.recording() as token, torch.no_grad():
        model.eval()(ids[:1, :1])
    return step.bytes_in / layer, token.bytes_in / layer, stand_in.held_bytes() - before


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_device_holds_two_layers_and_gives_the_resident_results(deep, reentrant):
    recomputation = {"every_n_layers": 2, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    step, token, left = stand_in.run(_on_a_device, deep, recomputation)
    # Each layer comes once in each direction, but for the two at the turn. A token takes its 2 experts of 6.
    assert step < 2 * LAYERS + 0.1 and token == pytest.approx(LAYERS * 2 / 6, abs=0.1) and left == 0


def resident_bytes(folder):
    entries = re.findall(r"(\S+)\nSize:.*?\nRss: +(\d+) kB", Path("/proc/self/smaps").read_text(), re.DOTALL)
    return sum(1024 * int(size) for name, size in entries if name.startswith(str(folder)))


@on_linux
def test_a_cpu_maps_two_layers_at_a_time(deep, tmp_path):
    model = load(deep, offload_experts=True, offload_folder=tmp_path)
    layer, seen = sum(matrix.nbytes for matrix in matrices(model)[0]), []
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda *_: seen.append(resident_bytes(tmp_path)))
        block.mlp.register_full_backward_hook(lambda *_: seen.append(resident_bytes(tmp_path)))
    model.train()(**batch()).loss.backward()
    assert len(seen) == 2 * LAYERS and layer <= min(seen) <= max(seen) <= 2 * layer
    assert resident_bytes(tmp_path) == 0


@on_linux
def test_letting_pages_go_loses_no_write(tmp_path):
    (tmp_path / "file").write_bytes(bytes(1 << 16))
    mapped = torch.from_file(str(tmp_path / "file"), shared=False, size=1 << 16, dtype=torch.uint8)
    for tensor in (mapped, torch.zeros(1 << 16)):
        page_in(tensor)
        tensor.data[20_000] = 7
        page_out(tensor)
        assert tensor.sum() == 7


def test_a_folder_is_reused_until_its_source_changes(deep, tmp_path):
    source, folder = shutil.copytree(deep, tmp_path / "model"), tmp_path / "offload"

    def files_after_a_load(**options):
        options |= {"expert_format": "nf4"}
        model = load(source, offload_experts=True, offload_folder=folder, **options)
        assert_same(logits_of(model), logits_of(load(source, **options)))
        return {path: path.stat().st_mtime_ns for path in folder.glob("*/model.*")}

    first = files_after_a_load()
    assert len(first) == 2 * LAYERS and files_after_a_load() == first
    # The same names, sizes and modification time.
    weights, status = source / "model.safetensors", (source / "model.safetensors").stat()
    save_file({name: -x for name, x in load_file(weights, backend="pread").items()}, weights, {"format": "pt"})
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = files_after_a_load()
    assert len(second) == len(first) and not second.keys() & first.keys()
    os.truncate(min(second), 10)
    assert files_after_a_load(nf4_block_size=32).keys() > files_after_a_load().keys() - second.keys()


def test_a_killed_packing_leaves_nothing_that_passes_for_a_matrix(deep, tmp_path, monkeypatch):
    options = {"expert_format": "nf4", "offload_experts": True, "offload_folder": tmp_path}
    write, written = Path.write_bytes, []

    def dies_in_the_third(path, data):
        written.append(path)
        write(path, data if len(written) < 3 else bytes(data.nbytes))
        if len(written) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            Path.write_bytes = dies_in_the_third
            load(deep, **options)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    expected, read = logits_of(load(deep, expert_format="nf4")), loading.read_matrix
    monkeypatch.setattr(loading, "read_matrix", lambda *args: written.append(args) or read(*args))
    assert_same(logits_of(load(deep, **options)), expected)
    assert len(written) == 2 * LAYERS - 2 and not list(tmp_path.rglob(".partial-*"))


def test_an_offloaded_model_saves_whole_and_is_then_mapped_as_it_is(deep, tmp_path):
    model = load(deep, expert_format="nf4", offload_experts=True, offload_folder=tmp_path / "first")
    model.save_pretrained(tmp_path / "packed")
    again = load(tmp_path / "packed", offload_experts=True, offload_folder=tmp_path / "second")
    assert_same(logits_of(again), logits_of(load(deep, expert_format="nf4")))
    reply = Session(again).generate([5, 6, 7], max_new_tokens=4, stop_token_ids=[]).token_ids
    greedy = load(deep, expert_format="nf4").generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, do_sample=False)
    assert reply == greedy[0, 3:].tolist()
    assert not (tmp_path / "second").exists() and "offload" not in (tmp_path / "packed/config.json").read_text()


def test_what_it_cannot_do_is_refused_by_name(deep, tmp_path, monkeypatch):
    options = {"offload_experts": True, "offload_folder": tmp_path}
    with pytest.raises(ValueError, match="offload_experts keeps the experts frozen"):
        load(deep, **options).requires_grad_(True)(**batch())
    model = adapt(load(deep, **options))
    for merge in (model.merge_adapter, model.merge_and_unload):
        with pytest.raises(ValueError, match="An offloaded model cannot be merged"):
            merge()
    monkeypatch.setenv("WORLD_SIZE", "2")
    for other in ({"expert_parallel_size": 2}, {"engine": "fsdp2"}):
        with pytest.raises(ValueError, match="offload_experts cannot go with expert_parallel_size"):
            load(deep, **options | other)
