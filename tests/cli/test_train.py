import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zlib
from datetime import date, timedelta

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from hf_moe_shard.adapters import SavedAdapter
from hf_moe_shard.cli import examples, main
from hf_moe_shard.cli.progress import Progress
from hf_moe_shard.data.tokens import Encoder
from hf_moe_shard.training import planning
from tests.data.chats import assistant, chat_tokenizer, template, user, write_rows
from tests.families import VOCABULARY, load_stock, tiny_tokenizer
from tests.ranks import free_port
from tests.runs import read_weights


@pytest.fixture
def command(checkpoint, tmp_path):
    rows = [[{"role": "user", "content": "x" * n}, {"role": "assistant", "content": "yes"}] for n in range(1, 17)]
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": row[:1], "completion": row[1:]}) for row in rows))
    return ["train", "--model", checkpoint(), "--data", str(data), "--output", str(tmp_path / "out")]


@pytest.fixture
def chat_model(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(vocab_size=144), tmp_path / "base")
    chat_tokenizer(template("qwen3")).save_pretrained(folder)
    return str(folder)


def test_flags_override_yaml_and_the_run_resumes(command, tmp_path, checkpoint, caplog):
    (tmp_path / "run.yaml").write_text(
        "\ufeffexpert_format: nf4\r\nlearning_rate: 1e-2\r\nlora_r: 2\r\neval_strategy: no\r\n"
    )
    command += [
        "--config",
        str(tmp_path / "run.yaml"),
        "--lora-r",
        "3",
        "--max_length",
        "20",
        "--eval_data",
        command[4],
    ]
    main([*command, "--max_steps", "2"])
    assert "16 examples" in caplog.text and "3 cut and 2 dropped" in caplog.text
    assert "16 held-out examples are also trained on" in caplog.text
    assert PeftModel.from_pretrained(load_stock(checkpoint()), tmp_path / "out").peft_config["default"].r == 3

    with pytest.raises(SystemExit, match="holds another run"):
        main(command)
    main([*command, "--max_steps", "4", "--resume"])
    assert json.loads((tmp_path / "out/checkpoint-4/trainer_state.json").read_text())["global_step"] == 4


def test_a_budget_changes_how_a_run_goes_and_not_what_it_saves(command, checkpoint, tmp_path, monkeypatch, caplog):
    command[2], recomputed = checkpoint(num_hidden_layers=5), []
    command += ["--max_steps", "2", "--lora_r", "1", "--lora_dropout", "0.1", "--offload_folder", str(tmp_path / "off")]
    monkeypatch.setitem(planning.RUNTIME_BYTES, "cpu", 0)
    monkeypatch.setattr(Progress, "on_step_begin", lambda *_, model, **__: recomputed.append(count(model)), False)

    def count(model):
        return sum(layer.gradient_checkpointing for layer in model.get_base_model().model.layers)

    def run(name, *flags):
        caplog.clear()
        main([*command, "--output", str(tmp_path / name), *flags])
        assert f"recomputing {recomputed[-1]} of 5 layers" in caplog.text
        return "offloading" in caplog.text, recomputed[-1]

    assert run("free") == (False, 0) and not (tmp_path / "off").exists()
    assert run("told", "--gradient_checkpointing") == (False, 5)
    offloads, layers = run("some", "--max_memory", "5MB")
    assert not offloads and 0 < layers < 5
    assert run("least", "--max_memory", "3.6MB")[0] and any((tmp_path / "off").iterdir())
    for name in ("told", "some", "least"):
        torch.testing.assert_close(read_weights(tmp_path / name), read_weights(tmp_path / "free"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--offload_experts", "--full_finetune"], "cannot go with --full_finetune"),
        (["--learning_rat", "1"], "Unknown flags: --learning_rat"),
        (["--data", "absent.jsonl"], "No such file"),
        (["--resume"], "no checkpoint"),
        (["--max_length", "2"], "raise --max_length"),
        (["--target_modules", "nope"], "'nope' matches nothing"),
        (["--lora_r", "0"], "at least 1"),
        (["--template_marks"], "not training-compatible"),
        (["--split", "validation"], "has no split named validation"),
        (["--eval_split", "test"], "is training data"),
        (["--eval_fraction", "0.99"], "lower --eval_fraction"),
        (["--output", f"{__file__}/out"], "needs a folder that can be written to"),
        (["--learning_rate", "1e30", "--max_steps", "4"], "are not finite"),
    ],
)
def test_bad_input(command, flags, message):
    with pytest.raises(SystemExit, match=message):
        main([*command, *flags])


def test_a_signal_in_the_last_evaluation_loses_nothing(command, tmp_path, monkeypatch):
    flags = [*command, "--max_steps", "2", "--eval_fraction", "0.25", "--save_strategy", "no"]
    main([*flags, "--output", str(tmp_path / "calm")])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        evaluate = SFTTrainer.evaluate
        patch.setattr(SFTTrainer, "evaluate", lambda *a, **k: signal.raise_signal(signal.SIGINT) or evaluate(*a, **k))
        main([*flags, "--output", str(tmp_path / "stopped")])
    main([*flags, "--output", str(tmp_path / "stopped"), "--resume"])
    torch.testing.assert_close(read_weights(tmp_path / "stopped"), read_weights(tmp_path / "calm"), rtol=0, atol=0)


def test_help_imports_nothing_heavy():
    script = "import sys, contextlib\nfrom hf_moe_shard.cli import main\n"
    script += "with contextlib.suppress(SystemExit): main(['train', '--help'])\nsys.exit('torch' in sys.modules)"
    assert "--expert_format" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_two_torchrun_nodes(command, tmp_path):
    """The same adapter as one process."""
    command += ["--expert_format", "nf4", "--max_steps", "2", "--adam_epsilon", "1e-4", "--router_aux_loss_coef", "0"]
    main([*command, "--output", str(tmp_path / "one"), "--per_device_train_batch_size", "8"])
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    sharded = ["-m", "hf_moe_shard", *command, "--expert_parallel_size", "2", "--per_device_train_batch_size", "4"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    nodes = [subprocess.Popen([*launch, f"--node-rank={rank}", *sharded], env=environment) for rank in range(2)]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()

    torch.testing.assert_close(read_weights(tmp_path / "out"), read_weights(tmp_path / "one"), rtol=0, atol=1e-5)


def test_chat_template_settings_reach_the_template_and_unused_columns_are_named(command, tmp_path, caplog):
    (tmp_path / "template.jinja").write_text("{{ opening }}{% for m in messages %}{{ m.content }}{% endfor %}")
    row = {"messages": [{"role": "user", "content": "abc"}], "note": "x"}
    rows = [row, row | {"chat_template_kwargs": {"opening": "12345"}}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command += ["--assistant_only_loss", "false", "--chat_template_path", str(tmp_path / "template.jinja")]
    main([*command, "--max_steps", "1", "--expert_r", "2"])
    assert "2 examples, 11 tokens" in caplog.text and "not used: note" in caplog.text
    assert {target["scale"] for target in SavedAdapter.read(tmp_path / "out").contract["targets"].values()} == {2}


def test_a_row_that_the_template_refuses_is_named_before_the_model_loads(command, tmp_path, monkeypatch):
    source = "{% if messages[0].content == 'xx' %}{{ raise_exception('no') }}{% endif %}"
    source += tiny_tokenizer().chat_template
    (tmp_path / "template.jinja").write_text(source)
    monkeypatch.delattr("hf_moe_shard.cli.train.load_model")
    with pytest.raises(SystemExit, match="line 2: the chat template refuses"):
        main([*command, "--chat_template_path", str(tmp_path / "template.jinja")])


def test_resuming_takes_the_same_data_and_leaves_other_runs_alone(command, tmp_path, caplog):
    (tmp_path / "run.yaml").write_text("max_length: null")
    command += ["--config", str(tmp_path / "run.yaml"), "--max_steps", "1"]
    main(command)
    assert "at --max_length None" in caplog.text
    finished = read_weights(tmp_path / "out")
    main([*command, "--resume"])
    torch.testing.assert_close(read_weights(tmp_path / "out"), finished, rtol=0, atol=0)
    elsewhere = shutil.copytree(tmp_path / "out/checkpoint-1", tmp_path / "checkpoint-1")
    with pytest.raises(SystemExit, match="holds another run"):
        main([*command, "--resume_from_checkpoint", str(elsewhere)])
    # Only a prompt changes, and not its length.
    (tmp_path / "data.jsonl").write_text((tmp_path / "data.jsonl").read_text().replace("xxx", "xyx", 1))
    with pytest.raises(SystemExit, match="differ: checksum of the data"):
        main([*command, "--resume"])


def test_a_run_resumes_on_another_day_without_tokenizing(command, tmp_path, monkeypatch):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %B') }}" + tiny_tokenizer().chat_template)
    command += ["--chat_template_path", str(tmp_path / "dated.jinja")]
    main([*command, "--max_steps", "1"])
    monkeypatch.setattr(examples, "date", type("Later", (date,), {"today": lambda: date.today() + timedelta(1)}))
    monkeypatch.delattr(Encoder, "encode")
    main([*command, "--max_steps", "2", "--resume"])
    assert (tmp_path / "out/checkpoint-2").is_dir()


@pytest.mark.parametrize(("marks", "flags"), [(False, "--assistant_only_loss false"), (True, "--template_marks")])
def test_a_checkpoint_of_release_0_2_resumes_with_its_own_loss(marks, flags, chat_model, tmp_path):
    """That release had TRL tokenize, and kept a checksum of the labels."""
    chats = [[user("hi"), assistant("yo"), user("x" * n), assistant("no")] for n in range(1, 17)]
    data = write_rows(tmp_path / "data.jsonl", [{"messages": chat} for chat in chats])
    command = ["train", "--model", chat_model, "--data", data, "--output", str(tmp_path / "out")]
    main([*command, "--max_steps", "1"])
    args = SFTConfig(str(tmp_path / "trl"), bf16=False, assistant_only_loss=marks)
    labelled = SFTTrainer(chat_model, args, train_dataset=Dataset.from_dict({"messages": chats})).train_dataset
    checksum = zlib.crc32("".join(map(repr, labelled["labels"])).encode())
    run = tmp_path / "out/checkpoint-1/hf_moe_shard_run.json"
    described = {"examples": 16, "checksum of the tokens": f"{checksum:08x}"}
    run.write_text(json.dumps(json.loads(run.read_text()) | {"data": described}))
    with pytest.raises(SystemExit, match=f"`{flags}`"):
        main([*command, "--max_steps", "2", "--resume"])
    main([*command, "--max_steps", "2", "--resume", *flags.split()])


def first_loss(folder):
    return json.loads((folder / "checkpoint-1/trainer_state.json").read_text())["log_history"][0]["loss"]


@pytest.mark.parametrize("flags", [[], ["--packing"], ["--padding_free", "false"]])
def test_the_loss_is_stocks_on_the_assistants_turns(flags, checkpoint, tmp_path, capsys, caplog):
    turns = [{"from": "gpt" if n % 2 else "human", "value": text} for n, text in enumerate(["hi", "yo", "more", "no"])]
    data = write_rows(tmp_path / "data.jsonl", [{"conversations": turns}] * 3)
    flags = [*flags, "--data", data, "--output", str(tmp_path), "--max_steps", "1", "--lora_r", "2"]
    main(["train", "--model", checkpoint(), *flags, "--router_aux_loss_coef", "1e-9"])
    pieces = map(tiny_tokenizer().encode, ["u:hi</s>a:", "yo</s>", "u:more</s>a:", "no</s>"])
    ids, labels = torch.tensor([[t, t if n % 2 else -100] for n, piece in enumerate(pieces) for t in piece]).T[:, None]
    assert first_loss(tmp_path) == pytest.approx(load_stock(checkpoint())(ids, labels=labels).loss.item(), abs=1e-5)
    line = r"step 1/1  loss \d\.\d+  router loss \d\.\d+  [\d,]+ tokens/s  peak memory [\d.]+ GiB  00:00 left\n"
    assert re.fullmatch(line, capsys.readouterr().out)
    assert caplog.text.count(f"Training {sum(map(torch.numel, read_weights(tmp_path).values())):,} parameters") == 1


def test_a_dry_run_shows_what_is_learned_and_touches_nothing(command, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr("hf_moe_shard.cli.train.load_model")
    write_rows(tmp_path / "more.jsonl", [{"text": "\x1b[2J" + "z" * 30}])
    main([*command, "--data", command[4], str(tmp_path / "more.jsonl"), "--max_length", "20", "--dry_run"])
    shown = capsys.readouterr().out
    assert "data.jsonl, line 1\nu:x</s>a:⟦yes</s>⟧\n" in shown and "line 1 (cut)\n\\x1b⟦[2J" in shown
    assert "train: 17 examples, 245 tokens, 69 trained; 4 cut and 2 dropped" in shown
    assert not (tmp_path / "out").exists()


def test_going_on_from_an_adapter_of_attention_alone(command, tmp_path, checkpoint):
    command += ["--per_device_train_batch_size", "16", "--router_aux_loss_coef", "0", "--max_steps", "1"]
    main([*command, "--learning_rate", "0.02", "--target_experts", "false", "--modules_to_save", "lm_head"])
    names = read_weights(tmp_path / "out")
    assert not any("experts" in name for name in names) and any("lm_head" in name for name in names)
    main([*command, "--adapter", str(tmp_path / "out"), "--output", str(tmp_path / "next")])
    earlier = PeftModel.from_pretrained(load_stock(checkpoint()), tmp_path / "out")
    rows = (torch.tensor([tiny_tokenizer().encode(f"u:{'x' * n}</s>a:yes</s>")]) for n in range(1, 17))
    losses = [F.cross_entropy(earlier(ids).logits[0, -5:-1], ids[0, -4:]).item() for ids in rows]
    assert first_loss(tmp_path / "next") == pytest.approx(sum(losses) / 16, abs=1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_new_token_is_learned(family, checkpoint, tmp_path, capsys):
    data = write_rows(tmp_path / "data.jsonl", [{"messages": [user("hi"), assistant("<ok>")]}] * 2)
    adapter, base = str(tmp_path / "out"), checkpoint(family)
    flags = ["--special_tokens", "<ok>", "--max_steps", "25", "--learning_rate", "0.02"]
    main(["train", "--model", base, "--data", data, "--output", adapter, *flags])
    main(["merge", adapter, "--output", str(tmp_path / "merged")])
    prompt = torch.tensor([tiny_tokenizer().encode("u:hi</s>a:")])
    assert load_stock(tmp_path / "merged").generate(prompt, max_new_tokens=5)[0, -2:].tolist() == [VOCABULARY, 2]
    capsys.readouterr()
    main(["chat", base, "--adapter", adapter, "--prompt", "hi"])
    assert capsys.readouterr().out == "<ok>\n"


def test_a_tuned_base_model_stops(chat_model, tmp_path, capsys, caplog):
    """Its end token is not its template's."""
    data = write_rows(tmp_path / "data.jsonl", [{"instruction": "hi", "output": "ok"}] * 2)
    adapter, tokenizer = str(tmp_path / "out"), chat_tokenizer(template("qwen2_5_base"))
    (tmp_path / "plain.jinja").write_text(tokenizer.chat_template)
    flags = ["--max_steps", "25", "--learning_rate", "0.01", "--chat_template_path", str(tmp_path / "plain.jinja")]
    main(["train", "--model", chat_model, "--data", data, "--output", adapter, *flags])
    capsys.readouterr()
    main(["chat", chat_model, "--adapter", adapter, "--prompt", "hi", "--max_new_tokens", "9"])
    assert capsys.readouterr().out == "ok\n"
    main(["merge", adapter, "--output", str(tmp_path / "merged")])
    merged = AutoTokenizer.from_pretrained(tmp_path / "merged")
    prompt = merged.apply_chat_template([user("hi")], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    reply = load_stock(tmp_path / "merged").generate(prompt, max_new_tokens=9)[0, prompt.shape[1] :]
    assert merged.decode(reply) == "ok<|im_end|>"
    main(["export", adapter, "--output", str(tmp_path / "vllm")])
    assert (tmp_path / "vllm/chat_template.jinja").read_text() == tokenizer.chat_template
    assert f"stop at the token ids [2, {reply[-1]}]" in caplog.text
