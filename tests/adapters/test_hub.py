"""Uploads and downloads, through the real client, against a Hub on loopback."""

import json
import os
import re
import time
from pathlib import Path
from xml.etree import ElementTree

import huggingface_hub.constants
import pytest
import torch
import transformers.utils.hub
from huggingface_hub import ModelCard
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from hf_moe_shard import ExpertLoraConfig, MoeShardConfig, load_adapter
from hf_moe_shard.cli import main
from tests.fake_hub import TOKEN, FakeHub
from tests.families import adapt, load, logits_of, randomize, tiny_tokenizer
from tests.gguf_files import wide, write_gguf
from tests.ranks import on_ranks
from tests.runs import Run

ADAPTER = {"adapter_config.json", "adapter_model.safetensors", "README.md"}


def point_at(url, cache, set_attribute=setattr, set_variable=os.environ.__setitem__):
    set_attribute(huggingface_hub.constants, "ENDPOINT", url)
    set_attribute(
        huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    set_attribute(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    set_attribute(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    set_attribute(huggingface_hub.hf_api.api, "endpoint", url)
    set_attribute(transformers.utils.hub, "_hf_api", None)
    set_variable("HF_TOKEN", TOKEN)
    set_variable("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = FakeHub()
    point_at(server.url, tmp_path / "cache", monkeypatch.setattr, monkeypatch.setenv)
    yield server
    server.shutdown()


def assert_private_things_stay_home(files, *secrets):
    for name, data in files.items():
        assert not any(str(secret).encode() in data for secret in (TOKEN, *secrets)), name


def test_push_then_run_the_cards_snippet(hub, checkpoint, monkeypatch):
    model = adapt(load(checkpoint(), expert_format="nf4"))
    model.push_to_hub("tuned", private=True)
    files = hub.repos["user/tuned"]
    assert files.keys() == ADAPTER and hub.private["user/tuned"]
    assert_private_things_stay_home(files, Path(checkpoint()).parent)

    card, scope = ModelCard(files["README.md"].decode()), {}
    assert card.data.library_name == "peft" and card.data.base_model is None
    monkeypatch.chdir(Path(checkpoint()).parent)
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], scope)
    assert torch.equal(logits_of(scope["model"]), logits_of(model))


def test_the_cards_snippet_builds_the_model_that_was_trained(checkpoint, tmp_path, monkeypatch):
    load(checkpoint(), expert_format="nf4", nf4_block_size=32).save_pretrained(tmp_path / "packed")
    base = load(tmp_path / "packed", num_experts_per_tok=3)
    base.resize_token_embeddings(140, mean_resizing=False)
    model = randomize(get_peft_model(base, ExpertLoraConfig(), adapter_name="mine"))
    model.save_pretrained(tmp_path / "tuned")
    (tmp_path / base.base_id).symlink_to(checkpoint())
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", Path("tuned/README.md").read_text(), re.DOTALL)[1], scope := {})
    assert torch.equal(logits_of(scope["model"]), logits_of(model))


def test_the_command_to_retry_goes_to_the_same_place(hub, checkpoint):
    hub.refuses_commits = True
    with pytest.raises(OSError, match=r"hf upload .* --create-pr --revision refs/pr/3"):
        adapt(load(checkpoint())).push_to_hub("user/tuned", create_pr=True, revision="refs/pr/3")


def test_a_local_gguf_files_folders_stay_out_of_the_card(checkpoint, tmp_path):
    write_gguf(checkpoint(**wide("qwen3_moe")), tmp_path / "secret")
    adapt(load(tmp_path, gguf_file="secret/model.gguf")).save_pretrained(tmp_path / "adapter")
    assert "secret" not in (tmp_path / "adapter/README.md").read_text()


def test_a_failed_upload_keeps_the_files_and_an_edited_card_stays(hub, checkpoint):
    model, hub.refuses_commits = adapt(load(checkpoint())), True
    with pytest.raises(OSError, match="hf upload user/tuned") as failure:
        model.push_to_hub("user/tuned")
    folder = re.search(r"the files are in (\S+)\.", str(failure.value))[1]
    assert torch.equal(logits_of(load_adapter(load(checkpoint()), folder)), logits_of(model))

    hub.refuses_commits, hub.repos["user/tuned"] = False, {"README.md": b"Mine"}
    model.push_to_hub("user/tuned")
    assert hub.repos["user/tuned"]["README.md"] == b"Mine"


@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_error_is_not_taken_for_a_missing_card(hub, checkpoint, monkeypatch, status):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.download_error, hub.repos["user/tuned"] = status, {"README.md": b"Mine"}
    with pytest.raises(OSError, match=r"hf upload .* --exclude README\.md"):
        adapt(load(checkpoint())).push_to_hub("user/tuned")
    assert hub.repos["user/tuned"] == {"README.md": b"Mine"}


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
def test_an_uploaded_checkpoint_holds_no_local_path_and_resumes(hub, checkpoint, tmp_path, lora):
    args = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 2}
    args |= {"load_best_model_at_end": True, "greater_is_better": True}
    pushing = {"push_to_hub": True, "hub_model_id": "run", "hub_token": TOKEN, "hub_strategy": "all_checkpoints"}
    tokenizer = tiny_tokenizer()
    tokenizer.init_kwargs["cache_dir"] = str(tmp_path)
    first = Run(checkpoint(), tmp_path / "run", lora=lora, args=args | pushing).trainer(processing_class=tokenizer)
    first.train()
    first.push_to_hub()
    assert_private_things_stay_home(hub.repos["user/run"], tmp_path, Path(checkpoint()).parent)
    assert str(tmp_path) in (tmp_path / "run/checkpoint-2/trainer_state.json").read_text()

    for name, data in hub.repos["user/run"].items():
        (tmp_path / "copy" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "copy" / name).write_bytes(data)
    again = Run(checkpoint(), tmp_path / "copy", lora=lora, args=args).trainer()
    again.train(tmp_path / "copy/checkpoint-2")
    assert Path(again.state.best_model_checkpoint).name == Path(first.state.best_model_checkpoint).name
    assert torch.equal(logits_of(again.model), logits_of(first.model))


def train_and_push(url, run):
    point_at(url, run.output / "_cache")
    trainer = run.trainer()
    trainer.train()
    trainer.push_to_hub()
    return logits_of(trainer.model)


def test_a_sharded_trainer_pushes_the_whole_adapter_from_one_rank(hub, checkpoint, tmp_path):
    args = {
        "push_to_hub": True,
        "hub_model_id": "run",
        "hub_token": TOKEN,
        "save_strategy": "steps",
        "save_steps": 2,
        "max_steps": 2,
    }
    (tmp_path / "notes.txt").write_text("private")
    logits = on_ranks(2, train_and_push, hub.url, Run(checkpoint(), tmp_path, {"expert_parallel_size": 2}, args=args))[
        0
    ]
    files = hub.repos["user/run"]
    assert hub.commits == ["Training in progress, step 2", "End of training"]
    assert files.keys() == ADAPTER | {"routing.svg"}
    assert_private_things_stay_home(files, tmp_path, checkpoint())
    assert b"Training loss at step 2" in files["README.md"] and b"(routing.svg)" in files["README.md"]
    assert ElementTree.fromstring(files["routing.svg"]).tag.endswith("svg")
    torch.testing.assert_close(logits_of(load_adapter(load(checkpoint()), "user/run")), logits)


def test_the_command_checks_credentials_first_and_makes_a_private_repo(hub, checkpoint, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": "a private sentence"}))
    command = [
        "train",
        "--data",
        str(tmp_path / "data.jsonl"),
        "--output",
        str(tmp_path / "out"),
        "--push_to_hub",
        "--max_steps",
        "1",
    ]
    with pytest.raises(SystemExit, match="hf auth login"):
        main([*command, "--model", str(tmp_path / "no-model"), "--hub_token", "wrong"])
    main([*command, "--model", checkpoint()])
    assert hub.private["user/out"] and hub.repos["user/out"].keys() >= ADAPTER
    assert_private_things_stay_home(hub.repos["user/out"], "a private sentence", tmp_path)


def test_a_name_stays_text_in_the_card(checkpoint, tmp_path):
    name = "x'\n```\n<script>[a](b) | {{ 7 * 7 }}"
    adapt(load(checkpoint(), base_id=name)).save_pretrained(tmp_path)
    prose, snippet, _ = re.split(r"^```.*$", ModelCard.load(tmp_path / "README.md").text, flags=re.MULTILINE)
    assert not any(markup in prose for markup in ("<script>", "[a]", "49 "))
    assert f"base = {name!r}" in snippet


def test_a_trainer_uploads_the_image_processor_and_every_chat_template(hub, checkpoint, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ tools }}"}
    args = {"push_to_hub": True, "hub_model_id": "run", "hub_token": TOKEN}
    trainer = Run(checkpoint(), tmp_path, args=args).trainer(processing_class=tokenizer)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    trainer.push_to_hub()
    assert hub.repos["user/run"].keys() >= {"preprocessor_config.json", "additional_chat_templates/tool_use.jinja"}


def test_token_false_keeps_the_token_at_home(hub, checkpoint):
    adapt(load(checkpoint())).push_to_hub("user/tuned")
    hub.credentials.clear()
    PeftModel.from_pretrained(load(checkpoint()), "user/tuned", token=False)
    assert hub.credentials == {None}


def test_token_false_keeps_it_at_home_for_a_gguf_base(hub, checkpoint, tmp_path):
    write_gguf(checkpoint(**wide("qwen3_moe")), tmp_path / "base")
    hub.repos["user/base"] = {"model.gguf": (tmp_path / "base/model.gguf").read_bytes()}
    config = MoeShardConfig.from_pretrained("user/base", gguf_file="model.gguf", token=False)
    AutoModelForCausalLM.from_pretrained("user/base", config=config, token=False)
    assert hub.credentials == {None}
