import shlex

import pytest
from transformers import Qwen3MoeConfig

from hf_moe_shard import MoeShardConfig
from hf_moe_shard.cli import main
from hf_moe_shard.cli.arguments import parse
from hf_moe_shard.training.planning import Planner, Setting
from tests.families import adapt, load


@pytest.fixture
def qwen3_30b(tmp_path):
    """The config alone."""
    sizes = {"num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936}
    Qwen3MoeConfig(**sizes, dtype="bfloat16").save_pretrained(tmp_path / "my model")
    return str(tmp_path / "my model")


def test_weights_and_adapters_are_what_a_load_holds(checkpoint):
    path = checkpoint("qwen2_moe")
    model = adapt(load(path, expert_format="nf4", dense_format="nf4"), r=4, expert_r=2)
    memory = (
        Planner(MoeShardConfig.from_pretrained(path))
        .estimate(Setting(expert_format="nf4", dense_format="nf4", rank=4, expert_rank=2))
        .memory
    )
    for part, trains in (("weights", False), ("adapters", True)):
        assert memory[part] == sum(p.nbytes for p in model.parameters() if p.requires_grad == trains)


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        (["--gpus", "1", "--gpu-memory", "80"], {"expert_format": "auto", "expert_r": None}),
        (["--gpus", "1", "--gpu-memory", "24GB"], {"expert_format": "nf4", "expert_r": 8}),
        (["--gpu-memory", "24", "--expert_format", "nf4"], {"dense_format": "nf4", "expert_r": 8}),
        (
            ["--gpu-memory", "32", "--dense_format", "float", "--base_id", "b"],
            {"expert_format": "nf4", "dense_format": "float", "base_id": "b"},
        ),
        (["--gpus", "8", "--gpu-memory", "24"], {"expert_format": "auto", "expert_parallel_size": 8}),
    ],
)
def test_the_suggested_command_parses(qwen3_30b, capsys, hardware, expected):
    main(["plan", qwen3_30b, *hardware])
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    options = vars(parse(words[words.index("train") :])[1])
    assert options.items() >= (expected | {"model": qwen3_30b}).items()


def test_what_cannot_fit_is_stopped_before_loading(qwen3_30b, tmp_path):
    from tests.families import tiny_tokenizer

    with pytest.raises(SystemExit, match="No setting fits 1 × 8 GiB"):
        main(["plan", qwen3_30b, "--gpu-memory", "8"])
    Qwen3MoeConfig(num_hidden_layers=48, num_experts=8192).save_pretrained(qwen3_30b)
    tiny_tokenizer().save_pretrained(qwen3_30b)
    (tmp_path / "data.csv").write_text("text\nhello")
    with pytest.raises(SystemExit, match="would not fit"):
        main(["train", "--model", qwen3_30b, "--data", str(tmp_path / "data.csv"), "--output", str(tmp_path / "out")])
