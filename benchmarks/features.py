"""Time every feature through Python and the command, beside stock Transformers, PEFT and TRL.

The model has Granite's widths and seeded weights. The large input has ten times the layers of the small one for
features that work on the weights, and ten times the tokens for those that work on text.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from .harness import ATTENTION, GRANITE, MANUAL, apart, build_model, seconds, text_batches

TOKENS, NF4 = 128, {"expert_format": "nf4"}


def write_inputs(root):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    for scale in (1, 10):
        config = AutoConfig.from_pretrained(GRANITE, num_hidden_layers=scale)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(f"{root}/model{scale}")
        AutoTokenizer.from_pretrained(GRANITE).save_pretrained(f"{root}/model{scale}")
        lines = (json.dumps({"text": MANUAL[at * 500 :][:500]}) for at in range(2 * scale))
        Path(root, f"data{scale}.jsonl").write_text("\n".join(lines))


def typical(trial):
    """The median of five, so that no side is timed on its imports. Each starts with no garbage or pending write."""
    times = []
    for number in range(5):
        gc.collect()
        os.sync()
        times.append(trial(number))
    return statistics.median(times)


def on_weights(root, side, scale):
    from peft import PeftModel
    from transformers import Trainer, TrainingArguments

    import hf_moe_shard

    ours, base, out, found = side == "ours", f"{root}/model{scale}", f"{root}/{side}{scale}", {}
    options, load = ({}, hf_moe_shard.load_adapter) if ours else (None, PeftModel.from_pretrained)
    model, text = build_model(base, options=options), first_row()
    # The file is mapped and read on first use, so a load ends with one token.
    found["load"] = typical(lambda _: seconds(lambda: build_model(base, 0, options)(text[:, :1])))
    if ours:
        found["load as NF4"] = typical(lambda _: seconds(lambda: build_model(base, 0, NF4)(text[:, :1])))
    for parameter in model.parameters():
        # Both sides' default.
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    model.save_pretrained(out)
    found["save"] = typical(lambda trial: seconds(model.save_pretrained, f"{out}-{trial}"))
    found["load adapter"] = typical(lambda _: seconds(load, build_model(base, 0, options), out))
    args = TrainingArguments(f"{out}-run", max_steps=1, use_cpu=True)
    data = [{"input_ids": text[0, :2], "labels": text[0, :2]}]
    kind = hf_moe_shard.MoeTrainer if ours else Trainer
    kind(model if ours else model.float(), args, train_dataset=data).train()
    found["resume"] = typical(lambda _: seconds(kind(model, args, train_dataset=data).train, True))
    adapted = load(build_model(base, 0, options), out)
    found["merge"] = seconds(lambda: adapted.merge_and_unload().save_pretrained(f"{out}-merged"))
    return found


def first_row():
    return text_batches(1, 1, TOKENS)[0]


def on_text(root, side, scale):
    from transformers import Trainer, TrainingArguments

    from hf_moe_shard import MoeTrainer, Session

    ours, found = side == "ours", {}
    loading = {"options": NF4} if ours else {"dtype": "float32"}
    model = build_model(f"{root}/model1", **loading)
    data = [{"input_ids": ids, "labels": ids} for ids in text_batches(1, 2 * scale, TOKENS)[0]]
    args = TrainingArguments(f"{root}/run", 2, num_train_epochs=1, save_strategy="no", use_cpu=True)
    trainer = (MoeTrainer if ours else Trainer)(model, args, train_dataset=data, eval_dataset=data)
    prompt, new = first_row()[:, :16], 16 * scale
    jobs = {"train": trainer.train, "evaluate": trainer.evaluate}
    decoder = model if ours else build_model(f"{root}/model1", 0)
    jobs["generate"] = lambda: decoder.eval().generate(prompt, min_new_tokens=new, max_new_tokens=new, use_cache=True)
    if ours:
        jobs["Session"] = lambda: Session(model).generate(prompt, new, stop_token_ids=[])
    for name, job in jobs.items():
        found[name] = min(seconds(job) for _ in range(2 if scale == 1 else 1))
    return found if ours else found | {"Session": found["generate"]}


def on_command_line(root, side, scale):
    """Whole commands, imports included."""

    def run(program, *words):
        return seconds(
            subprocess.run, [sys.executable, "-m", program, *map(str, words)], capture_output=True, check=True
        )

    model, data, out = f"{root}/model1", f"{root}/data{scale}.jsonl", f"{root}/{side}{scale}"
    shared = ["--num_train_epochs", 1, "--per_device_train_batch_size", 2, "--lora_r", 16, "--output_dir", f"{out}-cli"]
    shared += ["--model_name_or_path", model, "--gradient_checkpointing", "false"]
    if side == "stock":
        config = Path(root, "trl.yaml")
        config.write_text(json.dumps({"datasets": [{"path": "json", "data_files": data}], "report_to": "none"}))
        lora = ["--use_peft", "--lora_dropout", 0, "--lora_target_modules", *ATTENTION]
        lora += ["--lora_target_parameters", "experts.gate_up_proj", "experts.down_proj"]
        precision = ["--dtype", "float32", "--use_cpu", "--bf16", "false"]
        return {
            "command: train": run("trl.scripts.sft", "--config", config, *shared, *lora, *precision),
            "command: chat": run("benchmarks.stock_commands", "chat", model, f"{out}-cli", 16 * scale),
            "command: merge": run(
                "benchmarks.stock_commands", "merge", f"{root}/model{scale}", out, f"{out}-cli-merged"
            ),
        }
    commands = {
        "train": ["train", "--data", data, "--expert_format", "nf4", *shared],
        "chat": ["chat", model, "--adapter", f"{out}-cli", "--prompt", "Hello", "--max_new_tokens", 16 * scale],
        "merge": ["merge", out, "--output", f"{out}-cli-merged"],
        "export": ["export", out, "--output", f"{out}.gguf"],
    }
    return {f"command: {name}": run("hf_moe_shard", *words) for name, words in commands.items()}


def main():
    parts = {function.__name__: function for function in (on_weights, on_text, on_command_line)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    chosen = parser.parse_args().parts
    print(f"{'seconds':18}{'small':>8}{'stock':>8}{'large':>8}{'stock':>8}")
    with tempfile.TemporaryDirectory() as root:
        apart(write_inputs, root)
        for name in chosen:
            columns = [apart(parts[name], root, side, scale) for scale in (1, 10) for side in ("ours", "stock")]
            for failure in (column for column in columns if isinstance(column, str)):
                print(f"{name}: {failure}")
            columns = [{} if isinstance(column, str) else column for column in columns]
            for feature in columns[0]:
                cells = (f"{column[feature]:8.2f}" if feature in column else f"{'-':>8}" for column in columns)
                print(f"{feature:18}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
