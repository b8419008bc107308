import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel

from hf_moe_shard.adapters import SavedAdapter
from hf_moe_shard.cli import main
from hf_moe_shard.cli.tokenizing import CountingTrainer
from tests.families import load_stock, tiny_tokenizer
from tests.ranks import free_port
from tests.runs import read_weights


@pytest.fixture
def command(checkpoint, tmp_path):
    rows = [[{"role": "user", "content": "x" * n}, {"role": "assistant", "content": "yes"}] for n in range(1, 17)]
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": row[:1], "completion": row[1:]}) for row in rows))
    return ["train", "--model", checkpoint(), "--data", str(data), "--output", str(tmp_path / "out")]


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
    assert PeftModel.from_pretrained(load_stock(checkpoint()), tmp_path / "out").peft_config["default"].r == 3

    with pytest.raises(SystemExit, match="holds another run"):
        main(command)
    main([*command, "--max_steps", "4", "--resume"])
    assert json.loads((tmp_path / "out/checkpoint-4/trainer_state.json").read_text())["global_step"] == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--learning_rat", "1"], "Unknown flags: --learning_rat"),
        (["--data", "absent.jsonl"], "No such file"),
        (["--resume"], "no checkpoint"),
        (["--max_length", "2"], "raise --max_length"),
        (["--target_modules", "nope"], "'nope' matches nothing"),
        (["--lora_r", "0"], "at least 1"),
        (["--assistant_only_loss"], "needs a chat template with"),
        (["--output", f"{__file__}/out"], "needs a folder that can be written to"),
        (["--learning_rate", "1e30", "--max_steps", "4"], "are not finite"),
    ],
)
def test_bad_input(command, flags, message):
    with pytest.raises(SystemExit, match=message):
        main([*command, *flags])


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
    main([*command, "--max_steps", "1", "--chat_template_path", str(tmp_path / "template.jinja"), "--expert_r", "2"])
    assert "2 examples, 11 tokens" in caplog.text and "not used: note" in caplog.text
    assert {target["scale"] for target in SavedAdapter.read(tmp_path / "out").contract["targets"].values()} == {2}


def test_a_tool_call_reaches_the_model_as_it_was_written(command, tmp_path, monkeypatch):
    (tmp_path / "template.jinja").write_text(
        "{% for m in messages %}{{ m.tool_calls | default('') | tojson }}{% endfor %}"
    )
    calls = [[{"z": 0.7, "a": 1e-12, "n": 1}], [{"a": 48.858370123456, "n": 1.5}]]
    rows = [{"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "tool_calls": c}]} for c in calls]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    seen = []
    monkeypatch.setattr(CountingTrainer, "train", lambda self, _: seen.extend(self.train_dataset["input_ids"]))
    main([*command, "--chat_template_path", str(tmp_path / "template.jinja")])
    assert tiny_tokenizer().batch_decode(seen) == [f'""{json.dumps(call)}' for call in calls]


def test_a_row_that_the_template_refuses_is_named_before_the_model_loads(command, tmp_path, monkeypatch):
    template = "{% if messages[0].content == 'xx' %}{{ raise_exception('no') }}{% endif %}."
    (tmp_path / "template.jinja").write_text(template)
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
    (tmp_path / "data.jsonl").write_text((tmp_path / "data.jsonl").read_text().replace("yes", "no!"))
    with pytest.raises(SystemExit, match="differ: checksum of the tokens"):
        main([*command, "--resume"])
