import json
import math
import re
import subprocess
import sys
from pathlib import Path

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from benchmarks.harness import MANUAL, text_batches
from examples.demo import HELD_OUT, REPO, SYSTEM, TRAINING, answer, prompt_ids
from hf_moe_shard import Session, load_tokenizer
from hf_moe_shard.cli import main
from tests.families import load, load_stock
from tests.runs import read_weights

pytestmark = pytest.mark.real
REQUEST, WANTED = HELD_OUT[0][0], HELD_OUT[0][1].lower()
CONTEXT, CHUNKS = 256, 4


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REPO)


@pytest.fixture
def tickets(tmp_path):
    rows = (
        {
            "prompt": [SYSTEM, {"role": "user", "content": request}],
            "completion": [{"role": "assistant", "content": form}],
        }
        for request, form in TRAINING
    )
    (tmp_path / "tickets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["--data", str(tmp_path / "tickets.jsonl"), "--output", str(tmp_path / "out"), "--learning_rate", "5e-4"]


@torch.no_grad()
def test_nf4_loss_is_that_of_bitsandbytes():
    ids, stock = text_batches(1, 1, 512)[0], load_stock(REPO)
    for name, stack in stock.named_parameters():
        for matrix in stack if ".experts." in name else ():
            matrix.copy_(bnb.dequantize_4bit(*bnb.quantize_4bit(matrix, quant_type="nf4")))
    losses = [model(ids, labels=ids).loss.item() for model in (stock, load(REPO, "auto", expert_format="nf4"))]
    print(losses)
    assert losses[1] == pytest.approx(losses[0], abs=0.01)


def assert_answers_in_stock(adapter, tokenizer, tmp_path):
    assert answer(PeftModel.from_pretrained(load_stock(REPO), adapter), tokenizer, REQUEST).lower() == WANTED
    main(["merge", adapter, "--output", str(tmp_path / "merged")])
    assert answer(load_stock(tmp_path / "merged"), tokenizer, REQUEST).lower() == WANTED


def assert_answers_in_llama_cpp(adapter, tokenizer, tmp_path, llama, ggufs):
    main(["export", adapter, "--output", str(tmp_path / "lora.gguf")])
    flags = ["-m", ggufs / "q4_k_m.gguf", "-p", tokenizer.decode(prompt_ids(tokenizer, REQUEST)), "-c", 256]
    flags += ["-n", 16, "--temp", 0, "-no-cnv"]
    assert WANTED in llama("completion", *flags, "--lora", tmp_path / "lora.gguf").stdout.lower()
    assert WANTED not in llama("completion", *flags).stdout.lower()


def test_the_demos_adapter_in_stock_peft_and_merged(adapter, tokenizer, tmp_path):
    assert_answers_in_stock(adapter, tokenizer, tmp_path)


def test_the_demos_adapter_in_llama_cpp(adapter, tokenizer, tmp_path, llama, ggufs):
    assert_answers_in_llama_cpp(adapter, tokenizer, tmp_path, llama, ggufs)


def test_an_adapter_trained_on_the_gguf(tickets, tokenizer, tmp_path, llama, ggufs):
    flags = ["--max_steps", "36", "--gradient_checkpointing", "false", "--per_device_train_batch_size", "6"]
    main(["train", "--model", str(ggufs / "q4_k_m.gguf"), *tickets, *flags])
    assert_answers_in_llama_cpp(str(tmp_path / "out"), tokenizer, tmp_path, llama, ggufs)
    assert_answers_in_stock(str(tmp_path / "out"), tokenizer, tmp_path)


def llama_log_probs(path, ids):
    """From the file of --kl-divergence-base: per position, a scale, an offset and 16-bit codes."""
    vocabulary, data = np.fromfile(path, "i4", 5)[3], np.fromfile(path, "u1")
    assert data[20:][: 4 * ids.numel()].view("i4").tolist() == ids.flatten().tolist()
    rows = data[20 + 4 * ids.numel() :].view("u2").reshape(-1, vocabulary + vocabulary % 2 + 4)
    scale, offset = rows[:, :4].copy().view("f4").T
    return offset + scale * rows[np.arange(len(rows)), 4 + ids[:, CONTEXT // 2 + 1 :].flatten().numpy()]


@pytest.mark.parametrize("file", ["f16.gguf", "q4_k_m.gguf", "qwen3.gguf"])
@torch.no_grad()
def test_log_probabilities_beside_llama_cpp(file, tmp_path, llama, ggufs):
    (tmp_path / "text").write_text(text := MANUAL[:20_000])
    flags = ["-m", ggufs / file, "-f", tmp_path / "text", "-c", CONTEXT, "--chunks", CHUNKS, "--no-escape"]
    printed = llama("perplexity", *flags, "--kl-divergence-base", tmp_path / "logits")
    theirs = float(re.search(r"PPL = ([\d.]+)", printed.stdout + printed.stderr)[1])
    ids = torch.tensor(load_tokenizer(ggufs, file)(text).input_ids[: CONTEXT * CHUNKS]).view(CHUNKS, CONTEXT)
    model, scored = load(ggufs, gguf_file=file), slice(CONTEXT // 2, None)
    exact = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[:, scored].flatten().numpy()
    session = Session(model, compiled=True)
    compiled = np.concatenate([session.score(row)[scored] for row in ids])
    perplexities = [math.exp(-scores.mean()) for scores in (exact, compiled)]
    # llama.cpp's file clips anything 16 below the likeliest token, which the median ignores.
    errors = [np.median(abs(scores - exact)) for scores in (compiled, llama_log_probs(tmp_path / "logits", ids))]
    print(file, theirs, perplexities, errors)
    assert errors[0] <= max(errors[1], 0.003)
    if file != "qwen3.gguf":
        assert max(perplexities) <= 1.01 * theirs
        assert file != "f16.gguf" or min(perplexities) >= 0.99 * theirs


def test_two_ranks_change_every_expert(tickets, tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "-m",
        "hf_moe_shard",
    ]
    flags = ["--expert_format", "nf4", "--expert_parallel_size", "2", "--max_steps", "2", "--save_strategy", "no"]
    subprocess.run([*command, "train", "--model", REPO, *tickets, *flags], check=True)
    assert PeftModel.from_pretrained(load_stock(REPO, dtype="auto"), tmp_path / "out").peft_config["default"].r == 16
    # PEFT keeps B as [outputs, rank, experts].
    stacks = [
        b.view(len(b), 16, 32) for name, b in read_weights(tmp_path / "out").items() if re.search("experts.*_B", name)
    ]
    changed = torch.stack([stack.abs().amax((0, 1)) > 0 for stack in stacks])
    print(changed.float().mean())
    assert len(changed) == 48 and changed.all(1).any() and changed.float().mean() > 0.9


def test_classification(tmp_path):
    script = Path(__file__).parents[2] / "examples/classification.py"
    printed = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    print(printed.splitlines()[-1])
    assert int(re.search(r"(\d+) of 24 .* agrees: True", printed)[1]) >= 22
