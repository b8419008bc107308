import json
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Trainer, TrainingArguments

from hf_moe_shard import MoeShardConfig
from hf_moe_shard.cli import main
from hf_moe_shard.cli.arguments import parse
from hf_moe_shard.training.planning import Planner, Setting
from tests.families import FAMILIES, adapt, batch, load, tiny_config, tiny_tokenizer
from tests.packers import quantize_checkpoint
from tests.small_configs import published_config, small_config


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
        (["--gpus", "1", "--gpu-memory", "80"], {"expert_format": "auto", "expert_r": 16}),
        (["--gpu-memory", "24GB", "--host_memory", "32"], {"expert_format": "nf4", "offload_experts": True}),
        (["--gpu-memory", "24GB", "--host_memory", "128"], {"expert_format": "auto", "offload_experts": True}),
        (["--gpu-memory", "24GB", "--host_memory", "16"], {"expert_format": "nf4", "offload_folder": "offload"}),
        (["--gpu-memory", "24", "--offload_experts", "false"], {"dense_format": "nf4", "expert_r": 4}),
        (["--gpu-memory", "8", "--host_memory", "32"], {"offload_experts": True, "offload_folder": None}),
        (["--cpu", "--max_memory", "6GB"], {"offload_experts": True, "max_memory": 6, "expert_r": 2}),
        (
            ["--gpu-memory", "40", "--dense_format", "float", "--base_id", "b"],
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


def test_the_smallest_setting_is_shown_when_none_fits(qwen3_30b, capsys):
    with pytest.raises(SystemExit, match="No setting fits 1 × 2 GiB"):
        main(["plan", qwen3_30b, "--gpu-memory", "2048MB"])
    shown = capsys.readouterr().out
    assert "rank is lowered from 16 to 1" in shown and "--offload_experts" in shown


@pytest.mark.parametrize("optim", ["adamw_torch", "sgd", "adagrad", "rmsprop"])
def test_the_optimizers_state_is_what_it_keeps(checkpoint, tmp_path, optim):
    model = adapt(load(checkpoint()))
    trained = [p for p in model.parameters() if p.requires_grad]
    kind, options = Trainer.get_optimizer_cls_and_kwargs(TrainingArguments(tmp_path, optim=optim))
    optimizer = kind(trained, **options)
    model(**batch()).loss.backward()
    optimizer.step()
    held = [*(p.grad for p in trained), *(x for state in optimizer.state.values() for x in state.values() if x.dim())]
    planned = Planner(MoeShardConfig.from_pretrained(checkpoint())).estimate(
        Setting(rank=4, expert_rank=4, optim=optim)
    )
    assert planned.memory["optimizer"] == sum(x.nbytes for x in held)


def test_more_memory_never_means_more_offloading_or_recomputation(qwen3_30b):
    planner = Planner(MoeShardConfig.from_pretrained(qwen3_30b))
    wanted = Setting(expert_format="nf4", expert_rank=4, offload=None, kept_layers=None)
    choices = {size: s for size in range(4, 80, 4) if (s := planner.fit(wanted, size * 2**30))}
    assert all(planner.estimate(s).peak < size * 2**30 for size, s in choices.items())
    ranked = [(not s.offload, s.kept_layers) for s in choices.values()]
    assert ranked == sorted(ranked) and (ranked[0], ranked[-1]) == ((False, 1), (True, 48))


@pytest.mark.parametrize(
    "name", [*FAMILIES, "MiniMaxAI/MiniMax-M2.5", "Qwen/Qwen3.5-35B-A3B", "deepseek-ai/DeepSeek-V3"]
)
def test_layers_that_are_spared_recomputation_keep_no_more_than_planned(name):
    config = MoeShardConfig.from_config(tiny_config(name) if name in FAMILIES else small_config(name))
    planner, wanted = Planner(config, "bfloat16"), Setting(512, rank=4, expert_rank=4, device="cpu", kept_layers=None)
    chosen = planner.fit(wanted, 2**40)
    # Latent attention keeps the square of the length.
    assert chosen.kept_layers == (0 if "deepseek" in name else planner.layers)
    if chosen.kept_layers:
        model, saved = adapt(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).train(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage()) or x, lambda x: x):
            model.get_base_model().model(torch.randint(3, 100, (1, 512)), use_cache=False)
        weights = {parameter.data_ptr() for parameter in model.parameters()}
        kept = {storage.data_ptr(): storage.nbytes() for storage in saved if storage.data_ptr() not in weights}
        assert sum(kept.values()) <= planner.estimate(chosen).memory["activations"]


def test_what_cannot_fit_is_stopped_with_the_nearest_command_that_does(qwen3_30b, tmp_path):
    tiny_tokenizer().save_pretrained(qwen3_30b)
    (tmp_path / "data.csv").write_text("text\n" + "hello " * 300)
    command = ["train", "--model", qwen3_30b, "--data", str(tmp_path / "data.csv"), "--output", str(tmp_path / "out")]
    for flags, added in (
        (["--max_memory", "6GB"], "--expert_r"),
        (["--max_memory", "20GB"], "--gradient_accumulation_steps"),
    ):
        with pytest.raises(SystemExit, match="would not fit") as refusal:
            main([*command, *flags, "--per_device_train_batch_size", "32"])
        nearest = shlex.split(str(refusal.value).splitlines()[-1])[1:]
        assert added in nearest and ("--expert_r" in nearest) == (added == "--expert_r")
        # It gets as far as the weights, which this folder lacks.
        with pytest.raises(SystemExit, match="safetensors"):
            main(nearest)
    with pytest.raises(SystemExit, match="safetensors"):
        main([*command, "--max_memory", "1GB", "--skip_memory_check"])
    Qwen3MoeConfig(num_hidden_layers=48, num_experts=8192).save_pretrained(qwen3_30b)
    with pytest.raises(SystemExit, match="would not fit"):
        main(command)


def config_alone(folder, repo, **changes):
    (folder / "config.json").write_text(json.dumps(published_config(repo) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("repo", "experts", "dense"),
    [
        ("openai/gpt-oss-20b", 4.25, 16),
        ("Qwen/Qwen3-VL-30B-A3B-Instruct", 16, 16),
        ("moonshotai/Kimi-K2.5", 4.75, 16),
        ("nvidia/Gemma-4-26B-A4B-NVFP4", 4.5, 16),
        ("Qwen/Qwen3-30B-A3B-FP8", 8.25, 8.25),
    ],
)
def test_bits_per_weight_of_published_configs(tmp_path, repo, experts, dense):
    """They name their format or dtype in `text_config`, name no dtype, or leave attention as floats."""
    planner = Planner(MoeShardConfig.from_pretrained(config_alone(tmp_path, repo)))
    bits = [8 * planner.stored[part] / planner.values[part] for part in ("experts", "dense", "rest")]
    assert bits == pytest.approx([experts, dense, 16], abs=0.05)


@pytest.mark.parametrize("method", ["awq", "gptq-8bit", "modelopt-nvfp4", "compressed-mxfp4"])
def test_a_quantized_checkpoint_is_sized_as_it_loads(checkpoint, tmp_path, method):
    path, _ = quantize_checkpoint(checkpoint(num_hidden_layers=1), tmp_path, method)
    planned = Planner(MoeShardConfig.from_pretrained(path)).estimate(Setting()).memory["weights"]
    assert planned == sum(p.nbytes for p in load(path).parameters())


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quantized with 'hqq'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, {}, "bits=3"),
        ({"quantization_config": {"quant_method": "awq", "group_size": 16}}, {}, "group size 16"),
        ({"quantization_config": {"quant_method": "fp8"}}, {"expert_format": "nf4"}, "quantizing twice"),
        ({"moe_intermediate_size": 100}, {"expert_format": "nf4"}, "cannot be held as nf4"),
        ({"num_experts_per_tok": 129}, {}, "129 experts"),
    ],
)
def test_plan_and_the_loader_refuse_alike_with_no_weights(tmp_path, changes, options, message):
    path = config_alone(tmp_path, "Qwen/Qwen3-30B-A3B", num_hidden_layers=1, **changes)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(path, config=MoeShardConfig.from_pretrained(path, **options))
    with pytest.raises(SystemExit, match=message):
        main(["plan", path, "--gpu-memory=80", *(f"--{name}={value}" for name, value in options.items())])


def test_nf4_is_not_suggested_for_a_width_that_it_cannot_hold(tmp_path):
    with pytest.raises(SystemExit, match="No setting fits"):
        main(
            [
                "plan",
                config_alone(tmp_path, "Qwen/Qwen3-30B-A3B", moe_intermediate_size=700),
                "--gpu-memory",
                "32",
                "--offload_experts=no",
            ]
        )
